"""PyTorch on Apple's GPUs, whose memory is the Mac's own."""

from collections.abc import Iterator

from calc.advice.diagnosis.blame import LARGEST_CONTEXT
from calc.advice.diagnosis.failure import Failure, ProgramName, known, need
from calc.advice.diagnosis.log import Log, size
from calc.core.notes import Note
from calc.core.units import format_bytes

_FULL = (
    r"mps backend out of memory(?:\(mps allocated:{allocated}, other allocations:{outside}, max allowed:{allowed}\))?"
    r"(?:\. tried to allocate {requested})?"
)
_UNIFIED = Note("Apple's GPU shares the Mac's unified memory with everything else that runs.")


def read(log: Log) -> Iterator[Failure]:
    for match in log.find(_FULL):
        figures = known(**{name: size(match, name) for name in match.groupdict()})
        headline, notes = "Apple's MPS back end ran out of memory.", [_UNIFIED]
        outside = figures.get("outside", 0)
        if "allowed" in figures:
            total, allowed = format_bytes(need(figures) + outside), format_bytes(figures["allowed"])
            headline = f"The job is too large for this Mac: it needed at least {total}, and MPS allows {allowed}."
        if outside > LARGEST_CONTEXT:
            text = "The other allocations are Metal's own for this process. They tend to grow with each new shape."
            notes.append(Note(text, guess=True))
        yield Failure(match.start(), "too large" if figures else "gpu memory", headline, "mps", figures, tuple(notes))
    for match in log.find(r"invalid buffer size:{size}"):
        requested = size(match) or 0
        headline = f"One tensor of {format_bytes(requested)} is larger than Apple's MPS allows in one buffer."
        advice = ("Lower the image size, the sequence length or the batch, or compute attention in slices.",)
        yield Failure(match.start(), "too large", headline, "mps", known(requested=requested), advice=advice)
    for match in log.find(r"kiogpucommandbuffercallbackerroroutofmemory"):
        program: ProgramName = "llama.cpp" if log.first(r"ggml_metal") else "mps"
        advice = ("Close other programs, and use a smaller model, a shorter context or a smaller batch.",)
        headline = "Metal ran out of memory on Apple's GPU."
        yield Failure(match.start(), "gpu memory", headline, program, notes=(_UNIFIED,), advice=advice)
