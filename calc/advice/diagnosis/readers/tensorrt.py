"""TensorRT. Its builder tries many tactics, and skips those for which there is no room."""

from collections.abc import Iterator

from calc.advice.diagnosis.failure import Failure
from calc.advice.diagnosis.log import Log, size
from calc.advice.diagnosis.readers.common import on_gpu, warning

_REFUSED = (
    r"requested amount of gpu memory \({size}\) could not be allocated",
    r"error code \d{1,2}: (?:outofmemory|cuda (?:runtime|driver) \([^()]{0,200}?out of memory\))"
    r"(?:\(requested size was {size})?",
    r"cuda error 2 allocating {#size}-byte buffer",
    r"outofmemory error in|gpu memory allocation (?:error during|failed during)",
    r"cuda error in [\w:]{1,80}?:2 \(out of memory\)",
)
_SKIPPED = (
    r"tactic device request:{size} available",
    r"skipping tactic \w{1,20}? due to insuff?icient memory",
    r"some tactics do not have sufficient workspace",
)
_NO_TACTIC = r"could not find any implementation for node"
_BUILT = r"engine built in|engine generation completed|&&&& passed|export success|finished engine building"


def read(log: Log) -> Iterator[Failure]:
    refusals, skips = list(log.find(*_REFUSED)), list(log.find(*_SKIPPED))
    for match in refusals:
        if built_after(log, match.start()):
            yield warning(match.start(), "tensorrt", "TensorRT built the engine with other tactics", size(match))
        else:
            yield on_gpu(match.start(), "tensorrt", size(match))
    for match in skips:
        yield warning(match.start(), "tensorrt", "TensorRT skipped a tactic that had no room", size(match))
    for match in log.find(_NO_TACTIC):
        if refusals:
            continue
        if log.first(r"insufficient workspace|try increasing the workspace", match.start(), match.end() + 400):
            headline = "No tactic for one layer fits in the workspace that TensorRT's builder was allowed."
            advice = ("Raise the workspace limit: set_memory_pool_limit, or trtexec --memPoolSize.",)
            yield Failure(match.start(), "capped", headline, "tensorrt", advice=advice)
        elif skips:
            yield on_gpu(match.start(), "tensorrt")


def built_after(log: Log, position: int) -> bool:
    return bool(log.first(_BUILT, position))
