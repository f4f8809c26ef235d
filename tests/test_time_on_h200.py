"""Step times, and what torch.compile changes, against a real card's."""

from dataclasses import replace

import pytest

import calc
from calc import advice
from calc.graph import example
from data.scripts import h200

TIMED = [job for job in h200.jobs() if job.seconds and job.seconds["host_seconds"] < 0.8 * job.seconds["step_seconds"]]
COMPILED = [job for job in h200.jobs("variants.csv") if job.scenario.compile]


def named(job):
    return f"{job.name} {job.scenario.mode} {job.scenario.precision} {job.scenario.compile}"


# In turn: few channels, upsampling, large depthwise filters, patches, an odd vocabulary, and time steps.
@pytest.mark.parametrize("name", ["dla", "deeplabv3", "convmixer", "clip", "gpt2", "lstm_language_model"])
def test_a_slow_kernel_shows_in_the_step(name):
    jobs = [job for job in TIMED if job.name == name]
    assert jobs
    for job in jobs:
        assert calc.estimate(job.model, job.scenario).step_seconds == pytest.approx(
            job.seconds["step_seconds"], rel=0.25
        )


@pytest.mark.parametrize("job", COMPILED, ids=named)
def test_a_compiled_job_stays_within_its_range(job):
    result = calc.estimate(job.model, job.scenario)
    assert job.measured["process_bytes"] <= result.high_bytes
    assert any(note.guess and note.setting == "compile" for note in result.notes)
    if job.scenario.training:
        assert result.allocated_bytes == pytest.approx(job.measured["allocated_bytes"], rel=0.2)


def test_cuda_graphs_spare_the_host_and_keep_a_pool():
    job = calc.Scenario(mode="train", batch=8, sequence=128, precision="amp-bf16", gpu="h200")
    eager, fused, graphs = (
        calc.estimate(example("bert"), replace(job, compile=mode)) for mode in (None, "default", "reduce-overhead")
    )
    assert graphs.step_seconds < fused.step_seconds < eager.step_seconds
    assert graphs.reserved_bytes > fused.reserved_bytes
    assert graphs.timing.operations == eager.timing.operations


def test_a_card_without_triton_cant_compile():
    with pytest.raises(calc.Error, match=r"needs compute capability 7\.0"):
        calc.estimate(example("resnet50"), calc.Scenario(compile="default", gpu="gtx-1080-ti"))


@pytest.mark.parametrize(("gpu", "offered"), [("a100-80gb", True), ("gtx-1080-ti", False)])
def test_compiling_is_a_remedy_with_its_price(gpu, offered):
    (job,) = (job for job in COMPILED if job.name == "mobilenet_v2" and job.scenario.training)
    ranked = advice.remedies(job.model, replace(job.scenario, compile=None, gpu=gpu)).ranked
    found = [each for each in ranked if each.scenario.compile]
    assert bool(found) == offered
    assert all("minutes" in each.cost and "model.compile" in each.code and each.saved_bytes > 0 for each in found)
