"""Anything that can be estimated, wherever it came from."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from calc.core.errors import Error
from calc.core.memo import Memo
from calc.core.notes import Note
from calc.network.adaptations import (
    cut_after,
    freeze_through,
    fuse_head_and_loss,
    keep_cache,
    keep_last_logits,
    quantise,
)
from calc.network.architecture import Architecture
from calc.network.draft import Draft
from calc.network.lora import add_lora
from calc.network.network import Network, finish
from calc.network.repeats import RepeatedBlocks
from calc.network.shapes import Input, Shapes, Sizes
from calc.scenario import LARGEST_EXTENT, NOTHING_FROZEN, SETTINGS, Scenario

_OVERRULED = ("batchnorm", "attention", "tied_embeddings", "dropout", "padding")  # what a source may hide


class Model(ABC):
    """A loaded model. Pass it to `calc.estimate`; its attributes other than `name` and `save` are not public."""

    from_config: ClassVar[bool] = False  # a language model, which can generate and be served
    has_heads: ClassVar[bool] = False  # a transformers model, among whose heads `task` chooses
    open_settings: ClassVar[Collection[str]] = SETTINGS.keys()  # the fields that a scenario may set

    def __init__(self, name: str, inputs: tuple[Input, ...], torch_version: str | None = None) -> None:
        self.name, self._inputs, self.torch_version = name, inputs, torch_version
        self.adapter: Mapping[str, Any] = {}  # the LoRA settings of the adapter by which it was named
        self.loops: tuple[str, ...] = ()  # the only ones that run it, the usual one first; none where any may
        self.positions: int | None = None  # the tokens that a language model was made for
        self.simulated: Memo[Any] = Memo(64)  # what later stages have worked out about it
        self.replayed: Memo[Any] = Memo(8)  # these are large
        self._drafts: Memo[Draft] = Memo(8)
        self._architectures: Memo[tuple[Architecture, RepeatedBlocks | None]] = Memo(24)

    def __repr__(self) -> str:
        return f"Model(name={self.name!r})"

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._inputs

    @property
    def takes_images(self) -> bool:
        """Whether a job may add an image, although it has no image size of its own."""
        return False

    def with_adapter(self, scenario: Scenario) -> Scenario:
        """Training goes on with the adapter's settings, where the scenario has none of its own."""
        unset = {name: value for name, value in self.adapter.items() if getattr(scenario, name) is None}
        return replace(scenario, **unset) if unset and scenario.training else scenario

    @property
    @abstractmethod
    def default_sizes(self) -> Sizes: ...

    @abstractmethod
    def shapes(self, scenario: Scenario) -> Shapes:
        """Raises CannotRun where it can't run at these sizes, and `calc.Error` where it has no such size."""

    @abstractmethod
    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        """Its layers, before the user's changes to them."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a captured model to an .onnx file without weights, which `calc.load` reads."""
        try:
            Path(path).expanduser().write_bytes(self.to_bytes())
        except OSError as error:
            raise Error(f"{path} can't be written: {error.strerror}. Check the folder and its permissions.") from None

    def to_bytes(self) -> bytes:
        raise Error(f"Only a model from calc.capture can be saved. Load {self.name} again from where it came.")

    def largest_simulated(self, size: str) -> int:
        """Where a search over this size stops, since a simulation beyond it takes too long."""
        return LARGEST_EXTENT

    def require_config(self, user: str) -> None:
        if not self.from_config:
            raise Error(f"{user} needs a language model by its config.json or its Hub id, and {self.name} is a graph.")

    def remedies_for(self, notes: Sequence[Note]) -> Iterable[Note]:
        """How to give this model so that less of it has to be guessed."""
        return ()

    def trim(self, draft: Draft, scenario: Scenario, shapes_given: bool) -> None:  # noqa: B027 (most have none)
        """Drop the last layers, if the job doesn't run them."""

    def network(self, scenario: Scenario, worst_case: bool = False) -> Network:
        """With `worst_case`, each guess is taken the way that needs more memory."""
        shapes = self.shapes(scenario)
        shapes_given = not scenario.shapes.keys() <= {*shapes.inputs}

        def finished(worst: bool) -> tuple[Architecture, RepeatedBlocks | None]:
            key = shapes.branches, worst, shapes_given, scenario.key("network")
            return self._architectures.get(key, lambda: finish(self._adapted(shapes, scenario, worst, shapes_given)))

        # Where only the simulation makes assumptions, the likeliest network is the worst too.
        return Network(*finished(worst_case and bool(finished(False)[0].assumptions)), shapes, self.shapes, worst_case)

    def _adapted(self, shapes: Shapes, scenario: Scenario, worst_case: bool, shapes_given: bool) -> Draft:
        key = shapes.branches, worst_case, scenario.mode, *(getattr(scenario, name) for name in _OVERRULED)
        draft = self._drafts.get(key, lambda: self.draft(shapes, scenario, worst_case)).copied()
        _note_idle_overrides(draft, scenario)
        if scenario.freeze and scenario.freeze != NOTHING_FROZEN:
            freeze_through(draft, scenario.freeze)
        if scenario.cut:
            cut_after(draft, scenario.cut)
        else:
            self.trim(draft, scenario, shapes_given)
        frozen = [name for name, each in draft.state_dict.items() if not (each.trainable or each.quantised)]
        if scenario.quantize:
            quantise(draft, scenario.quantize)
        if scenario.lora:
            add_lora(draft, scenario.lora, scenario.lora_targets, frozen, bool(scenario.lora_dropout))
        if scenario.loop == "sft":
            fuse_head_and_loss(draft)
        if scenario.last_logits or scenario.generate:
            keep_last_logits(draft)
        if not (scenario.training or draft.pretrained):
            keep_cache(draft, scenario.kv_cache)
        return draft


def _note_idle_overrides(draft: Draft, scenario: Scenario) -> None:
    answered = {note.setting for note in draft.notes}
    for setting in _OVERRULED:
        if getattr(scenario, setting) and setting not in answered:
            draft.notes.append(Note(f"Setting {setting} changes nothing in this model and mode.", setting=setting))


def sizes(model: Model) -> Sizes:
    """The sizes that a scenario can set for this model, at their defaults; None for one that it lacks.

    calc.sizes(calc.load("bert")).sequence
    """
    return checked(model).default_sizes


def checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise Error(f"Expected a model from calc.load, not {type(model).__name__}. Load the file first.")
    return model
