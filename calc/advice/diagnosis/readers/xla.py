"""TensorFlow's allocator, and XLA's errors. TensorFlow, JAX and PyTorch/XLA all pass those on in the same words."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from calc.advice.diagnosis.failure import Failure, known
from calc.advice.diagnosis.log import Log, Match, size
from calc.advice.diagnosis.readers.common import on_gpu, on_host, warning
from calc.core.notes import Note
from calc.core.units import format_bytes, format_shape

_ELEMENT_BYTES = {
    "double": 8, "int64": 8, "uint64": 8, "complex64": 8, "complex128": 16, "float": 4, "int32": 4, "uint32": 4,
    "half": 2, "bfloat16": 2, "int16": 2, "uint16": 2, "int8": 1, "uint8": 1, "bool": 1,
}  # fmt: skip
_TENSOR = (
    r"oom when allocating tensor (?:with|of) shape\[(?P<shape>[\d,]{0,200})\]"
    rf"(?:and type (?P<type>{'|'.join(_ELEMENT_BYTES)}))?"
)
_ALLOCATOR = (
    r"allocator\((?P<name>\w{1,40})\) ran out of memory trying to allocate {size}(?P<notice>with freed_by_count)?"
)
_ON_DEVICE = (
    r"out of memory while trying to allocate {size}",
    r"failed to allocate request for {size}",
    r"failed to allocate {size} for new constant",
    r"resource_?exhausted(?:error)?.{0,200}?failed to allocate memory(?!for requested)",
)
_TPU_SIZE = r"\d{1,9}(?:\.\d{1,9})?[bkmgt]"
_ON_TPU = (
    rf"ran out of memory in memory space hbm(?:\. used (?P<size>{_TPU_SIZE}) of (?P<capacity>{_TPU_SIZE}))?",
    rf"attempting to (?:allocate|reserve) (?P<size>{_TPU_SIZE}).{{0,40}}?that was not possible"
    rf"(?:\. there are (?P<free>{_TPU_SIZE}) free)?",
)
_TAKES_THE_CARD = Note("It takes most of the card at the start, so nvidia-smi doesn't show what it needs.")


def read(log: Log) -> Iterator[Failure]:
    for match in log.find(_TENSOR):
        yield _of_tensor(match, log)
    for match in log.find(_ALLOCATOR):
        if match["notice"]:
            yield warning(match.start(), "xla", "the library chose a way that needs less memory", size(match))
        elif "cpu" in match["name"] or "host" in match["name"]:
            yield on_host(match.start(), "xla", size(match))
        else:
            yield _with_limit(on_gpu(match.start(), "xla", size(match), _TAKES_THE_CARD), log)
    for match in log.find(*_ON_DEVICE):
        yield on_gpu(match.start(), "xla", size(match), _TAKES_THE_CARD)
    for match in log.find(r"out of memory allocating {size}(?!after a total|\(allocated so far)"):
        yield on_host(match.start(), "xla", size(match), Note("These are the words of XLA's CPU back end.", guess=True))
    for match in log.find(*_ON_TPU):
        figures = known(requested=size(match), capacity=size(match, "capacity"), free=size(match, "free"))
        asked = f": {format_bytes(figures['requested'])} was asked for" if "requested" in figures else ""
        advice = ("Lower the batch on each core, use bfloat16, or shard the model over more chips.",)
        yield Failure(match.start(), "too large", f"The TPU's memory ran out{asked}.", "xla", figures, advice=advice)


def _of_tensor(match: Match, log: Log) -> Failure:
    shape = tuple(int(extent) for extent in match["shape"].split(",") if extent)
    requested = prod(shape) * _ELEMENT_BYTES[match["type"]] if match["type"] else None
    notes = [Note(f"The tensor's shape is {format_shape(shape)}. Its first axis is usually the batch.")] * bool(shape)
    if log.first(r"device:cpu:\d|by allocator (?:mkl)?cpu|host_bfc", match.end(), match.end() + 100):
        return on_host(match.start(), "tensorflow", requested, *notes)
    return _with_limit(on_gpu(match.start(), "tensorflow", requested, *notes, _TAKES_THE_CARD), log)


def _with_limit(failure: Failure, log: Log) -> Failure:
    """The allocator prints its statistics between its own line and the exception."""
    limit = size(log.last(r"limit:{#size};?inuse:", 0, len(log.text)))
    return replace(failure, figures=known(**failure.figures, allowed=limit))
