"""Whether the user's models need as much as the message shows, or something else is filling the card."""

from dataclasses import replace

from calc.advice.diagnosis.failure import ON_GPU, Diagnosis, need
from calc.advice.diagnosis.serving import served
from calc.advice.estimator import Beside, estimate_beside, with_sizes
from calc.advice.searches.limits import limit
from calc.advice.searches.sizes import adjustable_sizes
from calc.core.errors import Error
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.network.model import Model
from calc.runtimes.interface import ServerRuntime
from calc.runtimes.registry import RUNTIMES
from calc.scenario import GGUF_LOOPS, MOST_BYTES, Scenario

_UNEXPLAINED = 1.3  # times the estimate: beyond its error on real cards
# Their figures count a cache or a workspace that is sized to the card, or the whole card, and not the model's tensors.
_NOT_COMPARABLE = ("vllm", "sglang", "tgi", "llama.cpp", "ollama", "tensorrt", "ctranslate2", "paddle")
_LEAKS = (
    "Check the real shapes: a whole data set may be going in as one batch, or padded to its longest sample.",
    "Look for tensors kept from step to step: add up loss.item(), not loss, and store output.detach().cpu().",
    "Evaluate under torch.no_grad(), and check for another model, or the data set, on the card.",
)


def checked_against(
    diagnosis: Diagnosis, model: Model, scenario: Scenario, beside: Beside, context: int | None = None
) -> Diagnosis:
    """`context` is the longest request that the message names."""
    # A config does not say which GGUF was loaded.
    takes_it = diagnosis.program in model.loops if diagnosis.program in GGUF_LOOPS else model.from_config
    is_served = isinstance(RUNTIMES.get(diagnosis.program or ""), ServerRuntime) and takes_it
    if diagnosis.cause not in ON_GPU or not (is_served or need(diagnosis.figures)):
        return diagnosis
    if diagnosis.program in _NOT_COMPARABLE and not is_served:
        return _not_compared(diagnosis, "This program's figures count more than a model's tensors.")
    try:
        return (
            served(diagnosis, model, scenario, context) if is_served else _compared(diagnosis, model, scenario, beside)
        )
    except Error as error:
        return _not_compared(diagnosis, str(error))


def _not_compared(diagnosis: Diagnosis, reason: str) -> Diagnosis:
    return replace(diagnosis, notes=(*diagnosis.notes, Note(f"The model was not compared with it. {reason}")))


def _compared(diagnosis: Diagnosis, model: Model, scenario: Scenario, beside: Beside) -> Diagnosis:
    seen = need(diagnosis.figures)
    result = with_sizes(model, estimate_beside(model, scenario, beside))
    name = f"{model.name}, with {' and '.join(other.name for other, _ in beside)}," if beside else model.name
    figures = f"the tensors peak at {format_bytes(result.allocated_bytes)}, and the message shows"
    if seen <= max(_UNEXPLAINED * result.reserved_bytes, result.high_bytes - result.parts["context"]):
        note = Note(f"{name} can account for this: {figures} {format_bytes(seen)}.")
        return replace(diagnosis, notes=(note, *diagnosis.notes), accounted_for=True)

    notes = [Note(f"{name} can't account for this: as set, {figures} at least {format_bytes(seen)}.")]
    if "batch" in adjustable_sizes(model):
        # The message's card may be larger than the scenario's.
        that_much = replace(scenario, gpu=None, budget=min(seen, MOST_BYTES), occupied=0, calibration="none")
        if batch := limit(model, that_much, "batch", beside).largest:
            notes.append(
                Note(f"It would take a batch of about {batch:,}, not {result.scenario.batch:,}, to need that.")
            )
    subject = "these models" if beside else "this model"
    leaks = _LEAKS if diagnosis.program in ("pytorch", "mps", None) else _LEAKS[:1]
    return replace(
        diagnosis,
        headline=f"{diagnosis.headline} The job itself took more than {subject} and these settings need.",
        notes=(*notes, *diagnosis.notes),
        advice=(*leaks, *(() if diagnosis.cause == "too large" else diagnosis.advice)),
        accounted_for=False,
    )
