"""PaddlePaddle."""

from collections.abc import Iterator
from dataclasses import replace

from calc.advice.diagnosis.failure import Failure, known
from calc.advice.diagnosis.log import Log, size
from calc.advice.diagnosis.readers.common import on_gpu, on_host
from calc.core.notes import Note

_ON_GPU = (
    r"cannot allocate {size} memory on gpu\d{1,3}"
    r"(?:, (?:{allocated} memory has been allocated and)? available memory is only {free})?"
)
_WHOLE_CARD = Note("Paddle counts all that the card holds as allocated, other processes' memory too.")


def read(log: Log) -> Iterator[Failure]:
    for match in log.find(_ON_GPU):
        figures = known(requested=size(match), allocated=size(match, "allocated"), free=size(match, "free"))
        failure = on_gpu(match.start(), "paddle", size(match), *[_WHOLE_CARD] * ("allocated" in figures))
        yield replace(failure, figures=figures)
    for match in log.find(r"out of memory error on gpu"):
        yield on_gpu(match.start(), "paddle")
    for match in log.find(r"fail to alloc memory of {#size} size"):
        yield on_host(match.start(), "paddle", size(match))
