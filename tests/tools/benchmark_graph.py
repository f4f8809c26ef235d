"""How quickly files are opened and sized, as ratios within one run.

    python -m tests.tools.benchmark_graph

Times are of the processor, the best of several. Memory is what a fresh process adds to its peak (Linux only).
"""

import re
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper

from calc.core.units import format_bytes
from calc.graph import example, gallery, load
from calc.runtimes.registry import at_sizes
from calc.scenario import Scenario

LLAMA = "SmolLM2 135M (Llama)"


def seconds(work, repeats=5):
    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def traced_peak(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def resident_peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def opening_memory(opener, path):
    before = resident_peak()
    opener(path)
    return resident_peak() - before


def opening_times(path):
    """The two take turns, so that they meet the same disturbances."""
    rounds = [[seconds(partial(opener, path), 1) for opener in (load, onnx.load)] for _ in range(20)]
    return [min(times) for times in zip(*rounds, strict=True)]


def write_with_weights(source, target):
    model = onnx.load(source, load_external_data=False)
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = np.ones(tensor.dims, helper.tensor_dtype_to_np_dtype(tensor.data_type)).tobytes()
            tensor.ClearField("data_location")
            del tensor.external_data[:]
    onnx.save(model, target)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def opening(title):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        in_fresh_process(write_with_weights, gallery()[title], path)
        held, loaded = (in_fresh_process(opening_memory, each, path) for each in (load, onnx.load))
        ours, theirs = in_fresh_process(opening_times, path)
        print(
            f"Opening {title}, {format_bytes(path.stat().st_size)}: {ours * 1000:.0f} ms and {format_bytes(held)}; "
            f"onnx.load {theirs * 1000:.0f} ms and {format_bytes(loaded)}: "
            f"{theirs / ours:.0f} times faster, in {held / loaded:.2%} of the memory"
        )


def stacked(copies):
    """The gallery's Llama several times over, as one graph whose weights are absent."""
    model = onnx.load(gallery()[LLAMA], load_external_data=False)
    whole = helper.make_graph([], "stacked", model.graph.input, [])
    for copy in range(copies):
        part = onnx.compose.add_prefix_graph(model.graph, f"{copy}/", rename_inputs=False)
        for field in ("node", "initializer", "output", "value_info"):
            getattr(whole, field).extend(getattr(part, field))
    return helper.make_model(whole, opset_imports=model.opset_import).SerializeToString()


def opened_and_sized(content):
    return len(at_sizes(load(content), Scenario(batch=2)).nodes)


def scaling():
    """The small graph runs ten times in a row, so that both timings are as long and meet the same disturbances."""
    shallow, deep = stacked(2), stacked(20)
    few, many = opened_and_sized(shallow), opened_and_sized(deep)
    short = seconds(lambda: [opened_and_sized(shallow) for _ in range(10)]) / 10
    long = seconds(lambda: opened_and_sized(deep))
    small, large = traced_peak(lambda: opened_and_sized(shallow)), traced_peak(lambda: opened_and_sized(deep))
    print(
        f"Opening and sizing {many:,} nodes against {few:,}: {long:.2f} s, "
        f"{long / short:.1f} times the time and {large / small:.1f} times the memory"
    )


def gc_pause():
    content, rounds = stacked(20), []
    for _ in range(10):
        paused = seconds(lambda: load(content), 1)
        with mock.patch("gc.disable"):
            rounds.append((paused, seconds(lambda: load(content), 1)))
    paused, running = map(min, zip(*rounds, strict=True))
    print(f"Opening that graph with the garbage collector left on: {running / paused:.1f} times the time")


def at_new_batches(model, first):
    batches = count(first)
    return seconds(lambda: at_sizes(model, Scenario(batch=next(batches))))


def sizing():
    for model in map(example, ("resnet50", "bert", "smollm2")):
        small, large = (at_new_batches(model, first) for first in (1, 100_000))
        print(f"Sizing {model.name} at a new batch: {small * 1000:.1f} ms near 1, {large * 1000:.1f} ms near 100,000")


if __name__ == "__main__":
    for title in ("VGG-16", "GPT-2", LLAMA):
        opening(title)
    scaling()
    gc_pause()
    sizing()
