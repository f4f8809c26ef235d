"""The driver, the runtime and NVIDIA's libraries, as any program passes their statuses on."""

from collections.abc import Iterator
from dataclasses import replace

from calc.advice.diagnosis.failure import Failure
from calc.advice.diagnosis.log import Log, size
from calc.advice.diagnosis.readers.common import on_gpu, on_host, warning
from calc.advice.diagnosis.readers.tensorrt import built_after
from calc.core.notes import Note

_REFUSED = (
    r"(?:cuda|hip|xpu) (?:runtime|driver)? (?:error|failure)? [\d:()',]{0,8} out of memory(?!occurred when warming)",
    r"cuda error \d{1,3} at .{1,200}?: out of memory|\[cuda\]: out of memory|(?:cuda|hip)malloc\w{0,8} failed: out of",
    r"(?:cuda|hip)_?error_?(?:out_?of_?memory|memoryallocation)|error_?out_?of_?device_?memory",
    r"cu(?:blas|dnn|solver|sparse|fft)_(?:status_)?alloc(?:ation)?_failed|cudnn_status_internal_error_device_alloc",
    r"torch\.(?:cuda\.)?outofmemoryerror|oom when allocating|cumem\w{1,20} failed: out of memory",
    r"error out of memory at line \d",  # bitsandbytes
)
_MAY_BE_MEMORY = (
    r"unable to find (?:an engine|a valid cudnn algorithm)|failed to get convolution algorithm",
    r"cu(?:blas|dnn)_status_not_initialized|cudnn_status_internal_error(?!_)",
)
_DOUBT = Note("The library also says this where it doesn't match the driver, or a kernel has failed before.", True)
_PINNED = r"in pin memory thread|\.pin_memory\(|cudahostalloc|cudamallochost|on host:|pinned (?:host)? memory:"


def read(log: Log) -> Iterator[Failure]:
    for match in log.find(*_REFUSED):
        start = match.start()
        if log.first(r"failed to allocate.{0,60}?from device", start - 100, start) and log.first("freed_by_count"):
            yield warning(start, "xla", "the library asked the driver for less, and carried on")
        elif log.first(r"plan failed with an", start - 60, start) or built_after(log, start):
            continue  # PyTorch's and TensorRT's readers have these
        elif log.first(_PINNED, start - 200, start):
            note = Note("It is pinned host memory that ran out, which CUDA reports in the same words.")
            advice = ("Set pin_memory=False, or prefetch fewer batches. WSL allows little pinned memory.",)
            yield replace(on_host(start, None, None, note), advice=advice)
        else:
            yield on_gpu(start, None)
    for match in log.find(r"cuda failed with error out of memory"):
        yield on_gpu(match.start(), "ctranslate2")
    for match in log.find(r"out of memory allocating (?P<size>[\d,]{1,26}) bytes \(allocated so far"):  # CuPy
        yield on_gpu(match.start(), None, int(match["size"].replace(",", "") or 0))
    for match in log.find(r"failed to cuda c?alloc (?:async)? {size}"):  # NCCL
        yield on_gpu(match.start(), None, size(match))
    for match in log.find(*_MAY_BE_MEMORY):
        yield on_gpu(match.start(), None, None, _DOUBT)
    for match in log.find(r"cudnn_status_internal_error_host_allocation_failed|error_?out_?of_?host_?memory"):
        yield on_host(match.start(), None)
    for match in log.find(r"cudagetdevicecount\(\).{0,200}?error 2: out of memory"):
        headline = "CUDA failed as it started, before the job had allocated anything."
        advice = ("Name one card in CUDA_VISIBLE_DEVICES, lift any `ulimit -v`, and update the driver (and WSL).",)
        yield Failure(match.end(), "driver", headline, advice=advice)


def read_loosely(log: Log) -> Iterator[Failure]:
    """For a log in no known wording: programs put the driver's "out of memory" into sentences of their own."""
    loose = r"(?:cuda|gpu|vram).{0,80}?out of memory|out of (?:gpu|cuda|device|video) memory"
    for match in log.find(loose, r"(?:not enough|insufficient) (?:free)? (?:gpu|cuda|video|device) (?:video)? memory"):
        yield on_gpu(match.end(), None)
