"""Predicted against real step times of the gallery's models on this machine's CPU. Needs the `sweep` extra.

    calibrate --gpu cpu && python -m tests.tools.time_on_host [--cpu-time]

The rates come from single kernels, so no fit has seen any model. Run both with as many threads, on an idle machine.
On a busy one, take one thread and --cpu-time, which times the kernels again and leaves out every wait for a core.
"""

import os
import sys
import time
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import torch

import calc
from calc.devices import stored
from calc.devices.profiles.records import TimedKernel
from calc.devices.profiles.store import save
from calc.graph import example
from calc.graph.examples import gallery_names
from calibrate.frameworks.timing import timings
from calibrate.instruments import _HOST_TENSOR_BYTES
from tests.pytorch_sim.real import in_fresh_process, loss_of
from tests.tools.zoo import ZOO

BATCH, SEQUENCE = 4, 128


def measured(name, job):
    """The seconds of two steps, the quicker first, after one to warm up."""
    model = ZOO[name].build().train(job.training)
    inputs = ZOO[name].examples(job.image or (job.sequence,), job.batch)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        start = time.perf_counter()
        with torch.set_grad_enabled(job.training):
            output = model(*inputs)
        if job.training:
            loss_of(output, "cross-entropy").backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - start

    return sorted([step() for _ in range(3)][1:])


def timed_kernels():
    return tuple(TimedKernel(**each._asdict()) for each in next(timings("cpu", _HOST_TENSOR_BYTES)))


def compare_in_cpu_time():
    time.perf_counter = time.process_time
    profile = next(each for each in stored().profiles if each.device.kind == "cpu")
    with TemporaryDirectory() as os.environ["VRAMPLAN_HOME"]:
        save(profile.model_copy(update={"timings": in_fresh_process(timed_kernels)}))
        compare()


def compare():
    errors, noise = [], []
    for name in filter(ZOO.__contains__, gallery_names()):
        model = example(name)
        sizes = {"sequence": SEQUENCE} if calc.sizes(model).sequence else {}
        for mode in "infer", "train":
            result = calc.estimate(model, calc.Scenario(mode=mode, batch=BATCH, gpu="cpu", **sizes))
            if result.step_seconds is None:
                raise SystemExit(result.time_notes[0].text)
            real, slower = in_fresh_process(measured, name, result.scenario)
            noise.append(slower / real - 1)
            errors.append(abs(error := result.step_seconds / real - 1))
            print(f"{name} {mode}: {real:.2f} s, {error:+.0%}", flush=True)
    for title, each in ("Error", errors), ("Noise", noise):
        print(
            f"{title} of {len(each)} jobs: median {median(each):.1%}, 90th percentile {quantiles(each, n=10)[-1]:.1%}"
        )


if __name__ == "__main__":
    compare_in_cpu_time() if "--cpu-time" in sys.argv else compare()
