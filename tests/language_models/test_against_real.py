"""Each family against transformers itself: its parameters, PEFT's adapters, and the peaks on the CUDA test double."""

import json
from math import prod

import pytest
import torch
import transformers as hf

import calc
from calc import Scenario
from calc.graph import gallery
from calc.sources.transformers.families import FAMILIES
from tests import drycuda
from tests.language_models import real
from tests.language_models.configs import CONFIGS, model_of

pytestmark = pytest.mark.frameworks

TUNE = {"mode": "train", "loop": "trainer", "batch": 4, "sequence": 1024, "precision": "bf16"}
GENERATE = {"batch": 16, "sequence": 1024, "generate": 3}
QLORA = TUNE | {"lora": 16, "quantize": "int4-double", "checkpointing": "blocks"}
OWN_DECODERS = [name for name, each in CONFIGS.items() if "text_config" not in each or name in ("gemma3", "gemma4")]
CASES = {
    **{f"{family} generates": (family, GENERATE) for family in OWN_DECODERS if family != "qwen3_5_moe_text"},
    **{f"{family} trains": (family, TUNE) for family in OWN_DECODERS if family not in ("gemma3_text", "qwen2")},
    "a cache that outgrows the prompt": ("olmo2", {"batch": 512, "sequence": 8, "generate": 100}),
    "padding, autocast and accumulation": ("llama", TUNE | {"padding": True, "precision": "amp-bf16", "accumulate": 2}),
    "eager attention and 8-bit Adam": ("qwen3", TUNE | {"attention": "eager", "optimizer": "adam-8bit"}),
    "LoRA without autocast": ("llama", TUNE | {"lora": 8, "lora_targets": "q_proj,v_proj", "precision": None}),
    "LoRA on experts": ("qwen2_moe", TUNE | {"lora": 16}),
    "QLoRA": ("gemma3", QLORA),
    "QLoRA without autocast": ("llama", QLORA | {"precision": None, "checkpointing": None}),
    "QLoRA, prepared for k-bit training": ("llama", QLORA | {"precision": "amp-bf16"}),
}


def job_of(settings):
    return Scenario(gpu="a100-80gb", calibration="none", **settings)


@pytest.fixture(scope="module")
def measured():
    cases = [(CONFIGS[family], job_of(settings)) for family, settings in CASES.values()]
    env = {"HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": "NO"}
    return dict(zip(CASES, drycuda.call(real.peaks, cases, env=env), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_allocated_peak(case, measured):
    family, settings = CASES[case]
    assert calc.estimate(model_of(CONFIGS[family]), job_of(settings)).allocated_bytes == pytest.approx(
        measured[case], rel=0.02
    )


def test_every_family_has_a_config_here():
    assert FAMILIES.keys() - CONFIGS.keys() == {"qwen3_5_moe"}  # the two halves of which are here


IN_THE_GALLERY = {path.stem: json.loads(path.read_bytes()) for path in gallery().values() if path.suffix == ".json"}


@pytest.mark.parametrize("config", [*CONFIGS.values(), *IN_THE_GALLERY.values()], ids=[*CONFIGS, *IN_THE_GALLERY])
def test_parameters_have_transformers_names_and_sizes(config):
    with torch.device("meta"):
        expected = {name: each.numel() for name, each in real.built(config).named_parameters()}
    assert {row.name: row.parameters for row in calc.estimate(model_of(config)).weights} == expected


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_vllm_loads_the_tower_that_transformers_leaves_out(family):
    with torch.device("meta"):
        whole = real.built(CONFIGS[family], hf.AutoModelForImageTextToText)
    expected = {name: each.numel() for name, each in whole.named_parameters() if "vis" in name}
    rows = calc.estimate(model_of(CONFIGS[family]), Scenario(loop="vllm")).weights
    assert {row.name: row.parameters for row in rows if "vis" in row.name} == expected


# PEFT refuses Mamba's out_proj, and the wrappers in Gemma 4's tower.
OWN_TARGETS = {
    ("nemotron_h", None): "in_proj,q_proj",
    ("gemma4", "o_proj,gate_proj,up_proj"): "o_proj.linear,language_model.layers.0.mlp.up_proj",
}


@pytest.mark.parametrize("targets", [None, "o_proj,gate_proj,up_proj"])
@pytest.mark.parametrize("family", CONFIGS)
def test_lora_adapts_what_peft_does(family, targets):
    targets = OWN_TARGETS.get((family, targets), targets)
    job = Scenario(mode="train", sequence=8, lora=4, lora_targets=targets)
    with torch.device("meta"):
        expected = real.with_lora(real.built(CONFIGS[family]), job).get_nb_trainable_parameters()[0]
    assert (
        sum(prod(row.shape) for row in calc.estimate(model_of(CONFIGS[family]), job).weights if row.trainable)
        == expected
    )
