"""A model of a family that is not built here. transformers builds it on the meta device, and it is captured."""

import os
import warnings
from dataclasses import replace
from importlib.util import find_spec

from calc.core.errors import Error
from calc.core.memo import Memo
from calc.core.notes import Note
from calc.network.draft import Draft
from calc.network.model import Model
from calc.network.network import Network
from calc.network.shapes import Input, Shapes, Sizes
from calc.scenario import Scenario
from calc.sources.transformers.checkpoint import Checkpoint
from calc.sources.transformers.config import MOST_LAYERS, MOST_POSITIONS, Config


class CapturedOnDemand(Model):
    """Each head is captured when it is first asked for, since that takes seconds."""

    has_heads = True

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self._config = config = checkpoint.config
        self._family = f"{config.subject} has model_type {config.text('model_type')!r:.40}"
        if not (find_spec("transformers") and find_spec("torch")):
            raise Error(f"{self._family}, which takes transformers to build: pip install transformers torch")
        _check_depth(config)
        self._quantised = bool(checkpoint.sidecar or config.quantisation_section().values)
        self._heads: Memo[tuple[Model, tuple[Note, ...]] | Error] = Memo(4)
        self._first: Model | None = None
        super().__init__(name, ())

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._any_head().inputs

    @property
    def default_sizes(self) -> Sizes:
        return self._any_head().default_sizes

    def shapes(self, scenario: Scenario) -> Shapes:
        model, notes = self._captured(scenario.task)
        shapes = model.shapes(scenario)
        return replace(shapes, notes=(*notes, *shapes.notes))

    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        return self._captured(scenario.task)[0].draft(shapes, scenario, worst_case)

    def network(self, scenario: Scenario, worst_case: bool = False) -> Network:
        return self._captured(scenario.task)[0].network(scenario, worst_case)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._captured(None)[0].save(path)

    def largest_simulated(self, size: str) -> int:
        """A capture doesn't know where its table of positions ends."""
        positions = self._config.optional_size("max_position_embeddings", MOST_POSITIONS) if size == "sequence" else 0
        return min(each for each in (positions, self._any_head().largest_simulated(size)) if each)

    def require_config(self, user: str) -> None:
        raise Error(f"{self._family}, for which {user} is not simulated. Estimate one forward pass, or training.")

    def _any_head(self) -> Model:
        """They take the same inputs, so none is captured just to tell those."""
        return self._first or self._captured(None)[0]

    def _captured(self, task: str | None) -> tuple[Model, tuple[Note, ...]]:
        found = self._heads.get(task, lambda: self._capture(task))
        if isinstance(found, Error):
            raise found
        self._first = self._first or found[0]
        return found

    def _capture(self, task: str | None) -> tuple[Model, tuple[Note, ...]] | Error:
        from calc.sources.capture.observing import capture, targets  # they import torch

        try:
            with warnings.catch_warnings(action="ignore"):  # a mode that failed says so when it is asked for
                module, arguments, keywords = targets.from_config(self._config.values, self._config.subject, task)
                model = capture(module, *arguments, **keywords)
        except Error as error:
            return error
        notes = [Note(f"transformers' {type(module).__name__} was captured. task chooses the head.", setting="task")]
        if self._quantised:
            text = "The checkpoint is quantised, but its weights are counted in full, as some loaders expand them."
            notes.append(Note(text, guess=True, setting="quantize"))
        return model, tuple(notes)


def _check_depth(config: Config) -> None:
    """Widths cost nothing on the meta device, but every layer is built."""
    for key, value in config.values.items():
        if isinstance(value, dict) and key.endswith("_config"):
            _check_depth(config.section(key))
        elif isinstance(value, int) and key.endswith(("layers", "n_layer", "depth", "blocks")) and value > MOST_LAYERS:
            raise config.wrong(key, f"at most {MOST_LAYERS:,}")
