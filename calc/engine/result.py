"""The answer to one scenario."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from functools import cached_property
from typing import Any

from calc.allocators.history import History, Holder, TimelinePoint
from calc.core.gc_pause import gc_paused
from calc.core.notes import Note
from calc.devices import Card
from calc.devices.kernels.rates import Rates
from calc.engine.timing import Timing, Untimed, by_layer, time_step
from calc.scenario import Scenario
from calc.traces.events import Moment
from calc.traces.rows import LayerRun, WeightRow
from calc.traces.trace import Trace


class Verdict(StrEnum):
    """The best first. Each equals its text."""

    FITS = "fits"
    TIGHT = "tight"  # the estimate fits, and the upper end of its range does not
    DOES_NOT_FIT = "does not fit"

    @classmethod
    def of(cls, fits: bool, roomy: bool) -> "Verdict":
        return cls.DOES_NOT_FIT if not fits else cls.FITS if roomy else cls.TIGHT


@dataclass(frozen=True, slots=True)
class ActivationRow(LayerRun):
    live_bytes: int  # the most that is allocated while the layer runs, weights and all
    operations: int | None = None  # in a whole step, so with its backward pass and any recomputation
    seconds: float | None = None  # of the card's time, likewise


@dataclass(frozen=True)
class RepositoryFile:
    """One of the files that a model's name could have meant."""

    label: str
    bytes: int
    verdict: Verdict


@dataclass(frozen=True)
class Server:
    """What a server makes of a card."""

    cache_tokens: int  # as it logs them
    low_cache_tokens: int
    high_cache_tokens: int
    starts: bool
    requests: int  # as long as `context`, at once
    longest_context: int  # with which it would start
    needed_bytes: int  # the process, with no more cache than the job needs
    allowed_bytes: int  # and with all that the server takes
    # Of a server that spills to the host what the card has no room for, as they end up.
    context: int | None = None  # of all its slots together
    gpu_layers: int | None = None  # as it logs them
    cpu_experts: int | None = None  # the layers on the card whose experts are not
    host_bytes: int | None = None  # of weights and cache
    tokens_per_second: float | None = None  # for one short request
    prompt_tokens_per_second: float | None = None
    files: tuple[RepositoryFile, ...] = ()  # where a repository was named without a choice among them


@dataclass(frozen=True)
class Estimate:
    """What `calc.estimate` found. Sizes are in bytes; docs/what-ifs.md describes each field.

    `allocated_bytes` and `reserved_bytes` are PyTorch's two peaks, and `process_bytes` is what nvidia-smi would show,
    likely between `low_bytes` and `high_bytes`. With several GPUs the figures are the fullest one's.
    """

    scenario: Scenario  # as asked, with the sizes, optimizer and allocator that were chosen filled in
    allocated_bytes: int
    reserved_bytes: int
    process_bytes: int
    low_bytes: int
    high_bytes: int
    capacity_bytes: int | None  # what the process may use: the smaller of the budget and the card less `occupied`
    verdict: Verdict | None  # None without a card or a budget
    card: Card | None
    correction: str  # which one was used, in a few words
    parts: Mapping[str, int]  # each Part, then "slack" and "context"; they add up to `process_bytes`
    peak: Moment
    gpu_bytes: tuple[int, ...]  # `process_bytes` of each GPU whose figure differs, the first GPU first
    notes: tuple[Note, ...]
    _trace: Trace = field(repr=False, compare=False)
    _replay: Callable[[], Sequence[History]] = field(repr=False, compare=False)  # they are too large to keep
    _rates: Rates | None = field(default=None, repr=False, compare=False)
    server: Server | None = None  # of a server, on a card or a budget
    _pool_bytes: int = field(default=0, repr=False, compare=False)  # a server's cache, which is beside the trace
    _account: tuple[str, str] = field(default=("", ""), repr=False, compare=False)  # see Deployment

    @property
    def fits(self) -> bool | None:
        return None if self.verdict is None else self.verdict != Verdict.DOES_NOT_FIT

    @property
    def cache_tokens(self) -> int | None:
        return self.server.cache_tokens if self.server else None

    @property
    def needed_bytes(self) -> int:
        """`process_bytes`, less the cache that a server only takes because there is room."""
        return self.server.needed_bytes if self.server else self.process_bytes

    @property
    def timing(self) -> Timing | None:
        """None where nothing backs a time, and then `time_notes` says why."""
        return self._timed if isinstance(self._timed, Timing) else None

    @property
    def step_seconds(self) -> float | None:
        return self.timing.seconds if self.timing else None

    @property
    def low_seconds(self) -> float | None:
        return self.timing.low_seconds if self.timing else None

    @property
    def high_seconds(self) -> float | None:
        return self.timing.high_seconds if self.timing else None

    @property
    def time_notes(self) -> tuple[Note, ...]:
        return self._timed.notes if isinstance(self._timed, Timing) else (self._timed,)

    @cached_property
    def _timed(self) -> Timing | Note:
        """Worked out on first use, since most estimates are a search's and only their memory is read."""
        if self.server and self.server.tokens_per_second:
            return Note("The speeds are for one short request, and are fitted to published runs on other machines.")
        try:
            return time_step(self._trace, self.card, self._rates, self.scenario)
        except Untimed as why:
            return Note(str(why))

    @cached_property
    def weights(self) -> Sequence[WeightRow]:
        return self._trace.weights()

    @cached_property
    def layers(self) -> Sequence[LayerRun]:
        """`activations` without the columns that take a replay."""
        return self._trace.layers()

    @cached_property
    @gc_paused()
    def activations(self) -> Sequence[ActivationRow]:
        """One row for each layer, in the order that they run."""
        levels: dict[str, tuple[int, int]] = {}
        for history in self._histories()[::-1]:
            levels |= history.during_forward(self._step_shown, self._trace.layer_names)
        rows, left = [], levels[""][1]
        costs = by_layer(self._trace, self._rates if self.timing else None)
        for layer in self.layers:
            most, left = levels.get(layer.name, (left, left))  # a view has no events of its own
            operations, seconds = next(costs, (None, None))
            own = {each.name: getattr(layer, each.name) for each in fields(layer)}
            rows.append(
                ActivationRow(**own, live_bytes=most + self._pool_bytes, operations=operations, seconds=seconds)
            )
        return rows

    @cached_property
    @gc_paused()
    def timeline(self) -> Sequence[TimelinePoint]:
        """Memory by part over one step: a point for each layer in each phase, at that layer's fullest."""
        points, pool = self._histories()[0].timeline(self._step_shown, self._trace.layer_names), self._pool_bytes
        if pool:
            return [
                TimelinePoint(moment, {**parts, "kv_cache": pool}, reserved + pool)
                for moment, parts, reserved in points
            ]
        return points

    @cached_property
    def holders(self) -> Sequence[Holder]:
        """The layers, or a recording's lines, that allocated what is live at the peak. The largest first."""
        return self._histories()[0].holders(self._trace.layer_names)

    def _histories(self) -> Sequence[History]:
        """The fullest GPU's first."""
        return sorted(self._replay(), key=lambda history: history.reserved_bytes, reverse=True)

    @property
    def _step_shown(self) -> int:
        return self._trace.step_shown or max(self.peak.step, 1)

    def to_json(self) -> dict[str, Any]:
        """Everything but the tables, in plain types."""
        figures = ("allocated", "reserved", "process", "low", "high", "capacity")
        return {
            **{f"{figure}_bytes": getattr(self, f"{figure}_bytes") for figure in figures},
            "fits": self.fits,
            "verdict": self.verdict,
            "card": self.card and self.card.name,
            "correction": self.correction,
            "parts": dict(self.parts),
            "peak": {"step": self.peak.step, "phase": str(self.peak.phase), "layer": self.peak.layer},
            "gpu_bytes": list(self.gpu_bytes),
            "cache_tokens": self.cache_tokens,
            "server": self.server and asdict(self.server),
            "scenario": {"mode": self.scenario.mode, **self.scenario.settings()},
            "notes": [asdict(note) for note in self.notes],
            "step_seconds": self.step_seconds,
            "low_seconds": self.low_seconds,
            "high_seconds": self.high_seconds,
            "timing": self.timing and self.timing.to_json(),
            "time_notes": [asdict(note) for note in self.time_notes],
        }
