"""The kernels that rules record, against what real PyTorch runs."""

import re
from copy import deepcopy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import calc
from calc.devices.kernels.rates import published_peaks
from calc.devices.kernels.work import KernelKind
from calc.graph import example
from tests import drycuda
from tests.pytorch_sim import hidden_models
from tests.pytorch_sim.export import export
from tests.pytorch_sim.real import carry_out
from tests.pytorch_sim.rule_cases import CASES, IMAGE, TOKENS, Case, on
from tests.pytorch_sim.test_rules import NEGLIGIBLE, examples, peak
from tests.tools.compare import comparable, differences, simulated

pytestmark = pytest.mark.frameworks

STEPS = 3  # that `carry_out` takes
BLOCKS = on(TOKENS, *(nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256), nn.Tanh()) for _ in range(9)))
COUNTED = CASES | {"blocks": BLOCKS}
TRAINING = calc.Scenario(mode="train", batch=8, gpu="a100-80gb", optimizer="sgd", loss="mse", dropout=False)
PASSES = calc.Scenario(batch=8, gpu="a100-80gb"), TRAINING
JOBS = [
    *((name, job) for name in COUNTED for job in PASSES),
    ("causal attention", replace(TRAINING, precision="amp-bf16")),
    ("blocks", replace(TRAINING, checkpointing="blocks")),
    ("blocks", replace(TRAINING, accumulate=7)),
]
IMAGES = {
    "stem": on(IMAGE, nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 1)),
    "depthwise": on(IMAGE, nn.Conv2d(16, 16, 3, groups=16), nn.Upsample(scale_factor=2), nn.Flatten(), nn.Tanh()),
    "permuted": Case(IMAGE, lambda x, c, n: n(c(x).permute(0, 2, 3, 1)), nn.Conv2d(16, 64, 1), nn.Linear(64, 64)),
}
LAST = [replace(job, batch=32, channels_last=True) for job in (calc.Scenario(gpu="a100-80gb"), TRAINING)]


class Traffic(TorchDispatchMode):
    """The bytes that ATen's calls read and write on the card, each tensor once."""

    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result, name = function(*arguments, **(keywords or {})), function.__name__
        tensors = [each for each in tree_leaves((arguments, keywords, result)) if isinstance(each, torch.Tensor)]
        uploads = name.startswith("_to_copy") and not tensors[0].is_cuda
        if not (function.is_view or uploads or re.search("empty|unsafe", name)):
            used = tensors[1:] if re.search("_like|new_", name) else tensors
            self.bytes += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in used if each.is_cuda)
        return result


def measure_all():
    counts, events, moved = {}, {}, {}
    for name, job in JOBS:
        case = COUNTED[name] if not job.checkpointing else deepcopy(BLOCKS)
        with FlopCounterMode(display=False) as counter:
            carry_out(case, examples(case), job, blocks=case.formula.inner[0] if job.checkpointing else ())
        counts[name, job] = counter.get_total_flops() // STEPS
    for (name, case), job in product(CASES.items(), PASSES):
        with Traffic() as traffic:
            carry_out(case, examples(case), job)
        moved[name, job] = traffic.bytes / STEPS
        case.zero_grad()
        case.cpu()
    for name, case in IMAGES.items():
        for job in LAST:
            torch._C._cuda_clearCublasWorkspaces()
            events[name, job] = carry_out(case, examples(case), job, record=True).events
            torch.cuda.memory._record_memory_history(None)
            case.zero_grad()
            case.cpu()
    return counts, events, moved


@pytest.fixture(scope="module")
def measured():
    return drycuda.call(measure_all)


@pytest.mark.parametrize("name", COUNTED)
def test_the_operations_are_those_that_pytorch_counts(name, measured):
    model = calc.load(export(COUNTED[name], examples(COUNTED[name])))
    real = {job: count for (each, job), count in measured[0].items() if each == name}
    if "depthwise" in name:  # the counter takes no notice of groups in the weight's gradient
        real[TRAINING] = 3 * min(real.values())
    assert {job: calc.estimate(model, job).timing.operations for job in real} == real
    assert any(measured[0].values())


@pytest.mark.parametrize("name", CASES)
def test_every_rule_moves_about_the_bytes_that_atens_calls_do(name, measured):
    model = calc.load(export(CASES[name], examples(CASES[name])))
    for job in PASSES:
        kernels = calc.estimate(model, job)._trace.kernels[0].columns
        outside_cudnn = np.array([work.kind != KernelKind.RELAYOUT for work in kernels.works])[kernels.work]
        # One call may pass over a tensor twice, as a convolution does to add its bias.
        assert 0.75 < (kernels.bytes * outside_cudnn) @ kernels.times / measured[2][name, job] < 1.6, job.mode


@pytest.mark.parametrize("name", IMAGES)
def test_channels_last_allocates_what_pytorch_does(name, measured):
    content = export(IMAGES[name], examples(IMAGES[name]))
    for job in LAST:
        real, ours = (comparable(each, NEGLIGIBLE) for each in (measured[1][name, job], simulated(content, job)))
        assert peak(ours) == pytest.approx(peak(real), rel=0.01), "\n".join(list(differences(real, ours))[:40])


def test_a_loop_and_a_captured_module_count_every_iteration():
    module, x = hidden_models.Recurrent(), torch.zeros(8, 20, 32)
    with FlopCounterMode(display=False) as counter:
        module(x)
    for model in calc.load(export(module, (x[:2],), scripted=True)), calc.capture(module, x[:2]):
        assert calc.estimate(model, calc.Scenario(batch=8, gpu="t4")).timing.operations == counter.get_total_flops()


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_multiplies_every_token_by_every_weight(cell):
    module, x = cell(32, 64, 2), torch.zeros(50, 2, 32)
    weights = sum(each.numel() for each in module.parameters() if each.ndim == 2)
    for model in calc.load(export(module, (x,), free_axes={})), calc.capture(module, x):
        assert calc.estimate(model, calc.Scenario(batch=2, gpu="t4")).timing.operations == 2 * 50 * 2 * weights


class Multiplying(nn.Module):
    def __init__(self, formula, *shape):
        super().__init__()
        self.formula, self.weight = formula, nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return self.formula(x, self.weight)


def grouped(x, weight):
    return torch._grouped_mm(x, weight, offs=torch.zeros(len(weight), dtype=torch.int32, device=x.device))


@pytest.mark.parametrize(
    ("formula", "shape", "weights_for_a_row"),
    [
        (torch.mv, (64,), 64),
        (lambda x, w: torch.addmv(w[0], x, w), (64,), 64),
        (lambda x, w: torch.addbmm(w[0, 0], x.expand(3, -1, -1), w), (3, 64, 32), 3 * 64 * 32),
        (grouped, (8, 64, 32), 64 * 32),
        (torch.cdist, (32, 64), 32 * 64),
        (lambda x, w: nn.functional.bilinear(x, x, w), (8, 64, 64), 8 * 64 * 64),
    ],
)
def test_observed_products_count_forward_and_backward(formula, shape, weights_for_a_row):
    model = calc.capture(Multiplying(formula, *shape), torch.zeros(2, 64))
    inference, training = (calc.estimate(model, replace(job, batch=100)).timing.operations for job in PASSES)
    assert (inference, training) == (2 * 100 * weights_for_a_row, 4 * 100 * weights_for_a_row)


@pytest.mark.parametrize(
    ("module", "example"),
    [
        (nn.EmbeddingBag(10**5, 256), torch.zeros(2, 500, dtype=torch.long)),
        (Multiplying(lambda x, w: x.argmax(1) * w, 256), torch.zeros(2, 500, 256)),
    ],
)
def test_a_small_result_costs_all_that_is_read_for_it(module, example):
    result = calc.estimate(calc.capture(module, example), calc.Scenario(batch=4096, gpu="t4"))
    assert result.step_seconds > 4096 * 500 * 256 * 4 / published_peaks()["t4"].bandwidth


@pytest.mark.parametrize("name", ["bert", "smollm2"])
def test_blocks_that_are_left_out_count_as_if_each_were_simulated(name, monkeypatch):
    job = replace(TRAINING, loss=None, optimizer="adamw", precision="amp-bf16", checkpointing="blocks", sequence=128)
    repeated_blocks = calc.estimate(example(name), job)
    monkeypatch.setattr("calc.network.network.find_repeated_blocks", lambda *_: None)
    whole = calc.estimate(example(name), job)

    assert len(repeated_blocks._trace.kernels[0].log) < 0.6 * len(whole._trace.kernels[0].log)
    assert repeated_blocks.step_seconds == pytest.approx(whole.step_seconds)
    assert [row.operations for row in repeated_blocks.activations] == [row.operations for row in whole.activations]
    assert [row.seconds for row in repeated_blocks.activations] == pytest.approx(
        [row.seconds for row in whole.activations]
    )
    assert sum(row.operations for row in repeated_blocks.activations) == repeated_blocks.timing.operations
