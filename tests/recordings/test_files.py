"""Recordings and memory snapshots, which open without torch."""

import gzip
import json
import pickle
import random
from pathlib import Path

import pytest

import calc
from calc import Error, Scenario, advice
from calc.cli import main
from calc.core.units import MIB

VERSION_1 = Path(__file__).with_name("recording-v1.vramplan")  # of idioms.py's encoder, with {batch}
BARE = Scenario(gpu="t4", calibration="none")
FRAMES = [
    {
        "filename": "/home/user/env/lib/python3.11/site-packages/torch/nn/modules/linear.py",
        "line": 9,
        "name": "forward",
    },
    {"filename": "/home/user/env/lib/python3.11/site-packages/timm/models/vit.py", "line": 70, "name": "forward"},
    {"filename": "/home/user/secret/train.py", "line": 12, "name": "<module>"},
]


def entry(action, address, mib):
    return {"action": action, "addr": address, "size": mib * MIB, "stream": 0, "frames": FRAMES}


def snapshot(history, live=()):
    blocks = [{"size": mib * MIB, "requested_size": mib * MIB, "state": "active_allocated"} for mib in live]
    segment = {"device": 0, "address": 1 << 40, "total_size": sum(live) * MIB, "stream": 0, "blocks": blocks}
    return calc.load(pickle.dumps({"segments": [segment], "device_traces": [history]}), "snapshot.pickle")


def test_version_1_opens_and_answers_for_any_card_and_batch():
    model = calc.load(VERSION_1)
    small, large = (calc.estimate(model, Scenario(gpu="a100-40gb", calibration="none", batch=n)) for n in (4, 16))
    assert small.parts["weights"] >= 5000 * 256 * 4 and small.scenario.training
    assert large.allocated_bytes == pytest.approx(356_769_280, rel=0.02)  # real PyTorch on the test double
    assert large.step_seconds > small.step_seconds and large.timeline and large.activations and large.weights
    assert sum(each.bytes for each in large.holders) == large.allocated_bytes
    found = advice.plan(model, Scenario(gpu="t4", batch=4096), brief=True)
    assert found.remedies.ranked[0].fits and found.remedies.hints and found.limits[0].largest < 4096


def test_a_recording_holds_no_path_and_no_argument():
    text = gzip.decompress(VERSION_1.read_bytes()).decode()
    assert "encoder" not in text and not any(line.startswith("/") for line in json.loads(text)["runs"][0]["lines"])


@pytest.mark.parametrize(("name", "value"), [("precision", "fp16"), ("compile", "default"), ("accumulate", 8)])
def test_a_recorded_job_cant_be_changed(name, value):
    with pytest.raises(Error, match=f"recorded as it ran, so {name}"):
        calc.estimate(calc.load(VERSION_1), Scenario(mode="train", **{name: value}))


def test_a_damaged_or_a_later_recording_gets_a_sentence():
    content, chance = VERSION_1.read_bytes(), random.Random(0)
    for at in chance.sample(range(2000, len(content)), 10):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            with pytest.raises(Error, match="damaged recording"):
                calc.load(damaged)
    text = gzip.decompress(content)
    with pytest.raises(Error, match="damaged recording"):
        calc.load(gzip.compress(text.replace(b'"call":1,', b'"call":999999,')))
    with pytest.raises(Error, match="later vramplan"):
        calc.load(gzip.compress(text.replace(b'recording":1', b'recording":2')))


def test_a_snapshot_names_the_lines_that_hold_its_peak():
    history = [entry("alloc", 1, 100), entry("alloc", 2, 50), entry("free_completed", 1, 100), entry("alloc", 3, 20)]
    result = calc.estimate(snapshot(history), BARE)
    assert result.holders == [("timm/models/vit.py:70, from train.py:12", "activations", 150 * MIB)]
    assert result.verdict == "fits"


def test_emptying_the_cache_lowers_what_is_reserved_later():
    history = [entry("alloc", 1, 100), entry("free_completed", 1, 100), entry("alloc", 2, 200)]
    emptied = [*history[:2], entry("segment_free", 1, 100), history[2]]
    assert [calc.estimate(snapshot(each), BARE).reserved_bytes // MIB for each in (history, emptied)] == [300, 200]


@pytest.mark.parametrize(
    ("history", "mib", "said"),
    [
        ([], 30, "has no history"),
        ([entry("alloc", 1, 10), entry("free_completed", 2, 60)], 100, "history starts after"),
        ([{"action": "oom", "size": 70 * MIB, "stream": 0, "frames": FRAMES}], 100, "ran out of memory"),
    ],
)
def test_a_snapshot_that_lacks_its_peak_says_so(history, mib, said):
    result = calc.estimate(snapshot(history, live=[30]), Scenario(gpu="t4"))
    assert result.allocated_bytes == mib * MIB and any(note.guess and said in note.text for note in result.notes)
    assert result.high_bytes > result.process_bytes + mib * MIB


def test_a_snapshot_cant_run_code(tmp_path, capsys):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "bad.pickle").write_bytes(pickle.dumps({"segments": Touching()}))
    assert main(["estimate", str(tmp_path / "bad.pickle")]) == 2
    assert "more than plain data" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_recording_has_an_epoch_only_with_its_batch_and_never_a_data_set(tmp_path, capsys):
    assert main(["estimate", str(VERSION_1), "--gpu", "t4", "--samples", "1000", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).keys() & {"epoch", "dataset"} == {"epoch"}
    with pytest.raises(Error, match="inputs"):
        advice.dataset_memory(calc.load(VERSION_1), Scenario(), 1000)
    (tmp_path / "snapshot.pickle").write_bytes(
        pickle.dumps({"segments": [], "device_traces": [[entry("alloc", 0, 8)]]})
    )
    assert main(["estimate", str(tmp_path / "snapshot.pickle"), "--gpu", "t4", "--price", "1"]) == 2
    assert "{batch}" in capsys.readouterr().err
