"""A job's printed code is run by the real libraries on the CUDA test double, and has the peak that was estimated."""

from dataclasses import replace

import pytest

import calc
from calc import Scenario, advice
from calc.runtimes.change import combined_code
from calc.runtimes.registry import RUNTIMES
from tests import drycuda
from tests.language_models import printed
from tests.language_models.configs import CONFIGS, LLAMA, model_of

pytestmark = pytest.mark.frameworks

WORDY = LLAMA | {"vocab_size": 70_000}  # more than two tiles of TRL's loss
TRAIN = {"mode": "train", "batch": 4, "sequence": 1024}
TRAINER, SFT = TRAIN | {"loop": "trainer"}, TRAIN | {"loop": "sft"}
QLORA = {"lora": 64, "quantize": "int4-double"}
SEEING = TRAIN | {"sequence": 320, "lora": 8}
CASES = {
    "Trainer evaluates": (WORDY, TRAINER | {"batch": 1, "validation_batch": 8, "precision": "bf16"}),
    "Trainer under autocast": (LLAMA, TRAINER | {"precision": "amp-bf16", "optimizer": "sgd-momentum"}),
    "Trainer in fp16 with dropout": (LLAMA, TRAINER | {"precision": "fp16", "lora": 16, "lora_dropout": 0.05}),
    "prepared for k-bit training": (LLAMA, TRAINER | QLORA | {"precision": "amp-bf16", "lora_dropout": 0.1}),
    "SFT as it comes": (WORDY, SFT),
    "SFT in bf16, evaluating": (WORDY, SFT | {"precision": "bf16", "batch": 2, "validation_batch": 16}),
    "SFT with LoRA, without checkpointing": (WORDY, SFT | {"lora": 16, "checkpointing": "off", "batch": 8}),
    "SFT with QLoRA": (WORDY, SFT | QLORA),
    "SFT with QLoRA in bf16": (LLAMA, SFT | QLORA | {"precision": "bf16", "batch": 1, "lora": 512}),
    "SFT on experts": (CONFIGS["qwen3_moe"], SFT | {"precision": "bf16", "batch": 16}),
    "a plain loop": (LLAMA, TRAIN | {"precision": "amp-bf16", "accumulate": 2, "checkpointing": "blocks"}),
    "one pass": (LLAMA, {"batch": 16, "sequence": 1024, "attention": "eager", "last_logits": True}),
    "Gemma 3 with an image": (
        CONFIGS["gemma3"] | {"vision_config": CONFIGS["gemma3"]["vision_config"] | {"image_size": 1024}},
        SEEING | {"image": 1024},
    ),
    "Qwen3-VL with an image": (CONFIGS["qwen3_vl"], SEEING | {"image": 512}),
    "Qwen2.5-VL with an image": (CONFIGS["qwen2_5_vl"], SEEING | {"image": 512}),
}


def job_of(settings):
    return Scenario(gpu="a100-80gb", calibration="none", **settings)


def program(model, job):
    return combined_code(RUNTIMES["pytorch"].statements(model, job), job)


@pytest.fixture(scope="module")
def measured():
    jobs = [(config, job_of(settings)) for config, settings in CASES.values()]
    cases = [(config, job, program(model_of(config), job)) for config, job in jobs]
    env = {"HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": "NO"}
    return dict(zip(CASES, drycuda.call(printed.peaks, cases, env=env), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_allocated_peak(case, measured):
    config, settings = CASES[case]
    assert calc.estimate(model_of(config), job_of(settings)).allocated_bytes == pytest.approx(measured[case], rel=0.02)


@pytest.mark.parametrize("settings", [TRAINER, TRAINER | {"lora": 8}, SFT, TRAIN, {"generate": 9, "sequence": 999}])
def test_a_remedy_prints_every_line_that_differs_from_the_job_as_it_stands(settings):
    model, job = model_of(WORDY), Scenario(gpu="t4", **settings)
    found = advice.remedies(model, job)
    assert found.code == program(model, job)
    assert found.ranked
    for remedy in found.ranked:
        assert {*program(model, remedy.scenario).splitlines()} <= {*f"{found.code}\n{remedy.code}".splitlines()}


def test_a_card_without_bf16_is_never_offered_it():
    job = Scenario(**TRAINER | {"gpu": "t4", "batch": 1})
    for start in (job, replace(job, lora=16), replace(job, lora=16, loop="sft")):
        (qlora,) = (
            each
            for each in advice.remedies(calc.load("llama3_2_1b"), start).ranked
            if each.title.endswith("(QLoRA)") and " and " not in each.title
        )
        assert "bf" not in qlora.code
        assert "fp16=True" in qlora.code


def test_trls_loss_is_a_remedy_for_large_logits():
    job = Scenario(**TRAINER | {"gpu": "rtx-4090", "lora": 16, "precision": "bf16", "sequence": 4096})
    (remedy,) = (each for each in advice.remedies(calc.load("llama3_2_1b"), job).ranked if "SFTTrainer" in each.title)
    assert remedy.fits
    assert "SFTTrainer(model, arguments" in remedy.code
