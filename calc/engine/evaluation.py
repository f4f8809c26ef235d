"""Add the card to a trace: its workspaces, the allocator against its capacity, the correction, and the verdict."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from calc.allocators import tensorflow
from calc.allocators.history import History
from calc.allocators.replay import Replays
from calc.core.errors import Error
from calc.core.memo import Memo
from calc.core.notes import Note
from calc.core.units import MIB, format_bytes
from calc.devices import HOST, Card, Convolution, Correction
from calc.devices.hardware import Hardware
from calc.devices.kernels.attention import CudnnAttention
from calc.devices.kernels.experts import ExpertCopies
from calc.devices.kernels.rates import listed_rates
from calc.devices.kernels.recurrence import Recurrence
from calc.devices.kernels.reduction import Reduction
from calc.engine.result import Estimate, Verdict
from calc.scenario import Scenario
from calc.traces.events import PerMultiprocessor, Workspace
from calc.traces.requests import DeviceTrace
from calc.traces.trace import Trace

# Outside PyTorch's statistics. The larger of the figures that users report for two to four A100s (NVIDIA/nccl #964).
_NCCL_BYTES = 688_000_000 // MIB * MIB


class Placement(NamedTuple):
    """Where a trace runs."""

    card: Card | None
    correction: Correction
    allocator: str
    size_of: Callable[[Workspace], int]
    capacity_bytes: int | None  # for the process
    room_bytes: int | None  # and for the allocator
    notes: tuple[Note, ...]

    @classmethod
    def of(cls, card: Card | None, correction: Correction, scenario: Scenario) -> "Placement":
        notes = [*correction.notes]
        if correction.context_bytes and scenario.strategy not in (None, "split"):
            correction = replace(correction, context_bytes=correction.context_bytes + _NCCL_BYTES)
            notes.append(Note(f"The context includes {format_bytes(_NCCL_BYTES)} for NCCL's buffers.", guess=True))
        capacity = _capacity(scenario, correction)
        room = None if capacity is None else int((capacity - correction.context_bytes) / correction.factor)
        if scenario.allocator == "tensorflow":
            limit = _tensorflow_limit(scenario, card, correction.context_bytes)
            room = room if limit is None or room is None else min(room, limit)
            notes += tensorflow.notes(limit)
        allocator = "host" if correction.on_host else str(scenario.allocator)
        return cls(card, correction, allocator, workspace_sizes(card, correction), capacity, room, tuple(notes))

    def running(self, trace: Trace) -> "Placement":
        """With the context of the libraries that it calls, and what is to be said of its workspaces."""
        correction, room = self.correction, self.room_bytes
        spared, note = correction.spared_bytes(trace.libraries), correction.workspace_note
        return self._replace(
            correction=replace(correction, context_bytes=correction.context_bytes - spared),
            room_bytes=None if room is None else room + int(spared / correction.factor),
            notes=(*self.notes, note) if note and trace.convolutions else self.notes,
        )


class Probe(NamedTuple):
    """Less than an estimate, and quicker."""

    least_bytes: int  # the context and the live tensors
    capacity_bytes: int | None
    fits: Callable[[], bool]  # it takes one replay, or none where the tensors alone are too much
    may_be_roomy: bool  # otherwise the tensors alone make it tight at best

    @property
    def overflows(self) -> bool:
        return self.capacity_bytes is not None and self.least_bytes > self.capacity_bytes

    def may_reach(self, verdict: Verdict | None) -> bool:
        return not self.overflows and (self.may_be_roomy or verdict != Verdict.FITS)


def probe(trace: Trace, placement: Placement, memo: Memo[Replays] | None = None) -> Probe:
    _, correction, allocator, size_of, capacity, room, _ = placement.running(trace)
    devices = _replays(trace, allocator, size_of, memo)
    tensors = max(each.requests.most_required for each in devices)
    in_range = capacity is None or correction.range(tensors, trace.convolutions)[1] <= capacity
    may_be_roomy = in_range or tensors <= _room_when_full(correction, room)
    least = correction.context_bytes + tensors
    return Probe(least, capacity, lambda: all(each.fitting(room) for each in devices), may_be_roomy)


def evaluate(trace: Trace, placement: Placement, scenario: Scenario, memo: Memo[Replays] | None = None) -> Estimate:
    placement = placement.running(trace)
    card, correction, capacity = placement.card, placement.correction, placement.capacity_bytes
    context = correction.context_bytes
    histories, within_room = _histories(trace, placement, memo)
    fullest = max(histories, key=lambda history: history.reserved_bytes)
    process = correction.process_bytes(fullest.reserved_bytes)
    low, high = correction.range(fullest.reserved_bytes, trace.convolutions)
    fits = None if capacity is None else within_room and context <= capacity
    peak = fullest.peak(trace.layer_names)
    rates = correction.rates or (listed_rates(card) if card else None)
    return Estimate(
        scenario=scenario,
        allocated_bytes=fullest.allocated_bytes,
        reserved_bytes=fullest.reserved_bytes,
        process_bytes=process,
        low_bytes=low,
        high_bytes=high,
        capacity_bytes=capacity,
        verdict=_verdict(fits, high, capacity),
        card=card,
        correction=correction.description,
        parts={**peak.parts, "slack": process - context - fullest.allocated_bytes, "context": context},
        peak=peak.moment,
        gpu_bytes=tuple(correction.process_bytes(history.reserved_bytes) for history in histories),
        notes=(*trace.notes, *placement.notes),
        _trace=trace,
        _rates=rates.with_tf32() if rates and scenario.tf32 else rates,
        _replay=lambda: _histories(trace, placement, memo)[0],
    )


def _histories(trace: Trace, placement: Placement, memo: Memo[Replays] | None) -> tuple[list[History], bool]:
    """Each GPU's, and whether they all fit.

    Short of room an allocator frees its cache and retries, so a job can fit in less than it would take. Where it
    doesn't fit, the history is that on a card without limit.
    """
    devices = _replays(trace, placement.allocator, placement.size_of, memo)
    fitting = [each.fitting(placement.room_bytes) for each in devices]
    return [within or each.under(None) for each, within in zip(devices, fitting, strict=True)], all(fitting)


def worst_case_bytes(likely: Trace, worst: Trace, placement: Placement, memo: Memo[Replays] | None = None) -> int:
    """How much more the job needs if its guesses are wrong. The worst case is only summed, and not replayed."""
    if not likely.doubts:
        return likely.unseen_bytes
    own = [each.requests for each in _replays(likely, placement.allocator, placement.size_of, memo)]
    others = own if worst is likely else [device.requests(placement.size_of) for device in worst.devices]
    more = max(each.most_with_last_output for each in others) - max(each.most_requested for each in own)
    return max(more, 0) + likely.unseen_bytes


def with_upper_end(
    result: Estimate, trace: Trace, placement: Placement, more_bytes: int, memo: Memo[Replays] | None = None
) -> Estimate:
    """The final upper end and verdict, where wrong guesses could cost so many more bytes.

    The range is for a card with room to spare. A full one empties its cache and does without workspaces, so a job
    whose range passes the capacity is still safe if it also runs in less, by the margin for a full card.
    """
    _, correction, allocator, size_of, capacity, room, _ = placement.running(trace)
    high = correction.range(result.reserved_bytes + more_bytes, trace.convolutions)[1]
    less = _room_when_full(correction, room) - more_bytes
    if result.fits and capacity and high > capacity and less > 0:
        devices = _replays(trace, allocator, size_of, memo)
        high = capacity if all(each.fitting(less) for each in devices) else high
    return replace(result, high_bytes=high, verdict=_verdict(result.fits, high, capacity))


def _room_when_full(correction: Correction, room: int | None) -> int:
    """Less the margin for a full card; 0 where no such margin is known."""
    return room - correction.when_full.bytes_for(room, 0) if room and correction.when_full else 0


def _verdict(fits: bool | None, high_bytes: int, capacity_bytes: int | None) -> Verdict | None:
    if capacity_bytes is None:
        return None
    return Verdict.of(bool(fits), high_bytes <= capacity_bytes)


def workspace_sizes(card: Card | None, correction: Correction) -> Callable[[Workspace], int]:
    return cache(partial(_workspace_bytes, Hardware.of(card), correction))


def _workspace_bytes(hardware: Hardware, correction: Correction, workspace: Workspace) -> int:
    match workspace:
        case Convolution():
            return correction.workspace(workspace)
        case Recurrence() if correction.recurrent_space:
            return correction.recurrent_space(workspace)
        case Recurrence() | Reduction():
            return workspace.bytes_on(hardware)
        case CudnnAttention():
            return workspace.workspace_bytes
        case ExpertCopies():
            return workspace.bytes_on(hardware, correction.bandwidth)
        case PerMultiprocessor():
            return workspace.size * hardware.multiprocessors
        case _:
            return hardware.cublas_workspace


def _replays(
    trace: Trace, allocator: str, size_of: Callable[[Workspace], int], memo: Memo[Replays] | None
) -> list[Replays]:
    def of(device: DeviceTrace) -> Replays:
        key = device, allocator, *map(size_of, device.workspaces)
        return (memo or Memo(1)).get(key, lambda: Replays(device.requests(size_of), allocator))

    return [*map(of, trace.devices)]


def _capacity(scenario: Scenario, correction: Correction) -> int | None:
    """The smaller of the budget and what others leave of the card."""
    card, budget = correction.capacity_bytes, scenario.budget
    if card is not None and budget:
        if scenario.gpu == HOST:  # a budget is the only way to ask about a machine larger than this one
            card = max(card, budget)
        return max(min(budget, card - scenario.occupied), 0)
    whole = budget or card
    if scenario.occupied and whole is None:
        raise Error("occupied is the part of a card that others hold. Name the card with gpu, or give a budget.")
    return None if whole is None else max(whole - scenario.occupied, 0)


def _tensorflow_limit(scenario: Scenario, card: Card | None, context: int) -> int | None:
    """It leaves a reserve on the card, whatever the budget."""
    if card is None:
        return None
    return tensorflow.memory_limit(max(card.usable_bytes - scenario.occupied - context, 0), card.compute_capability[0])
