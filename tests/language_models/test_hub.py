"""Models by name. huggingface_hub reads its settings as it is imported, so each command has a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import calc
from calc.sources.hub import Address, NotFetched, is_on_the_hub
from tests.language_models.configs import model_of
from tests.language_models.hub import stand_in

_COMMAND = (
    "import sys; from calc.cli import main; status = main(); assert not {'torch', 'transformers'} & {*sys.modules}"
)


def vramplan(variables, folder, *words):
    env = os.environ | variables | {"PYTHONPATH": str(Path(calc.__file__).parents[1])}
    command = [sys.executable, "-c", f"{_COMMAND}; sys.exit(status)", "estimate", *words]
    return subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=60)


def test_an_id_fetches_configs_alone_and_then_works_offline(tmp_path):
    with stand_in(tmp_path / "cache") as (variables, asked):
        online = vramplan(variables, tmp_path, "acme/tiny-llama", "--json")
    assert json.loads(online.stdout)["allocated_bytes"] == calc.estimate(model_of()).allocated_bytes
    assert {Path(path).name for path, _ in asked if "acme" in path} == {"config.json", "hf_quant_config.json"}
    offline = variables | {"HF_HUB_OFFLINE": "1"}
    assert vramplan(offline, tmp_path, "acme/tiny-llama", "--json").stdout == online.stdout
    assert "the Hub can't be reached" in vramplan(offline, tmp_path, "acme/other").stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("meta-llama/Llama-3.1-8B", ("is gated", "hf auth login", "choose llama3_1_8b")),
        ("acme/nothing", ("neither a file nor a model on the Hub",)),
        ("acme/tiny-llama@v9", ("names no branch",)),
        ("acme/prying", ("is an adapter for '.'", "not a Hub id")),
        ("acme/empty", ("has no config.json", "the model that it was made from")),
        pytest.param("acme/hanging", ("no answer from the Hub in 11 s",), marks=pytest.mark.slow),
    ],
)
def test_a_refusal_is_one_line_with_the_remedy(tmp_path, name, words):
    with stand_in(tmp_path / "cache") as (variables, _):
        result = vramplan(variables, tmp_path, name)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert all(each in line for each in words)


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("https://huggingface.co/Qwen/Qwen3-8B", ("Qwen/Qwen3-8B", None, "")),
        (" hf.co/Qwen/Qwen3-8B/?library=vllm#usage", ("Qwen/Qwen3-8B", None, "")),
        ("https://huggingface.co/gpt2/tree/main", ("gpt2", "main", "")),
        ("https://huggingface.co/a/b/blob/refs%2Fpr%2F3/llm/config.json", ("a/b", "refs/pr/3", "llm/config.json")),
        ("a/b@refs/pr/3", ("a/b", "refs/pr/3", "")),
        ("https://example.org/a/b", None),
        ("https://huggingface.co/datasets/a/b", None),
        ("https://huggingface.co/a/b/tree/main/../..", None),
    ],
)
def test_an_address_is_read_as_it_is_pasted(typed, address):
    assert Address.parse(typed) == (address and Address(*address))


def test_a_revision_an_adapter_and_a_checkpoints_headers(tmp_path):
    with stand_in(tmp_path / "cache") as (variables, asked):
        deep, adapter, awq = (
            json.loads(vramplan(variables, tmp_path, *words, "--json").stdout)
            for words in (
                ["https://huggingface.co/acme/tiny-llama/blob/deep/config.json"],
                ["acme/adapter", "--mode", "train"],
                ["acme/awq", "--loop", "vllm"],
            )
        )
    assert deep["allocated_bytes"] == calc.estimate(model_of(num_hidden_layers=4)).allocated_bytes
    assert (adapter["scenario"]["lora"], adapter["scenario"]["lora_targets"]) == (4, "q_proj")
    assert any("its tensors' headers" in note["text"] for note in awq["notes"])
    assert {span for path, span in asked if path.endswith(".safetensors")} == {"bytes=0-131071"}


def test_what_could_be_a_path_never_goes_to_the_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    monkeypatch.setattr("calc.graph.loading.Repository", lambda name, _: pytest.fail(f"{name} was fetched"))
    for name in ("runs/last", "out/model.onnx", "out/config.json", "a/b/c", "./a/b", "/a/b", "llama", "../b", "~/b"):
        with pytest.raises(calc.Error, match="There is no file"):
            calc.load(name)
    with pytest.raises(calc.Error, match="There is no file"):
        calc.load(Path("acme/tiny-llama"))
    assert is_on_the_hub("Qwen/Qwen2.5-0.5B")


def test_a_real_config_from_the_hub():
    try:
        model = calc.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    except NotFetched as error:
        pytest.skip(str(error))
    assert sum(row.parameters for row in calc.estimate(model).weights) == 134_515_008
