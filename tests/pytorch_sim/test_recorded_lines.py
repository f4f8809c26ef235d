"""What the dynamo exporter's stack traces tell, against real PyTorch on the test double."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import calc
from tests import drycuda
from tests.pytorch_sim.export import export, without_stack_traces
from tests.pytorch_sim.real import carry_out, in_fresh_process

pytestmark = pytest.mark.frameworks

EXAMPLES = (torch.zeros(2, 16, 64, 64),)
JOB = calc.Scenario(batch=64, gpu="a100-80gb", calibration="none", precision="fp16")


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 64, 1)


class NamesItsResults(Convolutions):
    def forward(self, x):
        features = self.narrow(x)
        squashed = features.tanh()
        gated = squashed.sigmoid()
        return self.wide(gated)


class AssignsAnew(Convolutions):
    def forward(self, x):
        first = self.narrow(x)
        hidden = first.tanh()
        hidden = hidden.sigmoid()
        hidden = hidden.tanh()
        return self.wide(hidden)


class ActivatesACopy(Convolutions):
    def forward(self, x):
        return F.relu(self.wide(self.narrow(x)))


class AddsInPlace(Convolutions):
    def forward(self, x):
        out = self.wide(self.narrow(x))
        out += x[:, :1]
        return out


class WidensItsSoftmax(Convolutions):
    def forward(self, x):
        return self.wide(self.narrow(x)).float().softmax(-1).to(x.dtype)


class RunsOneModuleTwice(Convolutions):
    def __init__(self):
        super().__init__()
        self.block = NamesItsResults()
        self.block.wide = self.narrow

    def forward(self, x):
        return self.block(self.block(x))


class PadsAFoldedConvolution(Convolutions):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.BatchNorm2d(64), nn.BatchNorm2d(16)
        self.strided = nn.Conv2d(64, 16, 3, 2)

    def forward(self, x):
        hidden = self.wide(x)
        hidden = self.first_norm(hidden)
        hidden = self.strided(F.pad(hidden, (0, 1, 0, 1)))
        return self.second_norm(hidden)


class GathersAList(Convolutions):
    def forward(self, x):
        branches = []
        for function in (torch.tanh, torch.sigmoid, torch.sin, torch.cos):
            branch = function(x)
            branches.append(branch)
        joined = torch.cat(branches, 2)
        return self.wide(self.narrow(joined))


def list_in_a_block():
    return nn.Sequential(GathersAList())


NEED_THE_LINES = [NamesItsResults, AssignsAnew, ActivatesACopy, AddsInPlace, WidensItsSoftmax]
MISLEADING = [RunsOneModuleTwice, PadsAFoldedConvolution, list_in_a_block]


def measure_all():
    return {
        build.__name__: in_fresh_process(carry_out, build(), EXAMPLES, JOB).allocated_bytes
        for build in NEED_THE_LINES + MISLEADING
    }


@pytest.fixture(scope="module")
def measured():
    return drycuda.call(measure_all)


@pytest.mark.parametrize("build", NEED_THE_LINES)
def test_the_lines_give_the_peak_that_the_graph_alone_misses(build, measured):
    content, real = export(build(), EXAMPLES, "dynamo"), pytest.approx(measured[build.__name__], rel=0.01)
    assert calc.estimate(calc.load(content), JOB).allocated_bytes == real
    assert calc.estimate(calc.load(without_stack_traces(content)), JOB).allocated_bytes != real


@pytest.mark.parametrize("build", MISLEADING)
def test_repeated_calls_folded_layers_and_lists_do_not_mislead_it(build, measured):
    estimate = calc.estimate(calc.load(export(build(), EXAMPLES, "dynamo")), JOB)
    assert estimate.allocated_bytes == pytest.approx(measured[build.__name__], rel=0.01)
