"""From an error message to its cause, and what to do about it."""

from dataclasses import replace

from calc.advice.diagnosis.accounting import checked_against
from calc.advice.diagnosis.failure import ON_GPU, Diagnosis, Failure
from calc.advice.diagnosis.fixes import CHECK_SHAPES, LOOK, fixes
from calc.advice.diagnosis.log import Log
from calc.advice.diagnosis.pasted import as_text, from_the_end
from calc.advice.diagnosis.programs import is_training, program_of
from calc.advice.diagnosis.readers import failures_in
from calc.advice.diagnosis.selection import decisive
from calc.advice.diagnosis.vendors import in_vendors_words
from calc.advice.estimator import Beside
from calc.core.notes import Note
from calc.core.units import TIB, format_bytes
from calc.network.model import Model
from calc.scenario import Scenario

_NOTHING_FOUND = Failure(0, "unknown", "No out-of-memory message was recognised in this text.")
_BEYOND_ANY_CARD, _BEYOND_ANY_MACHINE = TIB, 1024 * TIB


def explain(
    pasted: str | bytes, model: Model | None = None, scenario: Scenario | None = None, beside: Beside = ()
) -> Diagnosis:
    """Diagnose a log, and check it against the model and those `beside` it in the process. Any text gets an answer."""
    log, failure = _last_failure(pasted)
    program = program_of(failure, log)
    training = is_training(failure, program, log)
    if training is None and model is not None:
        training = any(each.training for each in (scenario or Scenario(), *(its for _, its in beside)))
    causes = (failure.cause, *failure.also)
    advice = failure.advice or tuple(line for cause in causes for line in fixes(cause, program, training))
    if failure.cause == "gpu memory" and not failure.advice and program != "mps":
        advice = (*advice, LOOK)  # nothing rules out another process
    diagnosis = Diagnosis(
        failure.cause,
        failure.headline,
        failure.figures,
        tuple(replace(note, text=in_vendors_words(note.text, log, failure.position)) for note in failure.notes),
        tuple(in_vendors_words(line, log, failure.position) for line in dict.fromkeys(advice)),
        causes=causes,
        program=program,
    )
    if model is None:
        return diagnosis
    return checked_against(diagnosis, model, scenario or Scenario(), beside, failure.context)


def _last_failure(pasted: str | bytes) -> tuple[Log, Failure]:
    """Most logs end with their failure, so the rest is read only where the end has none."""
    best = Log(""), _NOTHING_FOUND
    for log in map(Log, from_the_end(as_text(pasted))):
        failure = decisive(failures_in(log), log)
        if failure and failure.cause != "warning":
            return log, _judged_by_size(failure)
        if failure and best[1] is _NOTHING_FOUND:
            best = log, _judged_by_size(failure)
    return best


def _judged_by_size(failure: Failure) -> Failure:
    """Whichever program made it, an absurd request comes from a wrong shape, and no setting will shrink it enough."""
    requested = failure.figures.get("requested", 0)
    if requested >= _BEYOND_ANY_MACHINE:
        headline = f"No machine has the {format_bytes(requested)} that was asked for: a shape or a size is wrong."
        advice = (
            "Check the inputs' shapes and types, and any size that the model computes from them: one may be negative.",
            "If they are right, a size overflowed or memory is corrupt. That is a bug: try another version.",
        )
        notes = tuple(note for note in failure.notes if not note.guess)
        return replace(failure, cause="not memory", headline=headline, notes=notes, advice=advice, also=())
    if requested >= _BEYOND_ANY_CARD and failure.cause in ON_GPU:
        note = Note(f"No card has {format_bytes(requested)}, so a shape is probably wrong.", guess=True)
        advice = (CHECK_SHAPES, "If the shapes are right, compute it in tiles, or with a fused attention kernel.")
        return replace(failure, notes=(note, *failure.notes), advice=advice)
    return failure
