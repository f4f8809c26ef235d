"""Make requests of the real allocators. These functions run on the test double.

A case is (requests, capacity), and a request is (name, size, stream, optional), with a size of None to free. Each
function returns, for each case, the bytes allocated and reserved after each request, until one doesn't fit.
"""

import ctypes
import os
from contextlib import contextmanager


def free_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.CDLL(None).cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    return free.value


def held_bytes():
    """This process's memory on the first card, as nvidia-smi shows it."""
    import pynvml

    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory for process in processes if process.pid == os.getpid())


@contextmanager
def card_with_room_for(capacity):
    cuda, ballast = ctypes.CDLL(None), ctypes.c_void_p()
    assert cuda.cudaMalloc(ctypes.byref(ballast), ctypes.c_size_t(free_bytes() - capacity if capacity else 0)) == 0
    yield
    cuda.cudaFree(ballast)


def follow(requests, allocate, figures, out_of_memory):
    """`allocate` returns an object that holds its memory for as long as it lives."""
    live, found = {}, []
    for name, size, stream, optional in requests:
        if size is None:
            live.pop(name, None)
        else:
            try:
                live[name] = allocate(size, stream)
            except out_of_memory:
                if not optional:
                    break
        found.append(figures())
    return found


def pytorch(cases):
    import torch

    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]

    def allocate(size, stream):
        with torch.cuda.stream(streams[stream]):
            return torch.empty(size, dtype=torch.uint8, device="cuda")

    def figures():
        stats = torch.cuda.memory_stats_as_nested_dict()
        return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]

    results = []
    for requests, capacity in cases:
        with card_with_room_for(capacity):
            results.append(follow(requests, allocate, figures, torch.OutOfMemoryError))
            torch.cuda.empty_cache()
    return results


def onnxruntime(strategy, cases):
    """The arena doesn't tell Python what is allocated, so each request's address stands in for that."""
    return [_arena(strategy, *case) for case in cases]


def idle_session(strategy):
    import onnxruntime
    from onnx import parser

    model = parser.parse_model('<ir_version: 9, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }')
    provider = ("CUDAExecutionProvider", {"arena_extend_strategy": strategy})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[provider])


def _arena(strategy, requests, capacity):
    import numpy

    session, addresses = idle_session(strategy), []

    def allocate(size, stream):
        value = session.create_ortvalue_from_shape_and_type([size], numpy.uint8, "cuda")
        addresses.append(value.data_ptr())
        return value

    with card_with_room_for(capacity):
        empty = free_bytes()
        return follow(requests, allocate, lambda: empty - free_bytes(), Exception), addresses
