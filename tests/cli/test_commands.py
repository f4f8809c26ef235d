import csv
import io
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import pytest

import calc
from calc import Scenario, advice
from calc.cli import answers, inputs, main
from calc.core.units import GIB
from calc.graph import mlp
from tests.advice import messages
from tests.advice.graphs import with_layer_named

NET = "784,2048,2048,10"
TOO_LARGE = f"{NET} --mode train --batch 1048576 --gpu t4"
COMMANDS = [
    f"estimate {NET} --gpu t4 --samples 3M",
    f"estimate {NET} resnet18 --image 320 --for 1:batch=8",
    f"plan {TOO_LARGE}",
    "layers bert --mode train",
    "layers resnet18 --depth 2 --top 3",
    "gpus",
    f"gpus {NET}",
    "gpus --allocated 1.9GB --reserved 2.5GB --gpu t4 --budget 4GB",
    f"sweep {NET} --gpu t4",
    f"sweep {NET} precision",
    f"explain --model {NET}",
    "extrapolate image 2160x3840 270x480=4.5GB-1.3GB 540x960=7.8GB-1.8GB",
]


class Run(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def vramplan(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)

    def run(line, *more, stdin=messages.CURRENT):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return Run(main([*shlex.split(line), *more]), *capsys.readouterr())

    return run


@pytest.mark.parametrize("line", COMMANDS)
def test_every_command_prints_json_and_fits_80_columns(vramplan, line):
    text, data = vramplan(line), vramplan(line, "--json")
    assert (text.err, data.err) == ("", "")
    assert text.code == data.code == int(TOO_LARGE in line)
    assert json.loads(data.out)
    assert 40 < max(map(len, text.out.splitlines())) <= 80


def test_json_has_the_estimates_attributes(vramplan):
    printed = json.loads(vramplan(f"estimate {NET} --mode train --batch 32 --gpu t4 --json").out)
    result = calc.estimate(mlp(NET), Scenario(mode="train", batch=32, gpu="t4"))
    for name in ("allocated_bytes", "reserved_bytes", "process_bytes", "high_bytes", "fits", "verdict"):
        assert printed[name] == getattr(result, name)


def test_a_remedy_in_json_can_be_given_back_as_a_scenario(vramplan):
    best = json.loads(vramplan(f"plan {TOO_LARGE} --quick --json").out)["remedies"]["ranked"][0]
    assert calc.estimate(mlp(NET), Scenario(**best["scenario"])).process_bytes == best["process_bytes"]


def test_exit_codes_follow_the_verdict(vramplan):
    need = calc.estimate(mlp(NET), Scenario(gpu="t4")).process_bytes
    for budget, codes in ((4 * need, [0, 0]), (need, [0, 1]), (need // 2, [1, 1])):
        assert [vramplan(f"estimate {NET} --gpu t4 --budget {budget}B {x}").code for x in ("", "--strict")] == codes
    assert vramplan(f"estimate {NET} --strict").code == 2  # with no card it would check nothing


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("estimate", "MODEL"),
        ("estimate missing.onnx", "missing.onnx"),
        ("estimate resnet51", "Did you mean resnet50, resnet18 or"),
        ("estimate .", "folder"),
        (f"estimate {NET} --bach 2", "--batch"),
        (f"estimate {NET} --batch two", "whole number"),
        (f"estimate {NET} --gpu A100", "a100-40gb, a100-80gb"),
        (f"estimate {NET} --image 224", "image"),
        (f"estimate {NET} --shape 1x784", "input=1x3x224x224"),
        (f"estimate {NET} --for 2:batch=1", "from 1 to 1"),
        (f"estimate {NET} --samples 1.234", "3000000"),
        (f"estimate {NET} --json --markdown", "Leave one"),
        (f"layers {NET} --csv wieghts", "Did you mean weights?"),
        (f"layers {NET} --depth 0", "depth"),
        (f"sweep {NET} batch 1..100000+1", "larger steps"),
        (f"sweep {NET} bach", "Did you mean batch?"),
        ("gpus --allocated 2GB", "--reserved"),
        ("gpus --allocated 1GB --reserved 2GB --gpu cpu", "a GPU's figures"),
        ("gpus --batch 8", "no model"),
        ("explain missing.log", "missing.log"),
        ("extrapolate batch 8 2GB", "SIZE=PEAK"),
    ],
)
def test_bad_input_is_one_line(vramplan, line, words):
    run = vramplan(line)
    assert (run.code, run.out, run.err.count("\n")) == (2, "", 1)
    assert words in run.err


def test_a_fault_of_ours_exits_70(vramplan, monkeypatch):
    monkeypatch.setattr(advice, "estimate_beside", lambda *_: 1 / 0)
    run = vramplan(f"estimate {NET}")
    assert (run.code, run.err.count("\n")) == (70, 1)
    assert "ZeroDivisionError" in run.err


def test_values_are_taken_as_people_type_them(vramplan, tmp_path):
    typed = "estimate ResNet-18 --mode Training --image '540 × 960' --optimizer AdamW --gpu 'RTX 4090' --json"
    printed = json.loads(vramplan(typed, "--budget", "7,5 gb").out)
    assert (printed["card"], printed["capacity_bytes"]) == ("RTX 4090", 7.5 * GIB)
    assert printed["scenario"]["image"] == [540, 960]
    (tmp_path / "mon MODÈLE.ONNX").write_bytes(with_layer_named("w"))
    assert vramplan("estimate 'mon MODÈLE.ONNX'").code == 0


def test_values_of_a_sweep():
    assert inputs.values_from("batch", ["1,2", "8..32", "40..48+4"]) == ["1", "2", 8, 16, 32, 40, 44, 48]
    assert inputs.values_from("budget", ["7,5GB,8GB"]) == ["7,5GB", "8GB"]


def test_names_from_a_file_stay_text(vramplan, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    (tmp_path / "model.onnx").write_bytes(with_layer_named("[/red]:fire:\x1b[2J\u202e"))
    for line in ("layers model.onnx", "estimate model.onnx --verbose"):
        out = vramplan(line).out
        assert r"[/red]:fire:\x1b[2J\u202e" in out
        assert "\x1b" not in out
    assert "\x1b" not in vramplan("estimate", "\x1b[2J.onnx").err


def test_a_table_as_csv(vramplan):
    rows = list(csv.DictReader(io.StringIO(vramplan(f"layers {NET} --csv weights").out)))
    assert sum(int(row["parameters"]) for row in rows) == 785 * 2048 + 2049 * 2048 + 2049 * 10


def test_explain_reads_standard_input_a_file_or_its_argument(vramplan, tmp_path):
    (tmp_path / "error.log").write_bytes(messages.SHARED.encode("utf-16"))
    piped = vramplan("explain", stdin=messages.SHARED)
    assert piped.out.startswith("Other processes hold")
    assert vramplan("explain error.log") == vramplan("explain", messages.SHARED) == piped
    assert vramplan("explain", stdin="all is well").code == 2


def test_explain_counts_every_model_in_the_process(vramplan):
    command = "explain --json --for 1:mode=train --batch 32 --model resnet18"
    alone = vramplan(command, stdin=messages.EARLY)
    together = vramplan(f"{command} --model bert_base --sequence 512 --for 2:batch=512", stdin=messages.EARLY)
    assert [json.loads(each.out)["accounted_for"] for each in (alone, together)] == [False, True]


EVERY_FIELD = [
    Scenario(loop="llama.cpp", gpu_layers=0, cpu_experts=2, ubatch=128, host_bandwidth=80),
    Scenario(
        mode="train", batch=2, image=(64, 96), sequence=5, context=0, shapes={"a=b c": (1, 2), "s": ()}, cut="-x 'y'",
        precision="amp-bf16", optimizer="sgd", accumulate=2, checkpointing="blocks", freeze="$(z)\x1b\n;é", lora=4,
        ema=True, validation_batch=3, strategy="fsdp", gpus=2, allocator="pytorch-expandable", gpu="RTX 4090",
        budget=8 * GIB, occupied=12345, calibration="none", batchnorm=False, attention="eager", tied_embeddings=True,
        dropout=False, loss="mse",
    ),
    Scenario(forget_no_grad=True, kv_cache=True, channels_last=True),
    Scenario(quantize="int4", kv_cache=False, torch_version="2.10", last_logits=True),
    Scenario(mode="train", loop="trainer", lora=8, lora_targets="q_proj,v_proj", padding=False, lora_dropout=0.05),
    Scenario(task="text-classification"),
    Scenario(loop="vllm", kv_precision="fp8", memory_fraction=0.85, max_num_seqs=8, vllm_version="0.19"),
    Scenario(generate=9, compile="reduce-overhead", tf32=True, cudnn_benchmark=True),
]  # fmt: skip


def jobs_asked_by(line, vramplan, monkeypatch):
    """The shell itself splits the words."""
    words = subprocess.check_output(["bash", "-c", f'vramplan() {{ printf "%s\\0" "$@"; }}; {line}'], encoding="utf-8")
    asked = []

    def record(model, scenario, beside):
        asked.extend([scenario, *(its for _, its in beside)])
        raise calc.Error("recorded")

    monkeypatch.setattr(advice, "estimate_beside", record)
    assert "recorded" in vramplan("", *words.split("\0")[:-1]).err
    return asked


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
def test_the_copied_command_gives_the_scenario_back_whatever_its_fields(vramplan, monkeypatch):
    assert {name for job in EVERY_FIELD for name in job.settings()} == {field.name for field in fields(Scenario)}
    for job in EVERY_FIELD:
        assert jobs_asked_by(advice.command([NET], job), vramplan, monkeypatch) == [job]
    first, second = EVERY_FIELD[2], Scenario(batch=3, dropout=False, shapes={"x": (1, 2)})
    line = advice.command([NET, NET], first, beside=[(mlp(NET), second)])
    assert jobs_asked_by(line, vramplan, monkeypatch) == [first, second]


def test_the_command_for_powershell():
    line = advice.command(["it's $here.onnx", "8,4"], Scenario(image=(5, 9), budget="8GB"), windows=True)
    assert line == "vramplan estimate 'it''s $here.onnx' '8,4' --image 5x9 --budget '8GiB'"


def test_help_imports_nothing_heavy():
    code = "import sys; from calc.cli import main; main(['--help']); print(*sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", code], encoding="utf-8")
    assert "estimate" in out
    assert not {"streamlit", "pandas", "onnx", "numpy", "pydantic", "torch"} & set(out.split())


def test_the_verdicts_exit_code_survives_a_closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    run = subprocess.run([sys.executable, "-m", "calc.cli", "estimate", NET], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (run.returncode, run.stderr) == (0, b"")


def test_app_starts_the_page_on_loopback_with_the_extra_options(vramplan, monkeypatch):
    started = []
    monkeypatch.setattr(os, "execv", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", lambda words: started.extend(words) or 0)
    assert vramplan("app --server.port 8600").code == 0
    script = str(Path(calc.__file__).resolve().with_name("app.py"))
    assert started[-5:] == ["run", script, "--server.address=127.0.0.1", "--server.port", "8600"]


@pytest.mark.parametrize(("command", "most"), [("estimate", 20), ("plan", 40)])
@pytest.mark.parametrize(
    "job",
    [
        "resnet50 --mode train --batch 256 --gpu t4",
        "bert --mode train --batch 512 --gpu 8GB",
        "llama3_1_8b --loop sft --batch 4 --sequence 2048 --gpu rtx-3060",
    ],
)
def test_an_answer_is_short_and_opens_with_the_verdict_the_batch_and_the_remedy(vramplan, command, most, job):
    out = vramplan(f"{command} {job}").out
    opening = " ".join(out.partition("\n\n")[0].split())
    assert len(out.splitlines()) <= most
    assert re.fullmatch(r"It does not fit: .* (The largest batch is|No batch fits).* The mildest way .*", opening)


def test_guesses_that_find_no_room_are_counted(vramplan, monkeypatch):
    monkeypatch.setitem(answers._LINES, "estimate", 8)
    line = "estimate resnet50 --mode train --gpu 12GB"
    guesses = sum(note["guess"] for note in json.loads(vramplan(line, "--json").out)["notes"])
    out = vramplan(line).out
    assert f"with {guesses - out.count('Guess:')} more guesses" in out


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ("--optimizer sgd", "train"),
        ("--accumulate 4", "train"),
        ("--loss mse", "train"),
        ("--accumulate 1 --checkpointing off", "infer"),
        ("--mode infer --optimizer sgd", "infer"),
    ],
)
def test_a_setting_of_training_means_training(vramplan, flags, mode):
    assert json.loads(vramplan(f"estimate {NET} --json {flags}").out)["scenario"].get("mode", "infer") == mode


def test_help_starts_with_the_card_and_the_mode(vramplan):
    assert re.findall(r"│ (--[a-z]+)", vramplan("estimate --help").out)[:3] == ["--gpu", "--budget", "--mode"]


def test_a_wrong_model_gets_three_names_or_the_command_for_it(vramplan, tmp_path):
    (tmp_path / "train.py").write_text("import torch")
    (tmp_path / "weights.pt").write_bytes(b"\x80\x02 pickled")
    assert re.search(r"Did you mean qwen3_8b, \w+ or \w+\?", vramplan("estimate qwen3_7b").err)
    assert all("vramplan run" in vramplan("estimate", name).err for name in ("train.py", "weights.pt"))
