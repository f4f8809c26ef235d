"""llama.cpp's back ends, and Ollama, which runs them."""

from collections.abc import Iterator
from dataclasses import replace

from calc.advice.diagnosis.failure import ON_GPU, Failure, known
from calc.advice.diagnosis.log import Log, Match, size
from calc.advice.diagnosis.readers.common import on_gpu, on_host, warning
from calc.core.notes import Note

_GPU = r"(?:cuda|rocm|vulkan|metal|mtl|sycl|musa|opencl)\d{0,2}"
_HOST = r"(?:cpu\w{0,12}?|[a-z]{3,6}_host)"
_ON_GPU = (
    r"allocating {size} on device \d{1,3}: \w{1,12}malloc failed",
    rf"(?:failed|unable) to allocate {_GPU} buffer (?:of size {{#size}})?",
    r"device memory allocation of size {#size} failed",
    r"ggml_\w{0,10}metal\w{0,40}: error: failed to allocate buffer, size={size}",
    r"model requires more gpu memory",
)
_ON_HOST = (
    rf"(?:failed|unable) to allocate {_HOST} buffer (?:of size {{#size}})?",
    r"cpu_buffer_type_alloc_buffer: failed to allocate buffer of size {#size}",
    r"insufficient memory \(attempted to allocate {size}\)",
)
# These come after a back end's own line, which says where.
_ANYWHERE = (
    r"failed to allocate (?:buffer|memory) for (?:the)? (?:kv|self-attention) cache",
    r"failed to allocate compute \w{0,2} buffers",
    r"llama_kv_cache_init\(\) failed",
    r"unable to allocate backend buffer",
)
_PURPOSES = {
    r"for (?:the)? kv cache|self-attention cache": "the KV cache, which grows with the context",
    r"gallocr|compute \w{0,2} buffers": "scratch for the computation, which grows with the micro-batch and the context",
    r"error loading model|failed to load model": "the weights",
}


def read(log: Log) -> Iterator[Failure]:
    for match in log.find(*_ON_GPU):
        yield on_gpu(match.start(), "llama.cpp", size(match), *_purpose(log, match))
    for match in log.find(*_ON_HOST):
        yield on_host(match.start(), "llama.cpp", size(match), *_purpose(log, match))
    for match in log.find(*_ANYWHERE):
        failure = on_gpu(match.start(), "llama.cpp", None, *_purpose(log, match))
        yield replace(failure, follows=(*failure.follows, "host memory"))
    for match in log.find(r"model requires more system memory (?:\({size}\) than is available \({free}\))?"):
        figures = known(requested=size(match), free=size(match, "free"))
        headline = "The part of the model that doesn't fit on a GPU needs more of the computer's memory than is free."
        yield Failure(match.start(), "host memory", headline, "ollama", figures)
    for match in log.find(r"memory layout cannot be allocated (?:with num_gpu={#layers})?"):
        layers = f"the {match['layers']} layers that num_gpu puts there" if match["layers"] else "the model"
        headline = f"Ollama found no room on the GPU for {layers}."
        yield Failure(match.start(), "too large", headline, "ollama", follows=ON_GPU)
    for match in log.find(r"failed to allocate (?:{size} of)? pinned memory"):
        yield warning(match.start(), "llama.cpp", "llama.cpp used ordinary host memory, which is slower", size(match))


def _purpose(log: Log, match: Match) -> list[Note]:
    found = (what for pattern, what in _PURPOSES.items() if log.first(pattern, match.start() - 30, match.end() + 400))
    return [Note(f"The buffer was for {what}.") for what in found][:1]
