"""Ask a job's runtime what it does, and have the engine add the card."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from enum import Enum, auto

from calc.core.dtypes import BFLOAT16
from calc.core.errors import Error
from calc.core.gc_pause import gc_paused
from calc.core.notes import Note
from calc.core.text import in_a_row
from calc.core.units import format_bytes, parse_version
from calc.devices import HOST, Card, Correction, correction_for, find_card
from calc.devices.hardware import Hardware
from calc.engine.evaluation import Placement, Probe, evaluate, probe, with_upper_end, worst_case_bytes
from calc.engine.result import Estimate, Verdict
from calc.engine.serving import Deployment, evaluate_server
from calc.network.model import Model
from calc.network.shapes import Shapes
from calc.runtimes.interface import Framework, Job, ServerRuntime
from calc.runtimes.registry import runtime_for
from calc.scenario import Scenario
from calc.traces.sharing import in_one_process
from calc.traces.trace import Trace

_IDLE_OPTIMIZER = Note("The optimizer counts only in training, and this is inference.", setting="mode")
_MERGED_ADAPTER = Note("In inference, the adapter is taken to be merged into its base model.", setting="mode")

Jobs = Sequence[tuple[Model, Scenario]]


class WorstCase(Enum):
    """When to trace it. Only the upper end of the range depends on it, and so `tight`."""

    ALWAYS = auto()
    IF_IT_FITS = auto()
    NEVER = auto()


def estimate(model: Model, scenario: Scenario | None = None) -> Estimate:
    """How much GPU memory a job needs, and whether it fits.

        result = calc.estimate(calc.load("resnet50"), calc.Scenario(mode="train", batch=64, gpu="t4"))
        result.verdict, result.process_bytes, result.parts["activations"]

    Without a scenario it is inference at the model's own sizes, and without a card or a budget there is no verdict.
    Whatever had to be guessed is among `result.notes`. Raises `calc.Error` for a job that the model can't do.
    """
    return estimate_together([(model, scenario or Scenario())])


@gc_paused()
def estimate_together(jobs: Jobs, *, worst_case: WorstCase = WorstCase.ALWAYS) -> Estimate:
    """Several models in one process: all are loaded, and then each takes its turn in every step.

        calc.estimate_together([(detector, calc.Scenario(gpu="t4")), (reader, calc.Scenario(batch=16))])

    The first scenario says where it runs, and with which allocator. A server shares its process with no other model.
    """
    return _estimate(*_placed(jobs), worst_case)


@gc_paused()
def probe_together(jobs: Jobs) -> Probe:
    settled, placement = _placed(jobs)
    if deployment := _deployment(settled, placement):
        server, fits = deployment.server, deployment.verdict != Verdict.DOES_NOT_FIT
        return Probe(server.needed_bytes, server.allowed_bytes, lambda: fits, deployment.verdict == Verdict.FITS)
    traces = [_trace(job, placement) for job in settled]
    return probe(_in_one_process(settled, traces, placement), placement, settled[0].model.replayed)


@gc_paused()
def estimate_on(model: Model, scenario: Scenario, card: Card | None, correction: Correction) -> Estimate:
    """With a card and a correction that need not be stored anywhere."""
    job = _settled(model, scenario)
    return _estimate([job], Placement.of(card, correction, job.scenario), WorstCase.ALWAYS)


def with_sizes_used(shapes: Shapes, scenario: Scenario) -> Scenario:
    """Sizes that were left open are filled in, and a shape that a size overruled becomes the one that ran."""
    if not scenario.shapes:  # beside a shape given outright, they might contradict it
        return replace(scenario, **asdict(shapes.sizes))
    used = {name: shapes.tensors[name].shape for name in shapes.inputs if name in scenario.shapes}
    return replace(scenario, shapes={**scenario.shapes, **used})


def _placed(jobs: Jobs) -> tuple[list[Job], Placement]:
    if not jobs or not all(isinstance(job, tuple | list) and len(job) == 2 for job in jobs):
        raise Error("Give at least one model, each with its scenario: [(model, scenario), ...].")
    first = _settled(*jobs[0])
    where = first.scenario
    others = [_settled(model, replace(each, allocator=where.allocator)) for model, each in jobs[1:]]
    if sum(job.scenario.training for job in (first, *others)) > 1:
        cause = "Two models that train share their backward passes in ways that only their script shows."
        raise Error(f"{cause} Give that to vramplan run, or set mode to train for one of them alone.")
    card = find_card(where.gpu, where.calibration) if where.gpu else None
    if card and (refusal := first.runtime.refusal(where, card)):
        raise Error(refusal)
    return [first, *others], Placement.of(card, correction_for(where, card), where)


def _settled(model: Model, scenario: Scenario) -> Job:
    runtime = runtime_for(model, scenario)
    scenario = model.with_adapter(scenario)
    shapes = runtime.shapes(model, scenario)
    if model.adapter and not scenario.training:
        shapes = replace(shapes, notes=(*shapes.notes, _MERGED_ADAPTER))
    if scenario.optimizer and not scenario.training:
        shapes = replace(shapes, notes=(*shapes.notes, _IDLE_OPTIMIZER))
    return Job(model, replace(with_sizes_used(shapes, scenario), **runtime.defaults(model, scenario)), shapes, runtime)


def _estimate(jobs: Sequence[Job], placement: Placement, when: WorstCase) -> Estimate:
    first, card = jobs[0], placement.card
    if deployment := _deployment(jobs, placement):
        notes = [*first.shapes.notes, *deployment.notes, *_card_notes(first.scenario, card)]
        return evaluate_server(replace(deployment, notes=tuple(notes)), placement, first.scenario)
    traces = [_trace(job, placement) for job in jobs]
    whole = _in_one_process(jobs, traces, placement)
    result = evaluate(whole, placement, first.scenario, first.model.replayed)
    notes = [*(note for job in jobs for note in job.shapes.notes), *result.notes]
    notes += [note for job, each in zip(jobs, traces, strict=True) for note in job.model.remedies_for(each.notes)]
    notes += (note for job in jobs for note in (*_card_notes(job.scenario, card), *_framework(job).notes(job)))
    is_wanted = when == WorstCase.ALWAYS or (when == WorstCase.IF_IT_FITS and result.fits)
    if placement.correction.has_range and is_wanted:
        more = sum(_worst_case_bytes(job, each, placement) for job, each in zip(jobs, traces, strict=True))
        result = with_upper_end(result, whole, placement, more, first.model.replayed)
        if assumptions := list(dict.fromkeys(each for trace in traces for each in trace.doubts)):
            notes.append(Note(f"The upper end of the range allows for {in_a_row(assumptions)}."))
    return replace(result, notes=tuple(dict.fromkeys(notes)))


def _deployment(jobs: Sequence[Job], placement: Placement) -> Deployment | None:
    for job in jobs:
        if isinstance(runtime := job.runtime, ServerRuntime):
            return runtime.deploy(runtime.joined(jobs), placement)
    return None


def _framework(job: Job) -> Framework:
    assert isinstance(job.runtime, Framework)
    return job.runtime


def _trace(job: Job, placement: Placement, worst_case: bool = False) -> Trace:
    versions = (job.scenario.torch_version, placement.correction.torch_version, job.model.torch_version)
    version = next((each for each in versions if each and parse_version(each)), None)
    scenario = job.scenario if version == job.scenario.torch_version else replace(job.scenario, torch_version=version)
    return _framework(job).trace(job.model, scenario, Hardware.of(placement.card), worst_case)


def _worst_case_bytes(job: Job, trace: Trace, placement: Placement) -> int:
    worst = _trace(job, placement, worst_case=True) if trace.assumptions else trace
    return worst_case_bytes(trace, worst, placement, job.model.replayed)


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


def _in_one_process(jobs: Sequence[Job], traces: Sequence[Trace], placement: Placement) -> Trace:
    counts = Counter(names := [job.model.name for job in jobs])
    names = [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]
    return in_one_process(list(zip(names, traces, strict=True)), placement.size_of)
