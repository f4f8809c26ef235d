"""Values as people type them, and combinations that make no sense."""

import pytest

import calc
from calc.units import GIB, MIB, format_bytes, parse_bytes, parse_shape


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
    ("fields", "words"),
    [
        ({"optimizer": "adamm"}, "Did you mean adam"),
        ({"batch": 0}, "from 1 to"),
        ({"batch": 2.5}, "whole number"),
        ({"batch": 10**30}, "from 1 to"),
        ({"image": (1, 2, 3)}, "a height and a width"),
        ({"shapes": {"x": (1, -3)}}, "from 0 to"),
        ({"ema": "maybe", "mode": "train"}, "True or False"),
        ({"accumulate": 4}, "training only"),
        ({"mode": "train", "quantize": "int8"}, "inference only"),
        ({"mode": "train", "strategy": "ddp"}, "gpus to 2 or more"),
        ({"strategy": "fsdp", "gpus": 2}, "a way to train"),
        ({"mode": "train", "allocator": "onnxruntime"}, "inference only"),
        ({"precision": "amp-fp16", "allocator": "onnxruntime"}, "no autocast"),
    ],
)
def test_bad_values_get_a_sentence(fields, words):
    with pytest.raises(calc.Error, match=words):
        calc.Scenario(**fields)
