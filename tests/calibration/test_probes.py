"""What the probes measure carries over to other layers of their kinds, in real PyTorch on the test double."""

import os

import pytest
import torch
from torch import nn

import calc
from calibrate.frameworks.timing import timings
from tests import drycuda
from tests.calibration.machine import QUICK, Machine
from tests.pytorch_sim.export import export
from tests.pytorch_sim.real import carry_out, in_fresh_process

pytestmark = pytest.mark.frameworks

PLANTS = {"varied_workspace": 1, "rnn_space": 14}


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.layer = cell(96, 320)

    def forward(self, x):
        return self.layer(x.transpose(0, 1))[0]


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


# Each with the shape of one example.
CASES = {
    "1-D": (nn.Conv1d(80, 192, 3, padding=1), (80, 3000)),
    "3-D": (nn.Conv3d(48, 48, 3, padding=1), (48, 20, 24, 24)),
    "transposed": (nn.ConvTranspose2d(96, 48, 4, 2, 1), (96, 50, 50)),
    "channels-last": (ChannelsLast(nn.Conv2d(96, 96, 3, padding=1)), (70, 70, 96)),
    "LSTM": (Recurrent(nn.LSTM), (300, 96)),
    "GRU": (Recurrent(nn.GRU), (300, 96)),
}
JOBS = [calc.Scenario(batch=64), calc.Scenario(mode="train", batch=64, optimizer="sgd", loss="mse")]


def allocated(name, job):
    module, shape = CASES[name]
    assert carry_out(module, [torch.zeros(2, *shape)], job)
    return torch.cuda.max_memory_allocated()


def measure_all():
    return {(name, job): in_fresh_process(allocated, name, job) for name in CASES for job in JOBS}


def test_planted_spaces_are_recovered_for_every_kind_of_layer(tmp_path, monkeypatch):
    with Machine(tmp_path, cards=["4090"], **PLANTS) as machine:
        status, out, errors = machine.calibrate(*QUICK)
    assert (status, "left out," in errors, "GRU, LSTM measured" in out) == (0, False, True)
    monkeypatch.setenv("VRAMPLAN_HOME", str(machine.home))

    measured, predicted = drycuda.call(measure_all, cards=["4090"], **PLANTS), {}
    for name, job in measured:
        module, shape = CASES[name]
        (file := tmp_path / f"{name}.onnx").write_bytes(export(module, (torch.zeros(2, *shape),)))
        scenario = calc.Scenario(**{"mode": job.mode, **job.settings()}, gpu="drycuda RTX 4090")
        predicted[name, job] = calc.estimate(calc.load(file), scenario).allocated_bytes
    for (name, job), size in predicted.items():  # the recurrent plant is unlike the formulas that probes scale
        assert size == pytest.approx(measured[name, job], rel=0.2 if name in ("LSTM", "GRU") else 0.05), (name, job)


def peak_while_timing(starved):
    """Starved, autograd's thread runs only while this one waits, as can happen on a busy host."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    x = torch.ones(1, device="cuda", requires_grad=True)
    (x * 2).backward()
    for thread in {*map(int, os.listdir("/proc/self/task"))} - {os.getpid()} if starved else ():  # noqa: PTH208
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    next(timings("cuda", 124 << 20))
    return torch.cuda.max_memory_allocated()


def test_a_busy_host_does_not_change_the_memory_that_timing_takes():
    calm, starved = (drycuda.call(peak_while_timing, each, cards=["tiny"], context_mib=777) for each in (False, True))
    assert calm == starved
