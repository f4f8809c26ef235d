"""Each rule against what real PyTorch allocates on the test double."""

import gc
from itertools import accumulate

import pytest
import torch

import calc
from tests import drycuda
from tests.pytorch_sim.export import export
from tests.pytorch_sim.real import carry_out
from tests.pytorch_sim.rule_cases import CASES, Lookup
from tests.tools.compare import comparable, differences, simulated

pytestmark = pytest.mark.frameworks

BATCH = 32
JOBS = {
    "infer": {},
    "infer-fp16": {"precision": "fp16"},
    "train-bf16": {"mode": "train", "optimizer": "sgd", "loss": "mse", "precision": "bf16"},
    "train": {"mode": "train", "optimizer": "sgd", "loss": "mse"},
    "train-amp": {"mode": "train", "optimizer": "sgd", "loss": "mse", "precision": "amp-fp16"},
}
NEGLIGIBLE = 200_000  # bytes; the activations here have 3 to 30 MB


def scenario(job):
    return calc.Scenario(batch=BATCH, gpu="a100-80gb", dropout=False, **JOBS[job])


def examples(case):
    return (torch.zeros(2, *case.shape, dtype=torch.long if isinstance(case, Lookup) else torch.float32),)


def record_all():
    """One process for all, emptied between them."""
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
    return drycuda.call(record_all)


def peak(events):
    return max(accumulate(size for size, *_ in events))


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_pytorchs(name, recorded):
    content = export(CASES[name], examples(CASES[name]))
    for job in JOBS:
        real, ours = (
            comparable(recorded[name, job], NEGLIGIBLE),
            comparable(simulated(content, scenario(job)), NEGLIGIBLE),
        )
        where_they_part = "\n".join(list(differences(real, ours))[:40])
        assert peak(ours) == pytest.approx(peak(real), rel=0.01), f"{job}\n{where_they_part}"
