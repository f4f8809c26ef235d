"""From the page's settings to the job that they ask about."""

from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl
from weakref import ref

from calc import advice
from calc.core.errors import Error
from calc.core.memo import Memo
from calc.devices import stored
from calc.devices.profiles.store import StoredProfiles
from calc.engine.result import Estimate
from calc.estimation import with_sizes_used
from calc.network.model import Model, sizes
from calc.runtimes.registry import RUNTIMES, at_sizes, runtime_for
from calc.scenario import GGUF_LOOPS, SETTINGS, Scenario, Setting
from calc.scenario.kinds import Condition
from calc.scenario.setting import SERVERS, unmet
from calc.sources.recordings.model import RecordedModel
from calc.ui import controls, models, own_card
from calc.ui.faults import attempt
from calc.ui.state import Settings

USUAL_BATCH = 64
BESIDE, PINNED = "beside", "pinned"
KEPT_BY_RESET = ("model", models.WIDTHS, own_card.STARTING_CARD, own_card.STARTING_BUDGET)

_START: dict[str, Any] = {"mode": "train", "gpu": own_card.USUAL_CARD}  # what a link means where it is silent
_PLACE = [name for name, each in SETTINGS.items() if each.stage == "card" and not each.when]
OF_THE_PLACE = {*_PLACE, own_card.STARTING_CARD, own_card.STARTING_BUDGET}
_DEFAULTS = {name: each.default for name, each in SETTINGS.items()}
_starts: Memo[dict[str, Any]] = Memo(32)
_estimates: Memo[Estimate] = Memo(6)


@dataclass(frozen=True)
class Query:
    """All that an answer depends on."""

    model: Model
    scenario: Scenario
    beside: tuple[tuple[Model, Scenario], ...] = ()
    words: tuple[str, ...] = field(default=(), compare=False)  # the models, as the command line names them
    profiles: StoredProfiles = field(default_factory=stored)

    @property
    def key(self) -> Hashable:
        """For a cache. It does not keep the models alive, since each holds tens of megabytes of traces."""
        return self.profiles, *((ref(model), its) for model, its in ((self.model, self.scenario), *self.beside))

    @property
    def training(self) -> bool:
        """Whether any of its models is trained."""
        return self.scenario.training or any(its.training for _, its in self.beside)

    @property
    def is_recorded(self) -> bool:
        return isinstance(self.model, RecordedModel)

    @property
    def knows_only_bytes(self) -> bool:
        """A memory snapshot has no shapes or types, and so no count of parameters."""
        return isinstance(self.model, RecordedModel) and self.model.last.is_snapshot

    @property
    def how_to_resize(self) -> str:
        """For a job that has no size to vary."""
        if self.is_recorded:
            return (
                "A recording keeps the sizes that it ran at. To vary its batch, record it with {batch} in the command."
            )
        return "Its shapes can be set in the sidebar."

    def in_words(self) -> list[tuple[str, str]]:
        """Each model's name and its settings."""
        others = [(model, with_sizes_used(at_sizes(model, its), its)) for model, its in self.beside]
        pairs = [(self.model, estimate_of(self).scenario), *others]
        names = Counter(model.name for model in {model for model, _ in pairs})
        return [
            (word if names[model.name] > 1 else model.name, advice.describe(scenario))
            for word, (model, scenario) in zip(self.words, pairs, strict=True)
        ]


def traits_of(model: Model, loop: str | None = None) -> set[str]:
    """What a field's `models` can ask for: each size that it has, "no cache" if it takes none, "graph" or "config"."""
    sizes = (*advice.adjustable_sizes(model), *["heads"] * model.has_heads)
    if model.loops:
        return {"loops", *sizes}
    if model.from_config:
        return {
            "loops",
            "batch",
            "sequence",
            "config",
            "no cache",
            "heads",
            *["image"] * (model.takes_images and loop not in RUNTIMES),
            *(RUNTIMES[loop].sizes(model, Scenario()) if loop and loop in RUNTIMES else ()),
        }
    return {"graph", *sizes, *(() if "context" in sizes else ("no cache",))}


class Draft:
    """One model's settings, read one by one. Those that don't apply to it or to the mode are passed over, not lost."""

    def __init__(self, settings: Settings, key: str, beside: bool = False) -> None:
        self.key, self.prefix = key, f"{key}." if beside else ""
        self.values: dict[str, Any] = {}  # by Scenario's field
        self.problems: dict[str, Exception] = {}  # by setting
        self.model: Model | None = None
        self.traits: Collection[str] = ()
        try:
            model = models.find(key, settings)
            self.model, self.traits = model, traits_of(model)
        except Exception as error:  # `scenario` raises it, and the controls can still be drawn
            self.problems[key if key == models.WIDTHS else BESIDE if beside else "model"] = error
        while True:  # some fields decide whether others apply, so it takes a few rounds to settle
            chosen, unreadable = self._read(settings, controls.OF_A_MODEL_BESIDE if beside else SETTINGS.values())
            values = ({"mode": "infer"} if beside else self._usual(settings, chosen)) | chosen
            if values == self.values:
                break
            self.values = values
            if self.model:
                self.traits = traits_of(self.model, values.get("loop"))
        self.problems |= unreadable

    def scenario(self) -> Scenario:
        if self.problems:
            raise next(iter(self.problems.values()))
        return Scenario(**self.values)

    def applicable(self, among: Iterable[Setting]) -> list[Setting]:
        among = (each for each in among if not self.model or each.name in self.model.open_settings)
        return [each for each in among if self._meets(each.when) and all(it in self.traits for it in each.models)]

    def choices(self, setting: Setting) -> dict[str, str]:
        """The labels of those that are open, given the other fields."""
        return {each: label for each, label in setting.choices.items() if self._is_open(setting, each)}

    def shown(self, name: str) -> Any:
        """The value in force: for a field that nobody set, the one that follows from the model or the others."""
        if name in self.values or self.model is None:
            return self.values.get(name, _DEFAULTS[name])
        if self.picks_its_own_sizes or name not in advice.adjustable_sizes(self.model):
            with attempt():
                return getattr(self.scenario(), name)
            return _DEFAULTS[name]
        if "shapes" in self.values or self.model.from_config:
            with attempt():
                return getattr(at_sizes(self.model, self.scenario()).sizes, name)
        return getattr(sizes(self.model), name)

    @property
    def picks_its_own_sizes(self) -> bool:
        """So a size that nobody set stays blank."""
        return self.values.get("loop") in GGUF_LOOPS

    def reads_zero_as_unset(self, setting: Setting) -> bool:
        return setting.name == "context" and self.values.get("loop") in SERVERS

    def _is_open(self, setting: Setting, value: Any) -> bool:
        """A model that only some servers run is never trained."""
        if value == 0 and self.reads_zero_as_unset(setting):
            return False
        only = {"loop": self.model.loops, "mode": ("infer",)} if self.model and self.model.loops else {}
        return value in only.get(setting.name, (value,)) and self._meets(setting.condition_for(value))

    def _meets(self, condition: Condition) -> bool:
        return not unmet(condition, ChainMap(self.values, _DEFAULTS))

    def _read(self, settings: Settings, offered: Iterable[Setting]) -> tuple[dict[str, Any], dict[str, Error]]:
        """The values that apply, by field; and what can't be read, by setting."""
        chosen, unreadable = {}, {}
        for setting in self.applicable(offered):
            name = self.prefix + setting.name
            if name not in settings:
                continue
            try:
                value = controls.read(setting, settings[name])
            except Error as error:
                unreadable[name] = error
                continue
            if self._is_open(setting, value):
                chosen[setting.name] = value
        return chosen, unreadable

    def _usual(self, settings: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
        suiting = {}
        if model := self.model:
            with_batch = "shapes" not in chosen  # a batch would overrule the first axis of a shape given outright
            with attempt():
                suiting = _starts.get((ref(model), with_batch), lambda: _suiting(model, with_batch))
        if "config" in self.traits and chosen.get("mode", "train") == "train":
            suiting = {"loop": "trainer"}
        return _START | suiting | own_card.starting_values(settings, chosen)


def _suiting(model: Model, with_batch: bool) -> dict[str, Any]:
    """Training at a usual batch where the model allows it, unless the file was plainly made to be served."""
    if model.loops:
        return {"mode": "infer", "loop": model.loops[0]}
    if model.from_config:
        return {}
    if isinstance(model, RecordedModel):
        return {"mode": "train" if model.trains else "infer"}
    with suppress(Error):
        own = at_sizes(model, Scenario())
        batches: list[dict[str, Any]] = [{"batch": USUAL_BATCH}] * (with_batch and own.sizes.batch == 1)
        is_adopted = runtime_for(model, Scenario()) is not RUNTIMES[Scenario().runtime]
        for start in () if own.cache_inputs or is_adopted else (*batches, {}):
            with suppress(Error):
                estimate_of(Query(model, Scenario(**_START | start)))
                return start
    return {"mode": "infer"}


def estimate_of(query: Query) -> Estimate:
    return _estimates.get(query.key, lambda: advice.estimate_beside(query.model, query.scenario, query.beside))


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
    changed = (name for name in SETTINGS if getattr(new, name) != getattr(old, name))
    return {name: SETTINGS[name].write(getattr(new, name)) for name in changed}


def about_the_job(settings: Settings) -> Settings:
    """Without those that only say how to look at it."""
    names = {*KEPT_BY_RESET, BESIDE, *SETTINGS}
    names |= {f"{key}.{control.name}" for key in keys_beside(settings) for control in controls.OF_A_MODEL_BESIDE}
    return {name: text for name, text in settings.items() if name in names}


def pinned(settings: Settings) -> Settings:
    """The job that Compare holds on to."""
    return about_the_job(dict(parse_qsl(settings.get(PINNED, ""))))


def has_chosen_a_model(settings: Settings) -> bool:
    return "model" in settings or BESIDE in settings


def is_the_example(settings: Settings) -> bool:
    """Whether the job is still the one that the page opened on, on whatever card."""
    return about_the_job(settings).keys() <= OF_THE_PLACE


def place_of(settings: Settings) -> Scenario:
    """Only where the job runs, which is known even where it doesn't."""
    values = own_draft(settings).values
    return Scenario(**{name: values[name] for name in _PLACE if name in values})
