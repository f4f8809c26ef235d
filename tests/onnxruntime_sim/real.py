"""Measure the real ONNX Runtime. These functions run on the test double, with no context planted."""

import json
import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.allocators.real import held_bytes, idle_session

STRATEGIES = {"onnxruntime": "kNextPowerOfTwo", "onnxruntime-exact": "kSameAsRequested"}
ABSENT_WEIGHTS_BYTES = 1 << 35  # of zeros, on no disk


class Job(NamedTuple):
    path: Path
    inputs: dict  # name: (shape, NumPy's name for the type)
    allocator: str


class Kernel(NamedTuple):
    name: str
    kind: str
    requested: int  # bytes in use as it returns, before its inputs are freed
    allocated: int  # the same, with what the arena adds
    reserved: int


class Measured(NamedTuple):
    reserved: list  # after loading and after each of three runs
    kernels: list  # those of the first run that are on the card


def measure(jobs):
    """A Measured for each job, or the text of its failure. Each has a process of its own."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    idle_session("kSameAsRequested")  # loads the CUDA provider once, for all the forks
    results = []
    for job in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                results.append(pool.submit(_measure, job).result())
            except Exception as error:
                results.append(str(error))
    return results


def _measure(job):
    import numpy
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        options.intra_op_num_threads = 1
        provider = ("CUDAExecutionProvider", {"arena_extend_strategy": STRATEGIES[job.allocator]})
        session = onnxruntime.InferenceSession(_with_weights(job.path, Path(folder)), options, providers=[provider])
        session.disable_fallback()
        feed = {name: numpy.ones(*described) for name, described in job.inputs.items()}
        reserved = [held_bytes()]
        for run in range(3):
            session.run(None, feed)
            reserved.append(held_bytes())
            if run == 0:
                profile = json.loads(Path(session.end_profiling()).read_text())
    figures = ("mem_bytes_requested_in_use", "mem_bytes_in_use", "mem_arena_held")
    kernels = [
        Kernel(event["name"].removesuffix("_kernel_time"), args["op_name"], *(int(args.get(key, 0)) for key in figures))
        for event in profile
        if (args := event.get("args", {})).get("provider") == "CUDAExecutionProvider"
    ]
    return Measured(reserved, kernels)


def _with_weights(path, folder):
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    stored = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    for name in {entry.value for tensor in stored for entry in tensor.external_data if entry.key == "location"}:
        with (folder / Path(name).name).open("wb") as file:
            file.truncate(ABSENT_WEIGHTS_BYTES)
    return shutil.copy(path, folder)
