"""Models by name. huggingface_hub reads its settings as it is imported, so each command has a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import calc
from calc.sources.transformers.hub import NotFetched, is_hub_id
from tests.language_models.configs import model_of
from tests.language_models.hub import stand_in

_COMMAND = (
    "import sys; from calc.cli import main; status = main(); assert not {'torch', 'transformers'} & {*sys.modules}"
)


def vramplan(variables, folder, *words):
    env = os.environ | variables | {"PYTHONPATH": str(Path(calc.__file__).parents[1])}
    command = [sys.executable, "-c", f"{_COMMAND}; sys.exit(status)", "estimate", *words]
    return subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)


def test_an_id_fetches_the_config_alone_and_then_works_offline(tmp_path):
    with stand_in(tmp_path / "cache") as (variables, asked):
        online = vramplan(variables, tmp_path, "acme/tiny-llama", "--json")
    assert json.loads(online.stdout)["allocated_bytes"] == calc.estimate(model_of()).allocated_bytes
    assert {path for path in asked if "acme" in path} == {"/acme/tiny-llama/resolve/main/config.json"}
    offline = variables | {"HF_HUB_OFFLINE": "1"}
    assert vramplan(offline, tmp_path, "acme/tiny-llama", "--json").stdout == online.stdout
    assert "the Hub can't be reached" in vramplan(offline, tmp_path, "acme/other").stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("meta-llama/Llama-3.1-8B", ("is gated", "hf auth login", "choose llama3_1_8b")),
        ("acme/nothing", ("neither a file nor a model on the Hub",)),
        ("acme/adapter", ("has no config.json", "the model that it was made from")),
        ("acme/mamba", ("model_type 'mamba'", "vramplan capture")),
    ],
)
def test_a_refusal_is_one_line_with_the_remedy(tmp_path, name, words):
    with stand_in(tmp_path / "cache") as (variables, _):
        result = vramplan(variables, tmp_path, name)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert all(each in line for each in words)


def test_what_could_be_a_path_never_goes_to_the_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    monkeypatch.setattr("calc.graph.loading.fetch_config", lambda name: pytest.fail(f"{name} was fetched"))
    for name in ("runs/last", "out/model.onnx", "out/config.json", "a/b/c", "./a/b", "/a/b", "llama", "../b", "~/b"):
        with pytest.raises(calc.Error, match="There is no file"):
            calc.load(name)
    with pytest.raises(calc.Error, match="There is no file"):
        calc.load(Path("acme/tiny-llama"))
    assert is_hub_id("Qwen/Qwen2.5-0.5B")


def test_a_real_config_from_the_hub():
    try:
        model = calc.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    except NotFetched as error:
        pytest.skip(str(error))
    assert sum(row.parameters for row in calc.estimate(model).weights) == 134_515_008
