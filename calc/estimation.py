"""Run the stages: graph and shapes, layers, allocation events, allocator, estimate."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import accumulate

from calc.allocators import Event, replay, tensorflow
from calc.allocators.history import History
from calc.devices import HOST, Card, Correction, correction_for, find_card
from calc.dtypes import BFLOAT16
from calc.errors import Error
from calc.gc_pause import gc_paused
from calc.graph import at_sizes
from calc.graph.model import Model, SizedGraph
from calc.notes import Note
from calc.result import Estimate
from calc.scenario import DEFAULT_OPTIMIZER, Scenario
from calc.simulate import onnxruntime, pytorch
from calc.simulate.sharing import in_one_process
from calc.simulate.simulation import Simulation
from calc.text import in_a_row
from calc.units import MIB, format_bytes, parse_version

# Outside PyTorch's statistics. The larger of the figures that users report for two to four A100s (NVIDIA/nccl #964).
_NCCL_BYTES = 688_000_000 // MIB * MIB
_NOT_MODELLED = Note("Not modelled: torch.compile, CUDA graphs, and the trial runs of cudnn.benchmark.")

Job = tuple[SizedGraph, Scenario]


def estimate(model: Model, scenario: Scenario | None = None) -> Estimate:
    """How much memory the job needs, and whether it fits."""
    return estimate_together([(model, scenario or Scenario())])


def estimate_together(jobs: Sequence[tuple[Model, Scenario]]) -> Estimate:
    """Several models that take turns in one process. The first scenario says where it runs."""
    if not jobs or not all(isinstance(job, tuple | list) and len(job) == 2 for job in jobs):
        raise Error("Give at least one model, each with its scenario: [(model, scenario), ...].")
    graph, first = _settled(*jobs[0])
    others = [_settled(model, replace(each, allocator=first.allocator)) for model, each in jobs[1:]]
    card = find_card(first.gpu, first.calibration) if first.gpu else None
    return _estimate([(graph, first), *others], card, correction_for(first, card))


def estimate_on(model: Model, scenario: Scenario, card: Card | None, correction: Correction) -> Estimate:
    """With a card and a correction that need not be stored anywhere."""
    return _estimate([_settled(model, scenario)], card, correction)


@gc_paused()
def _settled(model: Model, scenario: Scenario) -> Job:
    """The graph at the sizes asked, and the scenario with what was left open filled in."""
    graph = at_sizes(model, scenario)
    allocator = scenario.allocator or "pytorch"
    if not scenario.allocator and not scenario.needs_pytorch and onnxruntime.only_runs_here(graph):
        allocator = "onnxruntime"
    if scenario.optimizer and not scenario.training:
        idle = Note("The optimizer counts only in training, and this is inference.", setting="mode")
        graph = replace(graph, notes=(*graph.notes, idle))
    optimizer = (scenario.optimizer or DEFAULT_OPTIMIZER) if scenario.training else None
    return graph, replace(with_sizes_used(graph, scenario), optimizer=optimizer, allocator=allocator)


def with_sizes_used(graph: SizedGraph, scenario: Scenario) -> Scenario:
    """Sizes that were left open are filled in, and a shape that a size overruled becomes the one that ran."""
    if not scenario.shapes:  # beside a shape given outright, they might contradict it
        return replace(scenario, **asdict(graph.sizes))
    used = {name: graph.tensors[name].shape for name in graph.inputs if name in scenario.shapes}
    return replace(scenario, shapes={**scenario.shapes, **used})


@gc_paused()
def _estimate(jobs: Sequence[Job], card: Card | None, correction: Correction) -> Estimate:
    scenario = jobs[0][1]
    notes = [*correction.notes, *(note for job in jobs for note in _scenario_notes(job, card))]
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

    def held(history: History) -> int:
        return round(history.reserved_bytes * correction.factor)

    allocator = "host" if correction.on_host else str(scenario.allocator)
    simulations = [_simulate(job, card, correction) for job in jobs]
    simulation = in_one_process(list(zip(_names(jobs), simulations, strict=True)))
    histories, fitting = zip(*(_replayed(events, allocator, room) for events in simulation.devices), strict=True)
    fullest = max(histories, key=held)
    process = context + held(fullest)
    low, high = correction.range(process, fullest.reserved_bytes, simulation.convolutions)
    if high > process:
        worst = fullest.reserved_bytes + sum(
            _doubt(job, each, card, correction) for job, each in zip(jobs, simulations, strict=True)
        )
        high = correction.range(context + round(worst * correction.factor), worst, simulation.convolutions)[1]
        if doubts := list(dict.fromkeys(doubt for each in simulations for doubt in each.doubts)):
            notes.append(Note(f"The upper end of the range allows for {in_a_row(doubts)}."))
    fits = None if capacity is None else all(fitting) and context <= capacity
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
        parts={**fullest.peak.parts, "slack": held(fullest) - fullest.allocated_bytes, "context": context},
        peak=fullest.peak.moment,
        gpu_bytes=tuple(context + held(history) for history in histories),
        notes=tuple(dict.fromkeys((*(note for graph, _ in jobs for note in graph.notes), *simulation.notes, *notes))),
        weights=simulation.weights,
        _layers=simulation.layers,
        _histories=sorted(histories, key=held, reverse=True),
    )


def _simulate(job: Job, card: Card | None, correction: Correction, worst_case: bool = False) -> Simulation:
    graph, scenario = job
    if scenario.framework == "onnxruntime":
        return onnxruntime.simulate(graph, scenario, card, correction.workspace)
    exported_with = graph.model.producer_version if graph.model.producer == "pytorch" else None
    known = (
        each for each in (scenario.torch_version, correction.torch_version, exported_with) if parse_version(each or "")
    )
    scenario = replace(scenario, torch_version=next(known, None))
    return pytorch.simulate(graph, scenario, card, correction.workspace, worst_case)


def _replayed(events: Sequence[Event], allocator: str, room: int | None) -> tuple[History, bool]:
    """Short of room an allocator frees its cache and retries, so a job can fit in less than it would take."""
    unconstrained = History(events, replay(events, allocator))
    if room is None or unconstrained.reserved_bytes <= room:
        return unconstrained, True
    constrained = replay(events, allocator, max(room, 0))
    return (History(events, constrained), True) if constrained.fits else (unconstrained, False)


def _doubt(job: Job, simulation: Simulation, card: Card | None, correction: Correction) -> int:
    """How much more the job needs if the guesses about what the export hid are wrong."""
    if not simulation.doubts:
        return simulation.unseen_bytes
    worst = _simulate(job, card, correction, worst_case=True)
    return max(_most_requested(worst) - _most_requested(simulation), 0) + simulation.unseen_bytes


def _most_requested(simulation: Simulation) -> int:
    changes = (
        [buffer.size if allocates else -buffer.size for buffer, allocates, _ in each] for each in simulation.devices
    )
    return max(max(accumulate(each), default=0) for each in changes)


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


def _scenario_notes(job: Job, card: Card | None) -> Iterator[Note]:
    graph, scenario = job
    if card and scenario.budget and scenario.budget > card.usable_bytes:
        usable = format_bytes(card.usable_bytes)
        if card.id == HOST:
            yield Note(f"The verdict is for the budget, which is more than this machine's {usable}.", setting="budget")
        else:
            text = f"The budget is more than the {card.name}'s usable {usable}, so the verdict is for the card."
            yield Note(f"{text} To plan for the budget alone, name no card.", setting="budget")
    if scenario.framework != "pytorch":
        return
    if onnxruntime.only_runs_here(graph):
        text = "Only ONNX Runtime can run this graph. These figures put its operators through PyTorch's allocator."
        advice = " Quantised weights don't train: for training, export the model before it is optimised."
        yield Note(text + advice * scenario.training, guess=True, setting="allocator")
    if card and (0, 0) < card.compute_capability < (8, 0) and scenario.float_type == BFLOAT16:
        yield Note(f"The {card.name} has no native bfloat16: it is slow or refused there. Use fp16.")
    yield _NOT_MODELLED


def _names(jobs: Sequence[Job]) -> list[str]:
    counts = Counter(graph.model.name for graph, _ in jobs)
    return [
        f"{graph.model.name} ({n})" if counts[graph.model.name] > 1 else graph.model.name
        for n, (graph, _) in enumerate(jobs, 1)
    ]
