"""The stored format. The fixtures stand for users' files, so they must never be written again.

`every-kind` is `EveryKind`, and `loop` a Python loop over time steps, as the first release saved them.
"""

import json
from hashlib import sha256
from pathlib import Path

import onnx
import pytest

import calc
from calc.runtimes.pytorch.rules.registry import RULES
from calc.sources.capture.file import from_onnx, to_onnx
from calc.sources.capture.recording import KINDS

HERE = Path(__file__).parent
V1, V2 = (HERE / f"every-kind-v{version}.onnx" for version in (1, 2))


def recording(content):
    return from_onnx(onnx.load_from_string(content), "It")


def edited(path, change):
    """With a checksum that suits the change."""
    proto = onnx.load(path)
    metadata = {each.key: each.value for each in proto.metadata_props}
    change(document := json.loads(metadata["vramplan.capture"]))
    text = json.dumps(document)
    changed = {"vramplan.capture": text, "vramplan.capture.sha256": sha256(text.encode()).hexdigest()}
    onnx.helper.set_model_props(proto, metadata | changed)
    return proto.SerializeToString()


@pytest.mark.parametrize("name", ["every-kind", "loop"])
def test_both_versions_and_a_file_saved_again_hold_the_same(name):
    first, second = (recording((HERE / f"{name}-v{version}.onnx").read_bytes()) for version in (1, 2))
    assert first == second == recording(to_onnx(first))


def test_the_fixtures_have_every_kind_and_each_has_a_rule():
    assert {step.kind for program in recording(V1.read_bytes()).programs for step in program.steps} == KINDS
    assert RULES.keys() >= KINDS
    for mode in "train", "infer":
        assert calc.estimate(calc.load(V1), calc.Scenario(mode=mode, batch=64)).allocated_bytes > 0


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        (V2, b"version\x12\x012", b"version\x12\x013", "later vramplan"),
        (V2, b"version\x12\x012", b"version\x12\x011", "damaged capture"),
        (V2, b'"shape":[9,16]', b'"shape":[8,16]', "damaged capture"),
        (V2, b"sha256", b"sha255", "damaged capture"),
        (V1, b'"programs"', b'"programz"', "damaged capture"),
        (V1, b'["images"', b'["imagez"', "damaged capture"),
        (V1, b"[[9,16]", b"[[9,-6]", "damaged capture"),
        (V1, b'"Relu"', b'"Relo"', "damaged capture"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(path, old, new, message):
    with pytest.raises(calc.Error, match=message):
        calc.load(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it["weights"]["matrix"].update(shape=[2**40, 2**40]),
        lambda it: it["weights"]["matrix"].update(dtype="float33"),
        lambda it: it["programs"][0]["inputs"][0].update(shape=[1] * 65),
        lambda it: it["programs"][0]["inputs"][0].update(shape=["batch", -4]),
        lambda it: it["programs"][0]["inputs"][0].update(shape=["nowhere"]),
        lambda it: it["programs"][0]["formulas"].update(vast={"terms": [["batch"] * 64]}),
    ],
)
def test_impossible_sizes_are_refused_though_the_checksum_holds(change):
    assert recording(edited(V2, lambda it: None))
    with pytest.raises(calc.Error, match="damaged capture"):
        calc.load(edited(V2, change))
