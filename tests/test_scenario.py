"""Values as people type them, and combinations that make no sense."""

import inspect
import re
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

import calc
from calc.core.units import GIB, MIB, format_bytes, parse_bytes, parse_shape
from calc.scenario import SETTINGS, STAGES, Group, Setting
from calc.scenario.kinds import Fraction, Text


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GB", 8 * GIB),
        ("8 GiB", 8 * GIB),
        ("8\N{NO-BREAK SPACE}g", 8 * GIB),
        ("7,5 gb", 7680 * MIB),
        (".5GiB", 512 * MIB),
        ("8,192 MiB", 8 * GIB),
        ("8 192 MB", 8 * GIB),
        ("8589934592", 8 * GIB),
    ],
)
def test_amounts_of_memory(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "8", "GB", "-1GB", "8 GHz", "1.2.3 GB", "1e9", "nan"])
def test_what_is_no_amount_of_memory(text):
    with pytest.raises(calc.Error):
        parse_bytes(text)


@pytest.mark.parametrize("text", ["540x960", "540×960", " 540 X 960 ", "540,960", "(540, 960)", "540 960", "540*960"])
def test_image_sizes(text):
    assert calc.Scenario(image=text).image == parse_shape(text) == (540, 960)


def test_sizes_are_shown_in_binary_units():
    assert [*map(format_bytes, (512, 1536, 300 * MIB, 15 * GIB))] == ["512 B", "1.50 KiB", "300 MiB", "15.0 GiB"]


def test_choices_ignore_case_and_punctuation():
    typed = calc.Scenario(mode="Training", optimizer="AdamW", precision="AMP_BF16", strategy="ZeRO-1", gpus="4")
    assert typed == calc.Scenario(mode="train", optimizer="adamw", precision="amp-bf16", strategy="zero1", gpus=4)
    assert hash(typed) == hash(calc.Scenario(**typed.settings()))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"optimizer": "adamm"}, "Did you mean adam"),
        ({"batch": 0}, "from 1 to"),
        ({"batch": 2.5}, "whole number"),
        ({"batch": "2.000"}, "whole number"),
        ({"cut": 3}, "takes a name"),
        ({"batch": 10**30}, "from 1 to"),
        ({"image": (1, 2, 3, 4)}, "a height and a width"),
        ({"shapes": {"x": (1, -3)}}, "from 0 to"),
        ({"ema": "maybe", "mode": "train"}, "True or False"),
        ({"accumulate": 4}, "training only"),
        ({"mode": "train", "quantize": "int8"}, "Add lora"),
        ({"mode": "train", "generate": 5}, "inference only"),
        ({"quantize": "fp8"}, "only where loop is vllm"),
        ({"loop": "vllm", "sequence": 8}, "set context"),
        ({"mode": "train", "strategy": "ddp"}, "gpus to 2 or more"),
        ({"strategy": "fsdp", "gpus": 2}, "a way to train"),
        ({"mode": "train", "allocator": "onnxruntime"}, "inference only"),
        ({"precision": "amp-fp16", "allocator": "onnxruntime"}, "no autocast"),
    ],
)
def test_bad_values_get_a_sentence(given, words):
    with pytest.raises(calc.Error, match=words):
        calc.Scenario(**given)


EVERYTHING = {
    "mode": "train", "batch": 2, "image": (8, 9), "sequence": 3, "context": 0, "shapes": {"x": (1, 2)},
    "precision": "bf16", "cut": "a", "optimizer": "sgd", "accumulate": 2, "checkpointing": "blocks", "freeze": "b",
    "lora": 4, "ema": True, "validation_batch": 5, "forget_no_grad": True, "quantize": "int8", "kv_cache": False,
    "gpus": 2, "strategy": "data-parallel", "allocator": "pytorch", "gpu": "t4", "budget": 1000, "occupied": 3 * GIB,
    "calibration": "none", "torch_version": "2.10", "batchnorm": True, "attention": "eager", "tied_embeddings": False,
    "dropout": True, "loss": "mse",
}  # fmt: skip


def test_the_docs_name_every_field_and_choice():
    page = (Path(__file__).parents[1] / "docs/what-ifs.md").read_text("utf-8")
    named = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^- (.*?): ", page, re.MULTILINE))))
    assert not SETTINGS.keys() - named
    choices = {choice for name, each in SETTINGS.items() if name != "allocator" for choice in each.choices}
    assert not choices - set(re.findall(r"`([\w.-]+)`", page))  # the allocators have a page of their own


def test_it_is_a_plain_dataclass():
    assert (
        [*inspect.signature(calc.Scenario).parameters] == [each.name for each in fields(calc.Scenario)] == [*SETTINGS]
    )
    assert replace(calc.Scenario(), batch=np.int64(4), image="8x9") == calc.Scenario(batch="4", image=[8, 9.0])
    assert type(calc.Scenario(batch=np.int64(4)).batch) is int


@pytest.mark.parametrize("name", [name for name in EVERYTHING if name != "shapes"])
def test_a_value_reads_back_as_it_was_written(name):
    setting = SETTINGS[name]
    assert setting.read(setting.write(EVERYTHING[name])) == EVERYTHING[name]


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_field_changes_the_key_of_its_own_stage_alone(name):
    setting = SETTINGS[name]
    before = calc.Scenario(mode="infer" if name == "mode" else setting.when.get("mode", ["infer"])[0], gpus=3)
    after = replace(before, **{name: EVERYTHING[name]})
    assert [stage for stage in STAGES if len({before.key(stage), after.key(stage)}) == 2] == [setting.stage]
    assert before.key(*STAGES) != after.key(*STAGES)


def test_a_key_for_a_misspelt_stage_is_a_fault():
    with pytest.raises(ValueError, match="sizes"):
        calc.Scenario().key("network", "size")


@pytest.mark.parametrize("typed", [0.57, "0.57", " ,57", "57%"])
def test_fractions(typed):
    assert Fraction().read("share", typed) == 0.57


@pytest.mark.parametrize("typed", [0, 90, "1.1", "nan", "most"])
def test_what_is_no_fraction(typed):
    with pytest.raises(calc.Error, match="share takes a fraction"):
        Fraction().read("share", typed)


def test_a_field_is_refused_where_its_condition_fails():
    targets = Setting(Text(), "", "", Group.JOB, "trace", when={"loop": (None, "trainer")}, name="targets")
    targets.check({"targets": "q,v", "loop": "trainer"})
    targets.check({"targets": None, "loop": "vllm"})
    with pytest.raises(calc.Error, match="targets does not apply under vLLM"):
        targets.check({"targets": "q,v", "loop": "vllm"})


def test_lora_targets_may_be_a_list():
    job = calc.Scenario(mode="train", lora=8, lora_targets=["q_proj", "v_proj"])
    assert job.lora_targets == "q_proj,v_proj"
