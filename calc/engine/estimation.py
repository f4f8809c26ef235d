"""Trace a job, then evaluate the trace on a card."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Literal, NamedTuple

from calc.core.dtypes import BFLOAT16
from calc.core.errors import Error
from calc.core.gc_pause import gc_paused
from calc.core.notes import Note
from calc.core.text import in_a_row
from calc.core.units import format_bytes, parse_version
from calc.devices import HOST, Card, Correction, correction_for, find_card
from calc.devices.hardware import Hardware
from calc.engine.evaluation import Probe, evaluate, probe, widened, workspace_sizes
from calc.engine.result import Estimate
from calc.engine.serving import Deployment
from calc.network.model import Model, at_sizes
from calc.network.shapes import Shapes
from calc.runtimes import onnxruntime
from calc.runtimes.tracing import trace_of
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel
from calc.traces.sharing import in_one_process
from calc.traces.trace import Trace

_NOT_MODELLED = Note("Not modelled: torch.compile, CUDA graphs, and the trial runs of cudnn.benchmark.")
_IDLE_OPTIMIZER = Note("The optimizer counts only in training, and this is inference.", setting="mode")

WhenWorstCase = Literal["always", "if it fits", "never"]


class Settled(NamedTuple):
    """A model with a scenario in which the sizes, the optimizer and the allocator are filled in."""

    model: Model
    scenario: Scenario
    shapes: Shapes
    notes: tuple[Note, ...]


def estimate(model: Model, scenario: Scenario | None = None) -> Estimate:
    """How much memory the job needs, and whether it fits."""
    return estimate_together([(model, scenario or Scenario())])


@gc_paused()
def estimate_together(jobs: Sequence[tuple[Model, Scenario]], *, doubts: WhenWorstCase = "always") -> Estimate:
    """Several models that take turns in one process. The first scenario says where it runs.

    Weighing doubts takes a second trace. Only the upper end of the range depends on it, and so `tight`.
    """
    settled, card, correction = _placed(jobs)
    return _estimate(settled, card, correction, doubts)


@gc_paused()
def probe_together(jobs: Sequence[tuple[Model, Scenario]]) -> Probe:
    settled, card, correction = _placed(jobs)
    if server := _deployment(settled, card, correction):
        return server.probe()
    traces = [_trace(job, card, correction) for job in settled]
    return probe(
        _in_one_process(settled, traces, card, correction),
        card,
        correction,
        settled[0].scenario,
        settled[0].model.replayed,
    )


@gc_paused()
def estimate_on(model: Model, scenario: Scenario, card: Card | None, correction: Correction) -> Estimate:
    """With a card and a correction that need not be stored anywhere."""
    return _estimate([_settled(model, scenario)], card, correction, "always")


def with_sizes_used(shapes: Shapes, scenario: Scenario) -> Scenario:
    """Sizes that were left open are filled in, and a shape that a size overruled becomes the one that ran."""
    if not scenario.shapes:  # beside a shape given outright, they might contradict it
        return replace(scenario, **asdict(shapes.sizes))
    used = {name: shapes.tensors[name].shape for name in shapes.inputs if name in scenario.shapes}
    return replace(scenario, shapes={**scenario.shapes, **used})


def _placed(jobs: Sequence[tuple[Model, Scenario]]) -> tuple[list[Settled], Card | None, Correction]:
    if not jobs or not all(isinstance(job, tuple | list) and len(job) == 2 for job in jobs):
        raise Error("Give at least one model, each with its scenario: [(model, scenario), ...].")
    first = _settled(*jobs[0])
    where = first.scenario
    others = [_settled(model, replace(each, allocator=where.allocator)) for model, each in jobs[1:]]
    card = find_card(where.gpu, where.calibration) if where.gpu else None
    return [first, *others], card, correction_for(where, card)


def _settled(model: Model, scenario: Scenario) -> Settled:
    shapes = at_sizes(model, scenario)
    allocator = scenario.allocator or "pytorch"
    if not scenario.allocator and not scenario.needs_pytorch and onnxruntime.only_runs_here(shapes):
        allocator = "onnxruntime"
    notes = (*shapes.notes, _IDLE_OPTIMIZER) if scenario.optimizer and not scenario.training else shapes.notes
    optimizer = scenario.optimizer_used if scenario.training else None
    filled_in = replace(with_sizes_used(shapes, scenario), optimizer=optimizer, allocator=allocator)
    return Settled(model, filled_in, shapes, notes)


def _estimate(jobs: Sequence[Settled], card: Card | None, correction: Correction, when: WhenWorstCase) -> Estimate:
    if server := _deployment(jobs, card, correction):
        served = server.estimate()
        return replace(served, notes=(*jobs[0].notes, *served.notes, *_card_notes(jobs[0].scenario, card)))
    traces = [_trace(job, card, correction) for job in jobs]
    result = evaluate(
        _in_one_process(jobs, traces, card, correction), card, correction, jobs[0].scenario, jobs[0].model.replayed
    )
    notes = [*(note for job in jobs for note in job.notes), *result.notes]
    notes += [note for job, each in zip(jobs, traces, strict=True) for note in job.model.remedies_for(each.notes)]
    notes += (note for job in jobs for note in _scenario_notes(job, card))
    if correction.has_range and (when == "always" or (when == "if it fits" and result.verdict == "fits")):
        more = sum(_worst_case_bytes(job, each, card, correction) for job, each in zip(jobs, traces, strict=True))
        result = widened(result, correction, more)
        if doubts := list(dict.fromkeys(doubt for each in traces for doubt in each.assumptions)):
            notes.append(Note(f"The upper end of the range allows for {in_a_row(doubts)}."))
    return replace(result, notes=tuple(dict.fromkeys(notes)))


def _deployment(jobs: Sequence[Settled], card: Card | None, correction: Correction) -> Deployment | None:
    if not any(job.scenario.serving for job in jobs):
        return None
    (model, scenario, *_), *others = jobs
    if others or not isinstance(model, LanguageModel):
        raise Error("A vLLM server holds one model. Estimate the others alone, and give what they need as occupied.")
    return Deployment(model, scenario, card, correction)


def _trace(job: Settled, card: Card | None, correction: Correction, worst_case: bool = False) -> Trace:
    versions = (job.scenario.torch_version, correction.torch_version, job.model.torch_version)
    version = next((each for each in versions if each and parse_version(each)), None)
    scenario = job.scenario if version == job.scenario.torch_version else replace(job.scenario, torch_version=version)
    return trace_of(job.model, scenario, Hardware.of(card), worst_case)


def _worst_case_bytes(job: Settled, trace: Trace, card: Card | None, correction: Correction) -> int:
    """How much more the job needs if its guesses are wrong. The worst case is only summed, and not replayed."""
    if not trace.assumptions:
        return trace.unseen_bytes
    size_of = workspace_sizes(card, correction)
    likely, worst = (
        max(device.requests(size_of).most_requested for device in each.devices)
        for each in (trace, _trace(job, card, correction, worst_case=True))
    )
    return max(worst - likely, 0) + trace.unseen_bytes


def _card_notes(scenario: Scenario, card: Card | None) -> Iterator[Note]:
    if card and scenario.budget and scenario.budget > card.usable_bytes:
        usable = format_bytes(card.usable_bytes)
        if card.id == HOST:
            yield Note(f"The verdict is for the budget, which is more than this machine's {usable}.", setting="budget")
        else:
            text = f"The budget is more than the {card.name}'s usable {usable}, so the verdict is for the card."
            yield Note(f"{text} To plan for the budget alone, name no card.", setting="budget")
    if card and (0, 0) < card.compute_capability < (8, 0) and scenario.float_type == BFLOAT16:
        yield Note(f"The {card.name} has no native bfloat16: it is slow or refused there. Use fp16.")


def _scenario_notes(job: Settled, card: Card | None) -> Iterator[Note]:
    scenario = job.scenario
    yield from _card_notes(scenario, card)
    if scenario.framework != "pytorch":
        return
    if onnxruntime.only_runs_here(job.shapes):
        text = "Only ONNX Runtime can run this graph. These figures put its operators through PyTorch's allocator."
        advice = " Quantised weights don't train: for training, export the model before it is optimised."
        yield Note(text + advice * scenario.training, guess=True, setting="allocator")
    yield _NOT_MODELLED


def _in_one_process(
    jobs: Sequence[Settled], traces: Sequence[Trace], card: Card | None, correction: Correction
) -> Trace:
    counts = Counter(names := [job.model.name for job in jobs])
    names = [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]
    return in_one_process(list(zip(names, traces, strict=True)), workspace_sizes(card, correction))
