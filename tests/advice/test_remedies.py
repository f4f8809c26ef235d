from dataclasses import replace

import pytest

import calc
from calc import Scenario, advice
from calc.graph import example, mlp
from calc.runtimes.pytorch.remedies import frozen_parts
from calc.scenario.fields import VLLM_VERSIONS
from tests import drycuda
from tests.advice.graphs import with_layers_in_one_module

TOO_LARGE = Scenario(mode="train", batch=960, accumulate=3, gpu="t4")


@pytest.fixture(scope="module")
def ranked(resnet):
    return advice.remedies(resnet, TOO_LARGE).ranked


def test_each_saving_is_what_the_changed_scenario_gives(resnet, ranked):
    before = calc.estimate(resnet, TOO_LARGE)
    assert before.fits is False
    for remedy in ranked:
        after = calc.estimate(resnet, remedy.scenario)
        assert remedy.saved_bytes == before.process_bytes - after.process_bytes > 0
        assert remedy.verdict == after.verdict


@pytest.mark.parametrize("job", [TOO_LARGE, replace(TOO_LARGE, batch=8), replace(TOO_LARGE, budget="300MiB")])
@pytest.mark.parametrize("most", [1, 3])
def test_the_best_few_are_the_first_of_them_all(resnet, job, most):
    every, few = advice.remedies(resnet, job), advice.remedies(resnet, job, most=most)
    assert few == replace(every, ranked=every.ranked[:most])
    assert len(few.ranked) == most


def test_those_that_fit_come_first_and_a_different_job_last_among_them(ranked):
    fitting = [remedy for remedy in ranked if remedy.fits]
    assert list(ranked[: len(fitting)]) == fitting
    assert fitting[0].scenario.image is None
    assert fitting[-1].scenario.image


def test_accumulation_warns_of_batchnorm_only_where_there_may_be_one(ranked):
    without = advice.remedies(mlp("512,4096,10"), Scenario(mode="train", batch=65536)).ranked
    costs = [next(each.cost for each in found if each.title.startswith("Accumulate")) for found in (ranked, without)]
    assert ["BatchNorm" in cost for cost in costs] == [True, False]


def test_accumulation_keeps_the_effective_batch_and_goes_no_further_than_it_must(resnet, ranked):
    job = next(remedy.scenario for remedy in ranked if remedy.title.startswith("Accumulate"))
    assert job.batch * job.accumulate == 960 * 3
    larger = next(batch for batch in range(job.batch + 1, 961) if 2880 % batch == 0)
    assert calc.estimate(resnet, replace(job, batch=larger, accumulate=2880 // larger)).verdict != "fits"


@pytest.mark.parametrize(("gpu", "half"), [("t4", "fp16"), ("v100-16gb", "fp16"), ("rtx-4080", "bf16")])
def test_bf16_is_offered_only_where_the_card_has_it(gpu, half):
    found = advice.remedies(mlp("4000,4000,4000,10"), Scenario(mode="train", batch=2**19, gpu=gpu))
    assert {remedy.scenario.precision[-4:] for remedy in found.ranked if remedy.scenario.precision} == {half}


def test_where_one_change_is_not_enough_the_combination_needs_each_of_its_parts(bert):
    job = Scenario(mode="train", batch=32, sequence=512, budget="2.6GiB")
    best = advice.remedies(bert, job).ranked[0]
    changed = {name for name, value in best.scenario.settings().items() if getattr(job, name) != value}
    assert best.fits
    assert len(changed - {"accumulate"}) > 1
    assert not changed & {"sequence", "lora", "freeze", "gpus"}
    for name in changed - {"accumulate"}:
        assert calc.estimate(bert, replace(best.scenario, **{name: getattr(job, name)})).verdict != best.verdict


def test_freezing_names_a_module_unless_that_would_freeze_more(bert):
    half, _ = frozen_parts(calc.estimate(bert, Scenario(mode="train")))
    assert half == {"freeze": "model.bert.encoder.layer.5.output.dense"}

    one_module = calc.load(with_layers_in_one_module())
    assert frozen_parts(calc.estimate(one_module, Scenario(mode="train")))[0] == {"freeze": "/body/b"}


def test_it_says_so_when_nothing_fits():
    found = advice.remedies(mlp("60000,60000,10"), Scenario(mode="train", batch=8, budget="1GiB"))
    assert not any(remedy.fits for remedy in found.ranked)
    assert found.sentence.startswith("Nothing here makes it fit")


def test_onnxruntime_gets_no_advice_in_pytorch(resnet):
    found = advice.remedies(resnet, Scenario(batch=4096, gpu="t4", allocator="onnxruntime"))
    assert found.ranked[0].fits
    assert all(remedy.scenario.allocator.startswith("onnxruntime") for remedy in found.ranked)


@pytest.mark.parametrize("version", VLLM_VERSIONS)
def test_the_first_remedy_for_a_server_fits_and_four_bits_are_offered_beside_fp8(version):
    found = advice.remedies(example("llama3_1_8b"), Scenario(loop="vllm", gpu="rtx-4090", vllm_version=version))
    assert found.ranked[0].verdict == "fits"
    fitting = {(each.scenario.quantize, each.scenario.kv_precision) for each in found.ranked if each.verdict == "fits"}
    assert {("fp8", "fp8"), ("gptq-int4", "fp8")} <= fitting


@pytest.mark.parametrize("gpu", ["rtx-4090", "l4", "rtx-3060"])
@pytest.mark.parametrize("batch", [1, 16])
def test_no_remedy_worsens_the_verdict_or_stops_a_server(gpu, batch):
    model, order = example("llama3_2_1b" if gpu == "rtx-3060" else "llama3_1_8b"), ["fits", "tight", "does not fit"]
    job = Scenario(loop="vllm", gpu=gpu, vllm_version="0.19", context=8192, batch=batch)
    before, ranked = calc.estimate(model, job), advice.remedies(model, job).ranked
    verdicts = [order.index(each.verdict) for each in ranked]
    assert verdicts == sorted(verdicts) and verdicts[-1] <= order.index(before.verdict)
    assert all(calc.estimate(model, each.scenario).server.starts >= before.server.starts for each in ranked)


WIDE = [13056] * 6 + [10]
JOBS = [
    ("resnet50", {"mode": "train", "batch": 256}),
    ("resnet50", {"mode": "train", "batch": 1024, "precision": "amp-fp16"}),
    ("resnet50", {"mode": "train", "batch": 1, "image": 4600}),
    ("resnet18", {"mode": "train", "batch": 64, "validation_batch": 4096}),
    ("vit_b_16", {"batch": 256, "forget_no_grad": True}),
    ("vgg16", {"batch": 1024}),
    ("wide", {"mode": "train", "batch": 64}),
]


def runs_before_and_after(jobs):
    import torch
    import torchvision

    from tests.pytorch_sim.real import carry_out, in_fresh_process

    def runs(name, job):
        with torch.device("cuda"):
            if name == "wide":
                pairs = [(torch.nn.Linear(*WIDE[at : at + 2]), torch.nn.ReLU()) for at in range(len(WIDE) - 1)]
                model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))[:-1]
            else:
                model = torchvision.models.get_model(name)
        shape = (WIDE[0],) if name == "wide" else (3, *(job.image or (224, 224)))
        blocks = [each for each in model.modules() if isinstance(each, torchvision.models.resnet.Bottleneck)]
        return carry_out(model, [torch.empty(1, *shape, device="meta")], job, blocks) is not None

    return [[in_fresh_process(runs, name, Scenario(**job)) for job in both] for name, *both in jobs]


@pytest.mark.frameworks
def test_the_top_remedy_runs_in_real_pytorch_on_a_pretend_t4():
    jobs, titles = [], set()
    for name, settings in JOBS:
        job = Scenario(**settings, gpu="t4")
        best = advice.remedies(mlp(WIDE) if name == "wide" else example(name), job).ranked[0]
        jobs.append((name, job.settings(), best.scenario.settings()))
        titles.add(best.title)
    assert len(titles) >= 5
    assert drycuda.call(runs_before_and_after, jobs, cards=["t4"]) == [[False, True]] * len(JOBS), titles
