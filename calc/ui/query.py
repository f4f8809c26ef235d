"""From the page's settings to the job that they ask about."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any

from calc import advice
from calc.devices import find_card, stored
from calc.devices.store import Stored
from calc.errors import Error
from calc.estimation import with_sizes_used
from calc.network.model import Model, at_sizes, sizes
from calc.result import Estimate
from calc.scenario import Scenario
from calc.simulate.onnxruntime import only_runs_here
from calc.ui import controls, models
from calc.ui.controls import Control
from calc.ui.state import Settings, as_text

USUAL_BATCH = 64
BESIDE = "beside"
STARTING_CARD = "starting_gpu"  # this machine's card, in force until one is chosen
KEPT_BY_RESET = ("model", models.WIDTHS, STARTING_CARD)

_START: dict[str, Any] = {"mode": "train", "gpu": "t4"}  # what a link means where it is silent


def attempt() -> suppress:
    """Around a question that only improves the controls. If the job fails too, the verdict says so, once."""
    return suppress(Exception)


@dataclass(frozen=True)
class Query:
    """It keys the caches, so it holds all that an answer depends on."""

    model: Model
    scenario: Scenario
    beside: tuple[tuple[Model, Scenario], ...] = ()
    words: tuple[str, ...] = field(default=(), compare=False)  # the models, as the command line names them
    profiles: Stored = field(default_factory=stored)

    def in_words(self) -> list[tuple[str, str]]:
        """Each model's name and its settings."""
        others = [(model, with_sizes_used(at_sizes(model, its), its)) for model, its in self.beside]
        pairs = [(self.model, estimate_of(self).scenario), *others]
        names = Counter(model.name for model in {model for model, _ in pairs})
        return [
            (word if names[model.name] > 1 else model.name, advice.describe(scenario))
            for word, (model, scenario) in zip(self.words, pairs, strict=True)
        ]


class Draft:
    """One model's settings, read one by one. Those that don't apply to it or to the mode are passed over, not lost."""

    def __init__(self, settings: Settings, key: str, beside: bool = False) -> None:
        self.key, self.prefix = key, f"{key}." if beside else ""
        self.values: dict[str, Any] = {}  # by Scenario's field
        self.problems: dict[str, Exception] = {}  # by setting
        self.model: Model | None = None
        try:
            self.model = models.find(key, settings)
            sizes = advice.adjustable_sizes(self.model)
        except Exception as error:
            self.model, sizes = None, ()
            self.problems[key if key == models.WIDTHS else BESIDE if beside else "model"] = error
        self._settings = settings
        self._offered = controls.OF_A_MODEL_BESIDE if beside else controls.CONTROLS
        self.facts = {*sizes, *(() if "context" in sizes else ("no cache",))}
        self._read()  # the mode and the number of GPUs decide what else applies, so it takes two rounds
        self.values = ({"mode": "infer"} if beside else self._usual()) | self.values
        self.facts |= {self.values["mode"], *(("several gpus",) if self.values.get("gpus", 1) > 1 else ())}
        self._read()

    def scenario(self) -> Scenario:
        if self.problems:
            raise next(iter(self.problems.values()))
        return Scenario(**self.values)

    def applicable(self, among: Collection[Control]) -> list[Control]:
        return [control for control in among if self.facts.issuperset(control.needs)]

    def shown(self, name: str) -> Any:
        """The value in force: for a size that nobody set, the one that was chosen."""
        if name in self.values or self.model is None or name not in advice.adjustable_sizes(self.model):
            return self.values.get(name, getattr(Scenario(), name))
        if "shapes" in self.values:
            with attempt():
                return getattr(at_sizes(self.model, self.scenario()).sizes, name)
        return getattr(sizes(self.model), name)

    def _read(self) -> None:
        for control in self.applicable(self._offered):
            name = self.prefix + control.name
            if name not in self._settings:
                continue
            try:
                value = control.read(self._settings[name])
                if control.kind == "card" and value:
                    value = find_card(value).id
            except Error as error:
                self.problems[name] = error
                continue
            if not control.options or as_text(value) in control.options:
                self.values[control.name] = value

    def _usual(self) -> dict[str, Any]:
        # A batch would overrule the first axis of a shape that is given outright.
        suiting = _suiting(self.model, with_batch="shapes" not in self.values) if self.model else {}
        return _START | suiting | {"gpu": self._starting_card()}

    def _starting_card(self) -> str | None:
        """Nobody chose it, so it gives way to a budget that it could not hold."""
        card = find_card(_START["gpu"])
        with suppress(Error):  # a link from another machine may name a card that only its profiles know
            card = find_card(self._settings.get(STARTING_CARD, card.id))
        return None if self.values.get("budget", 0) > card.usable_bytes else card.id


@lru_cache(16)
def _suiting(model: Model, with_batch: bool) -> dict[str, Any]:
    """Training at a usual batch where the model allows it, unless the file was plainly made to be served."""
    with attempt():
        own = at_sizes(model, Scenario())
        batches: list[dict[str, Any]] = [{"batch": USUAL_BATCH}] * (with_batch and own.sizes.batch == 1)
        for start in () if own.cache_inputs or only_runs_here(own) else (*batches, {}):
            with attempt():
                estimate_of(Query(model, Scenario(**_START | start)))
                return start
    return {"mode": "infer"}


@lru_cache(6)
def estimate_of(query: Query) -> Estimate:
    return advice.estimate_beside(query.model, query.scenario, query.beside)


def own_draft(settings: Settings) -> Draft:
    return Draft(settings, models.chosen(settings))


def drafts(settings: Settings) -> list[Draft]:
    """The chosen model's, then those of the others in its process."""
    return [own_draft(settings), *(Draft(settings, key, beside=True) for key in keys_beside(settings))]


def keys_beside(settings: Settings) -> list[str]:
    return list(dict.fromkeys(settings.get(BESIDE, "").split()))[: models.MOST_UPLOADS]


def query_from(settings: Settings) -> Query:
    pairs, chosen = [], []
    for draft in drafts(settings):
        scenario = draft.scenario()
        assert draft.model
        pairs.append((draft.model, scenario))
        chosen.append((draft.key, draft.model))
    return Query(*pairs[0], tuple(pairs[1:]), models.command_words(chosen))


def changes_between(old: Scenario, new: Scenario) -> Settings:
    names = (each.name for each in fields(Scenario))
    return {name: as_text(getattr(new, name)) for name in names if getattr(new, name) != getattr(old, name)}


def about_the_job(settings: Settings) -> Settings:
    """Without those that only say how to look at it."""
    names = {*KEPT_BY_RESET, BESIDE, *(control.name for control in controls.CONTROLS)}
    names |= {f"{key}.{control.name}" for key in keys_beside(settings) for control in controls.OF_A_MODEL_BESIDE}
    return {name: text for name, text in settings.items() if name in names}
