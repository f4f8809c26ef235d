"""Failures that many programs report alike."""

from calc.advice.diagnosis.failure import ON_GPU, Failure, ProgramName, known
from calc.core.notes import Note
from calc.core.units import format_bytes


def on_gpu(position: int, program: ProgramName | None, requested: int | None = None, *notes: Note) -> Failure:
    """Without even a size, it may be the echo of a fuller message, or of a kernel's fault, which spoils later calls."""
    if requested is None:
        headline = "The GPU seems to have run out of memory, but the message doesn't say what held it."
        return Failure(position, "gpu memory", headline, program, notes=notes, follows=(*ON_GPU, "not memory"))
    headline = f"The GPU's memory ran out when {format_bytes(requested)} more was asked for."
    return Failure(position, "gpu memory", headline, program, known(requested=requested), notes)


def on_host(position: int, program: ProgramName | None, requested: int | None = None, *notes: Note) -> Failure:
    headline = "The computer's own memory ran out, not the GPU's, so a larger card would not help."
    return Failure(position, "host memory", headline, program, known(requested=requested), notes)


def warning(position: int, program: ProgramName | None, outcome: str, requested: int | None = None) -> Failure:
    headline = f"This is a warning, not a failure: {outcome}."
    return Failure(position, "warning", headline, program, known(requested=requested))
