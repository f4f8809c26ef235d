"""What a child measures with ONNX Runtime's CUDA provider."""

import ctypes
import sys
from collections.abc import Iterator
from math import prod

import numpy
import onnx
import onnxruntime

from calibrate.graphs import graph_path
from calibrate.messages import STEPS, Peaks, Workload
from calibrate.references import REFERENCES

_PROVIDER = "CUDAExecutionProvider"
_ARENAS = {"onnxruntime": "kNextPowerOfTwo", "onnxruntime-exact": "kSameAsRequested"}


def run(workload: Workload) -> Iterator[Peaks]:
    _find_libraries()
    reference = REFERENCES[workload.model]
    provider = (_PROVIDER, {"arena_extend_strategy": _ARENAS[workload.allocator]})
    session = onnxruntime.InferenceSession(_with_zero_weights(workload.model), providers=[provider])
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


def _with_zero_weights(name: str) -> bytes:
    model = onnx.load(graph_path(name), load_external_data=False)
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.data_location = onnx.TensorProto.DEFAULT
            tensor.ClearField("external_data")
            tensor.raw_data = bytes(prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    return model.SerializeToString()
