"""With no setting to help it, the estimate is right where the file or custom tells, and its range covers the rest."""

import os
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import onnx
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.ops import FrozenBatchNorm2d

import calc
from calc import advice
from calc.graph import example
from tests import drycuda
from tests.pytorch_sim import hidden_models as models
from tests.pytorch_sim.export import export
from tests.pytorch_sim.models import Decoder, edited
from tests.pytorch_sim.real import carry_out, in_fresh_process

pytestmark = pytest.mark.frameworks

IMAGE, TOKENS = (3, 256, 256), (1024, 64)
TRAIN = {"mode": "train", "optimizer": "sgd"}
CARDS = {"a100-80gb": "a100", "t4": "t4", "rtx-4090": "4090"}


class Case(NamedTuple):
    build: object
    shape: tuple
    job: dict
    really: dict = {}  # noqa: RUF012 - settings that the real job has, and the estimate is not told
    export: dict = {}  # noqa: RUF012
    deploy: object = lambda model: model


def attention(width, gpu, precision, **job):
    job = {"gpu": gpu, "precision": precision, "batch": 8, "dropout": False, "loss": "none"} | job
    return Case(partial(models.Attends, width), TOKENS, job, export={"exporter": "dynamo"})


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 512, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Linear(64, 256), layer, nn.Linear(256, 10))


VOLUMES, MAPS = partial(models.segmenter, nn.Conv3d, 12), partial(models.segmenter, nn.Conv2d, 12)
RIGHT = {
    "folded before the export": Case(models.classifier, IMAGE, TRAIN, deploy=models.fused),
    "a classifier's frozen norms": Case(partial(models.classifier, norm=FrozenBatchNorm2d), IMAGE, TRAIN),
    "frozen norms, unfolded": Case(
        partial(models.classifier, norm=FrozenBatchNorm2d), IMAGE, TRAIN, export={"do_constant_folding": False}
    ),
    "a detector": Case(models.Detector, IMAGE, TRAIN, {"loss": "focal"}),
    "a detector that all learns": Case(
        partial(models.Detector, 0), IMAGE, TRAIN | {"freeze": "none"}, {"loss": "focal"}
    ),
    "volumes": Case(VOLUMES, (1, 32, 32, 32), TRAIN, {"loss": "dice-cross-entropy"}),
    **{
        f"{loss}, {precision}": Case(MAPS, (1, 128, 128), TRAIN | {"loss": loss, "precision": precision})
        for loss in ("dice-cross-entropy", "binary-cross-entropy", "focal")
        for precision in ("fp32", "amp-fp16")
    },
    "a loop in training": Case(models.Recurrent, (300, 32), TRAIN | {"batch": 512}, export={"scripted": True}),
    "a loop in inference": Case(models.Recurrent, (300, 32), {"batch": 8192}, export={"scripted": True}),
    "functions": Case(models.Functional, IMAGE, {}),
    "a stacked list": Case(models.Stacks, (256,), {"batch": 16384}, export={"exporter": "dynamo"}),
    "weights as inputs": Case(models.Bare, (2048,), TRAIN, export={"export_params": False}),
    "lora beside nn.MultiheadAttention": Case(
        transformer, (128, 64), TRAIN | {"lora": 8, "dropout": False, "loss": "mse"}, export={"exporter": "dynamo"}
    ),
    "any head size in fp32 on a T4": attention(26, "t4", "fp32"),
    "an unaligned head in fp16 on a T4": attention(26, "t4", "fp16"),
    "bf16 on a T4": attention(64, "t4", "bf16", **TRAIN),
    "an unaligned head in fp32": attention(26, "a100-80gb", "fp32", **TRAIN),
    "a padded head": attention(100, "a100-80gb", "fp16"),
    "a padded head in training": attention(100, "a100-80gb", "fp16", **TRAIN),
    "a wide head on Ada": attention(200, "rtx-4090", "fp16"),
}
COVERED = {
    "ReLU modules that copy": Case(partial(models.activations, nn.ReLU), IMAGE, {}),
    "LeakyReLU modules that copy": Case(partial(models.activations, nn.LeakyReLU), IMAGE, TRAIN | {"loss": "mse"}),
    "a Dice term on maps": Case(MAPS, (1, 512, 512), TRAIN, {"loss": "dice-cross-entropy"}),
    "a detector's first stage": Case(partial(models.Detector, 0), IMAGE, TRAIN | {"batch": 128}, {"loss": "focal"}),
}
CASES = RIGHT | COVERED


def job_of(case):
    return calc.Scenario(**{"batch": 32, "gpu": "a100-80gb", "calibration": "none"} | case.job)


def measure(case):
    job = replace(job_of(case), **case.really)
    os.environ["CUDA_VISIBLE_DEVICES"] = str(list(CARDS).index(job.gpu))
    return carry_out(edited(case.build(), replace(job, freeze=None)), (torch.zeros(2, *case.shape),), job)


def grouped_attention_without_a_fused_kernel():
    with sdpa_kernel(SDPBackend.MATH):
        return measure(Case(partial(models.Attends, 64, groups=2), TOKENS, {"gpu": "t4"}))


@torch.no_grad()
def holding_the_last_output():
    model, tokens = Decoder().cuda().eval(), torch.zeros(256, 128, dtype=torch.long, device="cuda")
    for _ in range(3):
        _out = model(tokens)
    return torch.cuda.max_memory_reserved()


def measure_all():
    others = (grouped_attention_without_a_fused_kernel, holding_the_last_output)
    found = {name: in_fresh_process(measure, case) for name, case in CASES.items()}
    return found | {each.__name__: in_fresh_process(each) for each in others}


@pytest.fixture(scope="module")
def measured():
    return drycuda.call(measure_all, cards=list(CARDS.values()))


@cache
def loaded(name):
    case = CASES[name]
    return calc.load(export(case.deploy(case.build()), (torch.zeros(2, *case.shape),), **case.export))


def upper_end(model, job):
    result = calc.estimate(model, replace(job, calibration="default"))
    return result.high_bytes - result.parts["context"]


@pytest.mark.parametrize("name", RIGHT)
def test_the_likeliest_reading_is_pytorchs(name, measured):
    estimate = calc.estimate(loaded(name), job_of(CASES[name]))
    assert estimate.allocated_bytes == pytest.approx(measured[name].allocated_bytes, rel=0.04)


@pytest.mark.parametrize("name", COVERED)
def test_the_range_covers_the_other_reading(name, measured):
    job, real = job_of(CASES[name]), measured[name].allocated_bytes
    assert calc.estimate(loaded(name), job).allocated_bytes < 0.9 * real
    assert upper_end(loaded(name), job) >= real


def test_the_range_covers_an_output_that_is_held(measured):
    model, job = calc.load(export(Decoder(), Decoder.examples)), calc.Scenario(batch=256, gpu="a100-80gb")
    assert calc.estimate(model, job).reserved_bytes < measured["holding_the_last_output"] <= upper_end(model, job)


def test_the_version_of_torch_comes_from_the_setting_or_the_file_or_is_covered(measured):
    proto = onnx.load_from_string(export(models.Attends(64, groups=2), (torch.zeros(2, *TOKENS),), "dynamo"))
    job = calc.Scenario(batch=32, gpu="t4", calibration="none")
    fallback = pytest.approx(measured["grouped_attention_without_a_fused_kernel"].allocated_bytes, rel=0.03)

    def exported_with(version):
        proto.producer_version = version
        return calc.load(proto.SerializeToString())

    fused = calc.estimate(exported_with("2.14.1+cu130"), job).allocated_bytes
    assert 5 * fused < fallback.expected
    assert calc.estimate(exported_with("2.9.0"), job).allocated_bytes == fallback
    assert calc.estimate(exported_with("2.14.1"), replace(job, torch_version="2.13")).allocated_bytes == fallback
    assert calc.estimate(exported_with(""), job).allocated_bytes == fused
    assert upper_end(exported_with("2.14.1"), job) < fallback.expected <= upper_end(exported_with(""), job)


def test_a_decoder_is_tight_where_its_cache_would_not_fit_and_an_encoder_has_no_such_doubt():
    job = calc.Scenario(batch=8, sequence=1024, gpu="t4", torch_version="2.14")
    llama = example("smollm2_135m")
    unset, on, off = (calc.estimate(llama, replace(job, kv_cache=each)) for each in (None, True, False))
    assert unset.process_bytes == off.process_bytes < on.process_bytes
    assert off.high_bytes < unset.high_bytes
    assert unset.high_bytes == pytest.approx(on.high_bytes, rel=0.05)
    assert not any("cache" in note.text for note in calc.estimate(example("bert_base")).notes)


@pytest.mark.parametrize(("name", "runs_out_at"), [("smollm2_135m", 56), ("gpt2", 38)])
def test_the_recommended_batch_fits_and_one_that_plain_calls_cannot_run_does_not(name, runs_out_at):
    model, job = example(name), calc.Scenario(sequence=1024, gpu="t4")
    assert calc.estimate(model, replace(job, batch=runs_out_at)).verdict != "fits"
    assert calc.estimate(model, replace(job, batch=advice.limit(model, job, "batch").recommended)).verdict == "fits"


def test_a_plain_chain_whose_numbering_leaves_no_place_for_a_norm_has_no_such_doubt():
    notes = calc.estimate(example("vgg16"), calc.Scenario(mode="train")).notes
    assert not any("BatchNorm" in note.text for note in notes)


def test_a_detector_selects_among_few_boxes_in_inference():
    result = calc.estimate(loaded("a detector"), calc.Scenario(gpu="t4"))
    assert "NonMaxSuppression" not in {row.kind for row in result.activations}
    assert any("every box" in note.text for note in result.notes)


def test_four_bit_layers_say_what_they_compute_in_and_the_range_covers_float32():
    job = calc.Scenario(batch=32, sequence=512, precision="fp16", quantize="int4", gpu="a100-80gb")
    texts = " ".join(note.text for note in calc.estimate(example("bert_base"), job).notes)
    assert "bnb_4bit_compute_dtype=torch.float16" in texts
    assert "4-bit layers that compute in float32" in texts


def test_a_dynamo_file_without_parameters_names_that_option(tmp_path):
    path = tmp_path / "model.onnx"
    torch.onnx.export(models.Bare().eval(), (torch.zeros(2, 2048),), path, export_params=False, verbose=False)
    with pytest.raises(calc.Error, match="export_params=False"):
        calc.load(path)


def test_onnxruntime_refuses_a_batch_that_a_reshape_has_baked_in():
    class OneAtATime(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(1, 64))

    model = calc.load(export(OneAtATime(64, 10), (torch.zeros(1, 8, 8),)))
    assert calc.estimate(model, calc.Scenario(batch=1, allocator="onnxruntime")).allocated_bytes
    assert any("Reshape" in note.text and note.guess for note in calc.estimate(model, calc.Scenario(batch=8)).notes)
    with pytest.raises(calc.Error, match=r"ONNX Runtime can't run .* \(Reshape\)"):
        calc.estimate(model, calc.Scenario(batch=8, allocator="onnxruntime"))
