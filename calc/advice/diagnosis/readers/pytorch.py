"""PyTorch's caching allocator since 1.0, on CUDA, ROCm and XPU, and its cudaMallocAsync back end."""

from collections.abc import Iterator
from dataclasses import replace

from calc.advice.diagnosis.blame import Report, blame
from calc.advice.diagnosis.failure import Failure
from calc.advice.diagnosis.log import Log, size
from calc.advice.diagnosis.readers.common import on_gpu, warning
from calc.core.notes import Note
from calc.core.units import GIB, TIB, format_bytes

_LONGEST_MESSAGE = 3000  # characters, with room for dozens of listed processes
_INTELS_LARGEST = 4 * GIB
_UNLIMITED = 1024 * TIB  # "no limit" and "not known" are printed as 2**64 bytes
# "you tried" is the CPU's allocator, and "on private pool" is MPS.
_START = (
    r"(?<!you)tried to allocate(?!\d[\d.]{0,30}[a-z]{1,5} on (?:private|shared) pool)(?=\d|more than)"
    r"|currently allocated:(?=.{1,40}?requested:)"
)
_WITHOUT_ITS_START = r"gpu\d{1,3}(?:;|has a total)"


def read(log: Log) -> Iterator[Failure]:
    starts = [match.start() for match in [*log.find(_START)] or log.find(_WITHOUT_ITS_START)]
    for start, following in zip(starts, [*starts[1:], len(log.text)], strict=False):
        report = _report(log, start, min(following, start + _LONGEST_MESSAGE))
        if log.first(r"plan failed with an outofmemoryerror", start - 100, start):
            yield warning(start, "pytorch", "cuDNN chose a way that needs less memory", report.requested)
        elif report.requested or report.capacity:
            failure = blame(report, start)
            is_intels = log.first("xpu out of memory", start - 30, start)
            yield _over_intels_limit(failure) if is_intels else failure
    for match in log.find(r"allocation on device(?:\d{1,3} would exceed| this error means)", r"outofmemoryerror:alloc"):
        yield on_gpu(match.start(), "pytorch")
    for match in log.find(r"nvml_success==.{1,60}?internal assert failed at.{0,200}?cudacachingallocator"):
        text = "PyTorch probably ran out, and then failed to ask NVML who holds the card, as on MIG and Jetson."
        yield on_gpu(match.start(), "pytorch", None, Note(text, guess=True))
    for match in log.find(r"memory (?:allocation|mapping) failed with oom on device.{0,40}?(?:allocate|map) {size}"):
        yield warning(match.start(), "pytorch", "PyTorch freed its cache and tried again", size(match))


def _over_intels_limit(failure: Failure) -> Failure:
    """Arc A-series cards refuse it however much is free (intel/compute-runtime #627)."""
    requested = failure.figures.get("requested", 0)
    if failure.cause != "driver" or requested < _INTELS_LARGEST:
        return failure
    headline = f"One tensor of {format_bytes(requested)} was refused: many Intel cards allow none of 4 GiB or more."
    advice = ("Make that tensor smaller: lower the batch or the input's size, or compute attention in slices.",)
    return replace(failure, headline=headline, advice=advice)


def _report(log: Log, start: int, end: int) -> Report:
    def figure(*patterns: str) -> int | None:
        return next((size(match) for pattern in patterns if (match := log.first(pattern, start, end))), None)

    allocated = figure(r"{size} (?:already allocated|is allocated|allocated by pytorch)", r"currently allocated:{size}")
    idle = figure(r"{size} cached", r"{size} (?:is)? reserved by pytorch but unallocated")
    listed = (_real(size(match)) for match in log.within(r"process\d{1,10} has {size}", start, end))
    return Report(
        requested=figure(r"tried to allocate (?:more than)? {size}", r"requested:{size}"),
        capacity=figure(r"total capaci?ty of {size}", r"{size} total capacity", r"device limit:{size}"),
        free=figure(r"free \(according to cuda\):{size}", r"{size} (?:is)? free(?!\()"),
        allocated=allocated,
        reserved=figure(r"{size} reserved in total") if idle is None or allocated is None else allocated + idle,
        private_pools=figure(r"{size} allocated in private pools"),
        process=_real(figure(r"this process has {size}")),
        processes=tuple(filter(None, listed)),
        allowed=_real(figure(r"{size} allowed", r"memory fraction\):{size}")),
    )


def _real(figure: int | None) -> int | None:
    return figure if figure and figure < _UNLIMITED else None
