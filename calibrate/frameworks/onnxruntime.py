"""What a child measures with ONNX Runtime's CUDA provider."""

import ctypes
import sys
from collections.abc import Iterator

import numpy
import onnxruntime

from calibrate.messages import STEPS, Peaks, Workload
from calibrate.references import REFERENCES

_PROVIDER = "CUDAExecutionProvider"
_ARENAS = {"onnxruntime": "kNextPowerOfTwo", "onnxruntime-exact": "kSameAsRequested"}


def run(workload: Workload, graph: bytes) -> Iterator[Peaks]:
    _find_libraries()
    reference = REFERENCES[workload.model]
    provider = (_PROVIDER, {"arena_extend_strategy": _ARENAS[workload.allocator]})
    session = onnxruntime.InferenceSession(graph, providers=[provider])
    if _PROVIDER not in session.get_providers():
        raise ImportError("ONNX Runtime could not load its CUDA provider")
    session.disable_fallback()
    batch = numpy.zeros(reference.input_shape(workload.batch), numpy.int64 if reference.sequence else numpy.float32)
    for _ in range(STEPS):
        session.run(None, {session.get_inputs()[0].name: batch})
    yield Peaks()
    del session  # the arena goes, and the context stays
    yield Peaks()


def _find_libraries() -> None:
    """ONNX Runtime's wheel has no cuDNN. Where the system has none either, it can use the one that PyTorch brought."""
    try:
        ctypes.CDLL("cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9")
    except OSError:
        if preload := getattr(onnxruntime, "preload_dlls", None):
            preload()
