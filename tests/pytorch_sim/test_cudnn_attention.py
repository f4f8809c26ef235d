"""Attention on compute capability 9, against real PyTorch on the test double."""

import gc
from itertools import accumulate

import pytest
import torch
from torch import nn

import calc
from tests import drycuda
from tests.pytorch_sim.export import export
from tests.pytorch_sim.real import carry_out
from tests.tools.compare import comparable, simulated

pytestmark = pytest.mark.frameworks

TOKENS, HEADS, NEGLIGIBLE = 197, 4, 200_000
JOBS = {
    "infer": {"precision": "fp16"},
    "train": {"mode": "train", "optimizer": "sgd", "loss": "mse", "precision": "bf16"},
    "train-amp": {"mode": "train", "optimizer": "sgd", "loss": "mse", "precision": "amp-fp16"},
    "train-fp32": {"mode": "train", "optimizer": "sgd", "loss": "mse"},
}


class Attention(nn.Module):
    def __init__(self, width=64, causal=False, masked=False):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(HEADS * width, HEADS * width) for _ in range(4))
        self.causal, self.masked, self.width = causal, masked, width

    def forward(self, x):
        heads = (
            each(x).view(-1, TOKENS, HEADS, self.width).transpose(1, 2)
            for each in self.children()
            if each is not self.out
        )
        mask = x[:, None, :, :TOKENS] * 2 if self.masked else None
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


CASES = {
    "plain": Attention(),
    "causal": Attention(causal=True),
    "an unaligned mask": Attention(masked=True),
    "heads that only inference takes": Attention(160),
    "the widest heads": Attention(256),
    "unaligned heads": Attention(100),
}


def examples(case):
    return (torch.zeros(2, TOKENS, HEADS * case.width),)


def scenario(job, gpu="h100-sxm", **settings):
    return calc.Scenario(batch=64, gpu=gpu, dropout=False, **JOBS[job], **settings)


def record_all():
    recorded = {}
    for name, case in CASES.items():
        for job in JOBS:
            recorded[name, job] = carry_out(case, examples(case), scenario(job), record=True).events
            torch.cuda.memory._record_memory_history(None)
            case.zero_grad()
            case.cpu().float()
            torch._C._cuda_clearCublasWorkspaces()
            gc.collect(0)
    return recorded


@pytest.fixture(scope="module")
def recorded():
    return drycuda.call(record_all, cards=["h100"])


def peak(events):
    return max(accumulate(size for size, *_ in comparable(events, NEGLIGIBLE)))


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_pytorchs(name, recorded):
    content = export(CASES[name], examples(CASES[name]))
    ours = {job: peak(simulated(content, scenario(job))) for job in JOBS}
    assert ours == pytest.approx({job: peak(recorded[name, job]) for job in JOBS}, rel=0.01)


@pytest.mark.parametrize(
    ("job", "gpu", "version", "chosen"),
    [
        ("train", "h100-sxm", "2.11", True),
        ("infer", "b300", "2.14", True),
        ("train", "h100-sxm", "2.8", False),
        ("train-fp32", "h100-sxm", "2.14", False),
        ("train", "a100-80gb", "2.14", False),
        ("train", "rtx-5090", "2.14", False),
    ],
)
def test_the_card_and_the_release_choose_it(tmp_path, job, gpu, version, chosen):
    (file := tmp_path / "attention.onnx").write_bytes(export(CASES["plain"], examples(CASES["plain"])))
    notes = calc.estimate(calc.load(file), scenario(job, gpu, torch_version=version)).notes
    assert any("attention in cuDNN's kernel" in note.text for note in notes) == chosen
