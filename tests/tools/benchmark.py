"""How quickly estimates come, as ratios within one run. Needs the `sweep` extra.

    python -m tests.tools.benchmark

Times are of the processor, the best of several. `benchmark_graph` has the figures for opening files.
"""

from functools import partial
from itertools import count

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import calc
from calc.graph import example
from tests.tools.benchmark_graph import seconds, stacked, traced_peak
from tests.tools.zoo import ZOO

JOBS = {
    "resnet50": {"batch": 32},
    "bert_base": {"batch": 8, "sequence": 512},
    "smollm2_135m": {"batch": 8, "sequence": 512},
}


def training(**fields):
    return calc.Scenario(mode="train", gpu="a100-80gb", **fields)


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


def against_mem_tracker():
    for name, job in JOBS.items():
        model, sizes = example(name), {field: size for field, size in job.items() if field != "batch"}
        calc.estimate(model, training(**sizes))
        ours, theirs = seconds(at_new_batches(model, job["batch"], **sizes)), mem_tracker_seconds(name, **job)
        search = seconds(lambda model=model, sizes=sizes: calc.largest_batch(model, training(**sizes)), 1)
        small, large = (at_new_batches(model, first, **sizes) for first in (1, 100_000))
        print(
            f"{name}: {ours * 1000:.0f} ms, MemTracker {theirs:.1f} s: {theirs / ours:.0f} times faster. "
            f"Largest batch: {search / ours:.1f} estimates' time. Batch 100,000 against 1: "
            f"{seconds(large) / seconds(small):.2f} times the time, "
            f"{traced_peak(large) / traced_peak(small):.2f} the memory"
        )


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
    against_mem_tracker()
    capturing()
    scaling()
