"""Captured at batch 2 and read back from the file, against real PyTorch on the test double at another batch."""

from functools import cache

import pytest
import torch

import calc
from tests import drycuda
from tests.capturing.modules import CASES, floats
from tests.pytorch_sim.real import DTYPES, in_fresh_process, loss_of

pytestmark = pytest.mark.frameworks

JOBS = [("train", "fp32"), ("train", "amp-bf16"), ("infer", "fp32"), ("infer", "fp16"), ("infer", "amp-bf16")]
LONGER = ["gru-cell", "lstm-cell", "own-cell"]


def peak(build, makers, batch, mode, precision):
    dtype = DTYPES.get(precision, torch.float32)
    module = build().to("cuda", dtype).train(mode == "train")
    torch.set_default_dtype(dtype)
    inputs = [make(batch, "cuda") for make in makers]
    torch.set_default_dtype(torch.float32)
    optimizer = torch.optim.AdamW(module.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        with torch.set_grad_enabled(mode == "train"), torch.autocast("cuda", torch.bfloat16, "amp" in precision):
            output = module(*inputs)
            if mode == "train":
                loss = sum(output.values()) if isinstance(output, dict) else output
                loss = loss_of(loss, None) if loss.ndim else loss
        if mode == "train":
            loss.backward()
        output = loss = None
        optimizer.step()
    return torch.cuda.max_memory_allocated()


def measure_all():
    torch.optim.AdamW([torch.zeros(1)])  # its imports are slow: do them once, before the forks
    peaks = {(name, *job): in_fresh_process(peak, *case, *job) for name, case in CASES.items() for job in JOBS}
    for name in LONGER:
        for job in JOBS[::2]:
            peaks[name, "longer", *job] = in_fresh_process(peak, CASES[name][0], [floats(70, 64)], 512, *job)
    return peaks


@pytest.fixture(scope="module")
def measured():
    return drycuda.call(measure_all)


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    @cache
    def through_a_file(name):
        build, makers, _ = CASES[name]
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        calc.capture(build(), *(make(2, "cpu") for make in makers)).save(path)
        return calc.load(path)

    return through_a_file


def allocated(model, **settings):
    return calc.estimate(model, calc.Scenario(gpu="a100-80gb", calibration="none", **settings)).allocated_bytes


@pytest.mark.parametrize(("mode", "precision"), JOBS)
@pytest.mark.parametrize("name", CASES)
def test_the_peak_at_another_batch(name, mode, precision, captured, measured):
    estimate = allocated(captured(name), mode=mode, precision=precision, batch=CASES[name][2])
    assert estimate == pytest.approx(measured[name, mode, precision], rel=0.02)


@pytest.mark.parametrize(("mode", "precision"), JOBS[::2])
@pytest.mark.parametrize("name", LONGER)
def test_a_loop_over_time_steps_follows_the_sequence(name, mode, precision, captured, measured):
    estimate = allocated(captured(name), mode=mode, precision=precision, batch=512, sequence=70)
    assert estimate == pytest.approx(measured[name, "longer", mode, precision], rel=0.02)
