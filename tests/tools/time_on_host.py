"""Predicted against real step times of the gallery's models on this machine's CPU. Needs the `sweep` extra.

    calibrate --gpu cpu && python -m tests.tools.time_on_host

The rates come from single kernels, so no fit has seen any model. Run both with as many threads, on an idle machine.
"""

import time
from statistics import median, quantiles

import torch

import calc
from calc.graph import example
from calc.graph.examples import gallery_names
from tests.pytorch_sim.real import in_fresh_process, loss_of
from tests.tools.zoo import ZOO

BATCH, SEQUENCE = 4, 128


def measured(name, job):
    """The quicker of two steps, after one to warm up."""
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

    return min([step() for _ in range(3)][1:])


def main():
    errors = []
    for name in filter(ZOO.__contains__, gallery_names()):
        model = example(name)
        sizes = {"sequence": SEQUENCE} if calc.sizes(model).sequence else {}
        for mode in "infer", "train":
            result = calc.estimate(model, calc.Scenario(mode=mode, batch=BATCH, gpu="cpu", **sizes))
            if result.step_seconds is None:
                raise SystemExit(result.time_notes[0].text)
            real = in_fresh_process(measured, name, result.scenario)
            errors.append(abs(error := result.step_seconds / real - 1))
            print(f"{name} {mode}: {real:.2f} s, {error:+.0%}", flush=True)
    print(f"{len(errors)} jobs: median {median(errors):.1%}, 90th percentile {quantiles(errors, n=10)[-1]:.1%}")


if __name__ == "__main__":
    main()
