"""How quickly estimates come, as ratios within one run. Needs the `sweep` extra.

    python -m tests.tools.benchmark

Times are of the processor, the best of several. `benchmark_graph` has the figures for opening files.
"""

import gc
import json
import os
import subprocess
import sys
import tracemalloc
from functools import partial
from itertools import count
from statistics import mean

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import calc
from calc import advice
from calc.devices.hardware import Hardware
from calc.graph import example, gallery
from tests.tools.benchmark_graph import seconds, stacked, traced_peak
from tests.tools.zoo import ZOO
from tests.traces import trace_of

JOBS = {
    "resnet50": {"batch": 32},
    "bert_base": {"batch": 8, "sequence": 512},
    "smollm2_135m": {"batch": 8, "sequence": 512},
}


def training(**fields):
    return calc.Scenario(**{"mode": "train", "gpu": "a100-80gb"} | fields)


def mem_tracker_seconds(name, batch, sequence=None):
    """Two steps of the same job on fake tensors."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = ZOO[name].build().train()
        inputs = ZOO[name].examples(sequence and (sequence,), batch)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tracker = MemTracker()
        tracker.track_external(model, optimizer)

        def two_steps():
            with tracker:
                for _ in range(2):
                    logits = model(*inputs).flatten(0, -2)
                    torch.nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    tracker.reset_mod_stats()

        return seconds(two_steps, 1)


def at_new_batches(model, first, **fields):
    batches = count(first)
    return lambda: calc.estimate(model, training(**fields, batch=next(batches)))


def ten_new_batches(name, batch, **sizes):
    """Each one's time, on a model that has made one estimate. So it includes making the job's template."""
    model = example(name)
    calc.estimate(model, training(**sizes))
    estimate = at_new_batches(model, batch, **sizes)
    return [seconds(estimate, 1) for _ in range(10)]


def against_mem_tracker():
    """Returns MemTracker's time for the last model, the Llama."""
    for name, job in JOBS.items():
        times = min((ten_new_batches(name, **job) for _ in range(5)), key=sum)
        ours, theirs = mean(times), mem_tracker_seconds(name, **job)
        model, sizes = example(name), {field: size for field, size in job.items() if field != "batch"}
        calc.estimate(model, training(**sizes))
        search = seconds(lambda model=model, sizes=sizes: calc.largest_batch(model, training(**sizes)), 1)
        small, large = (at_new_batches(model, first, **sizes) for first in (1, 100_000))
        print(
            f"{name}: {ours * 1000:.1f} ms (the first {times[0] * 1000:.0f}, the others {mean(times[1:]) * 1000:.1f}), "
            f"MemTracker {theirs:.1f} s: {theirs / ours:.0f} times faster. "
            f"Largest batch: {search / ours:.1f} estimates' time. Batch 100,000 against 1: "
            f"{seconds(large) / seconds(small):.2f} times the time, "
            f"{traced_peak(large) / traced_peak(small):.2f} the memory"
        )
    return theirs


def planning(unit_seconds):
    """The Llama's cards and remedies, each on a model that has made one estimate."""
    job = {"sequence": 512, "batch": 8}
    for title, work in (
        ("Every card with its largest batch", lambda model: advice.compare_cards(model, training(**job))),
        (
            "Remedies",
            lambda model: advice.remedies(model, calc.Scenario(mode="train", gpu="t4", sequence=512, batch=64)),
        ),
    ):
        model = example("smollm2_135m")
        calc.estimate(model, training(**job))
        taken = seconds(partial(work, model), 1)
        print(f"{title}: {taken:.1f} s, {unit_seconds / taken:.1f} times faster than MemTracker")


def what_fits(unit_seconds):
    """The whole command, in a process of its own."""
    before = os.times()
    subprocess.run([sys.executable, "-m", "calc.cli", "fits", "--gpu", "rtx-4090"], check=True, capture_output=True)
    after = os.times()
    taken = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"vramplan fits: {taken:.1f} s, {taken / unit_seconds:.2f} of MemTracker's time")


def language_models():
    """The same job on both, in turns."""
    for mode in ("infer", "train"):
        models = example("smollm2_135m"), example("llama3_3_70b")
        calls = [at_new_batches(model, 2, sequence=512, mode=mode) for model in models]
        small, large = map(min, zip(*([seconds(call, 1) for call in calls] for _ in range(8)), strict=True))
        memory = traced_peak(lambda mode=mode: at_new_batches(example("llama3_3_70b"), 2, sequence=512, mode=mode)())
        print(
            f"70B against 135M, {mode}: {large * 1000:.0f} ms, {large / small:.2f} of the time, {memory / 1e6:.0f} MB"
        )


def depth():
    """An estimate at a new batch, and what its trace holds, for 300 layers against 30."""
    config = json.loads(gallery()["Llama 3.2 1B"].read_bytes())
    models = [calc.load(json.dumps(config | {"num_hidden_layers": layers}).encode()) for layers in (30, 300)]
    calls = [at_new_batches(model, 2, sequence=512) for model in models]
    short, long = map(min, zip(*([seconds(call, 1) for call in calls] for _ in range(6)), strict=True))
    small, large = map(trace_bytes, models)
    print(f"Ten times the layers: {long / short:.1f} times the time, {large / small:.1f} times the trace's memory")


def trace_bytes(model):
    tracemalloc.start()
    _trace = trace_of(model, training(batch=1, sequence=512), Hardware())
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size


def capturing():
    """Each is timed after a first run, which imports much of torch."""
    module, images = ZOO["resnet50"].build(), ZOO["resnet50"].examples()
    ours = seconds(lambda: calc.capture(module, *images), 3)
    theirs = min(mem_tracker_seconds("resnet50", **JOBS["resnet50"]) for _ in range(3))
    print(f"Capturing resnet50: {ours:.2f} s, MemTracker {theirs:.2f} s: {ours / theirs:.2f} of its time")


def opened_and_estimated(content):
    return len(calc.estimate(calc.load(content), training(batch=2, loss="none")).activations)


def scaling():
    """The small graph runs ten times in a row, so that both timings are as long and meet the same disturbances."""
    shallow, deep = stacked(2), stacked(20)
    short = seconds(lambda: [opened_and_estimated(shallow) for _ in range(10)], 3) / 10
    long = seconds(lambda: opened_and_estimated(deep), 3)
    small, large = (traced_peak(partial(opened_and_estimated, content)) for content in (shallow, deep))
    print(
        f"Opening and estimating {opened_and_estimated(deep):,} layers against {opened_and_estimated(shallow):,}: "
        f"{long:.1f} s, {long / short:.1f} times the time and {large / small:.1f} times the memory"
    )


if __name__ == "__main__":
    llama_seconds = against_mem_tracker()
    planning(llama_seconds)
    what_fits(llama_seconds)
    language_models()
    depth()
    capturing()
    scaling()
