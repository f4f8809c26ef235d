"""Measure whole jobs on a real card: their memory, or the time of a step. Prints CSV.

    OMP_NUM_THREADS=1 python -m tests.tools.measure_jobs memory JOBS.csv [--parallel N]
    python -m tests.tools.measure_jobs time JOBS.csv

Each row of JOBS.csv names a model of `tests.tools.zoo` and gives Scenario's fields.
Its `variant` may be `channels_last`, `benchmark` (cudnn.benchmark) or `compile` (torch.compile).
"""

import argparse
import csv
import multiprocessing
import os
import sys
import time
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from statistics import median

import pynvml
import torch

import calc
from tests.pytorch_sim import real
from tests.tools.zoo import ZOO

SETTINGS = {field.name for field in fields(calc.Scenario)}
WARM_UP_STEPS, TIMED_STEPS = 3, 5


def scenario_of(row):
    return calc.Scenario(**{name: value for name, value in row.items() if value and name in SETTINGS})


def process_bytes():
    pynvml.nvmlInit()
    holders = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return next((holder.usedGpuMemory for holder in holders if holder.pid == os.getpid()), None)


def memory(row):
    """In a process that has not used CUDA. With `retries`, the card was too full for the figures to count."""
    architecture, variant = ZOO[row["model"]], row.get("variant")
    model = architecture.build()
    torch.backends.cudnn.benchmark = variant == "benchmark"
    if variant == "channels_last":
        model.to(memory_format=torch.channels_last)
    elif variant == "compile":
        model.compile()
    try:
        peaks = architecture.measure(scenario_of(row), model)
    except Exception as error:
        print(f"not measured: {row}: {error!r:.300}", file=sys.stderr)
        return None
    torch.cuda.synchronize()
    statistics, process = torch.cuda.memory_stats(), process_bytes()
    return peaks and row | {
        "allocated_bytes": peaks.allocated_bytes,
        "reserved_bytes": peaks.reserved_bytes,
        "context_bytes": process and process - torch.cuda.memory_reserved(),
        "retries": statistics["num_alloc_retries"] + statistics["num_ooms"],
    }


def step_times(rows):
    """With random inputs, since a card runs faster on zeros."""
    for name, jobs in groupby(rows, lambda row: row["model"]):
        with torch.device("cuda"):
            model = ZOO[name].build()
        for row in jobs:
            yield row | {"step_seconds": round(_step_seconds(ZOO[name], model, row), 6)}
        del model
        torch.cuda.empty_cache()


def _step_seconds(architecture, model, row):
    job = scenario_of(row)
    dtype = real.DTYPES.get(job.precision, torch.float32)
    autocast = torch.autocast("cuda", real.DTYPES.get(job.precision.removeprefix("amp-")), enabled=job.autocast)
    layout = torch.channels_last if row.get("variant") == "channels_last" else torch.contiguous_format
    model.to(dtype, memory_format=layout).train(job.training)
    inputs = [
        torch.randn(x.shape, dtype=dtype, device="cuda").to(memory_format=layout) if x.is_floating_point() else x.cuda()
        for x in architecture.examples(job.image or (job.sequence,), job.batch)
    ]
    optimizer = real.OPTIMIZERS[job.optimizer](model.parameters()) if job.training else None
    for group in optimizer.param_groups if optimizer else ():
        group["lr"] = 1e-7  # the weights must not diverge to NaN

    def step():
        with torch.set_grad_enabled(job.training), autocast:
            output = model(*inputs)
            loss = real.loss_of(output, job.loss) if optimizer else None
        if optimizer:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    seconds = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return median(seconds[WARM_UP_STEPS:])


def write(rows):
    out = None
    for row in filter(None, rows):
        if out is None:
            out = csv.DictWriter(sys.stdout, row, lineterminator="\n")
            out.writeheader()
        out.writerow(row)
        sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("jobs", type=Path)
    parser.add_argument("--parallel", type=int, default=1, help="jobs at once, for memory; they must fit together")
    options = parser.parse_args()
    rows = list(csv.DictReader(options.jobs.read_text().splitlines()))
    if options.what == "time":
        write(step_times(rows))
        return
    torch.optim.AdamW([torch.nn.Parameter(torch.empty(1))])  # its imports are slow: once, before the forks
    with multiprocessing.get_context("fork").Pool(options.parallel, maxtasksperchild=1) as pool:
        write(pool.imap_unordered(memory, rows))


if __name__ == "__main__":
    main()
