"""Add the card to a trace: its workspaces, the allocator against its capacity, the correction, and the verdict."""

from collections.abc import Callable
from functools import partial

from calc.allocators import History, replay, tensorflow
from calc.devices import HOST, Card, Convolution, Correction
from calc.devices.hardware import Hardware
from calc.devices.reduction import Reduction
from calc.errors import Error
from calc.notes import Note
from calc.result import Estimate
from calc.scenario import Scenario
from calc.traces.events import Workspace
from calc.traces.requests import Requests
from calc.traces.trace import Trace
from calc.units import MIB, format_bytes

# Outside PyTorch's statistics. The larger of the figures that users report for two to four A100s (NVIDIA/nccl #964).
_NCCL_BYTES = 688_000_000 // MIB * MIB


def evaluate(
    trace: Trace, card: Card | None, correction: Correction, scenario: Scenario, doubt_bytes: int = 0
) -> Estimate:
    """Of the scenario it reads where the job runs. `doubt_bytes` more are needed if the trace's guesses are wrong."""
    notes = [*trace.notes, *correction.notes]
    context = correction.context_bytes
    if context and scenario.strategy not in (None, "split"):
        context += _NCCL_BYTES
        notes.append(Note(f"The context includes {format_bytes(_NCCL_BYTES)} for NCCL's buffers.", guess=True))
    capacity = _capacity(scenario, correction)
    room = None if capacity is None else int((capacity - context) / correction.factor)
    if scenario.allocator == "tensorflow":
        limit = _tensorflow_limit(scenario, card, context)
        room = room if limit is None or room is None else min(room, limit)
        notes += tensorflow.notes(limit)

    def process_bytes(reserved_bytes: int) -> int:
        return context + round(reserved_bytes * correction.factor)

    allocator, size_of = "host" if correction.on_host else str(scenario.allocator), workspace_sizes(card, correction)
    replays = (_replayed(device.requests(size_of), allocator, room) for device in trace.devices)
    histories, fitting = zip(*replays, strict=True)
    fullest = max(histories, key=lambda history: history.reserved_bytes)
    process, worst, convolutions = (
        process_bytes(fullest.reserved_bytes),
        fullest.reserved_bytes + doubt_bytes,
        trace.convolutions,
    )
    low = correction.range(process, fullest.reserved_bytes, convolutions)[0]
    high = correction.range(process_bytes(worst), worst, convolutions)[1]
    fits = None if capacity is None else all(fitting) and context <= capacity
    peak = fullest.peak(trace.layer_names)
    return Estimate(
        scenario=scenario,
        allocated_bytes=fullest.allocated_bytes,
        reserved_bytes=fullest.reserved_bytes,
        process_bytes=process,
        low_bytes=low,
        high_bytes=high,
        capacity_bytes=capacity,
        fits=fits,
        verdict=None if capacity is None else "does not fit" if not fits else "tight" if high > capacity else "fits",
        card=card,
        correction=correction.description,
        parts={**peak.parts, "slack": process - context - fullest.allocated_bytes, "context": context},
        peak=peak.moment,
        gpu_bytes=tuple(process_bytes(history.reserved_bytes) for history in histories),
        notes=tuple(notes),
        _trace=trace,
        _histories=sorted(histories, key=lambda history: history.reserved_bytes, reverse=True),
    )


def workspace_sizes(card: Card | None, correction: Correction) -> Callable[[Workspace], int]:
    return partial(_workspace_bytes, Hardware.of(card), correction)


def _workspace_bytes(hardware: Hardware, correction: Correction, workspace: Workspace) -> int:
    if isinstance(workspace, Convolution):
        return correction.workspace(workspace)
    return workspace.bytes_on(hardware) if isinstance(workspace, Reduction) else hardware.cublas_workspace


def _replayed(requests: Requests, allocator: str, room: int | None) -> tuple[History, bool]:
    """Short of room an allocator frees its cache and retries, so a job can fit in less than it would take."""
    unconstrained = replay(requests, allocator)
    if room is None or unconstrained.reserved_bytes <= room:
        return unconstrained, True
    if requests.most_requested(with_optional=False) > room:
        return unconstrained, False
    constrained = replay(requests, allocator, room)
    return (constrained, True) if constrained.fits else (unconstrained, False)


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
