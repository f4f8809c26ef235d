"""What a card can run."""

import json
from dataclasses import replace

import pytest

import calc
from calc import Error, Scenario, advice
from calc.advice.fits import _most_tokens
from calc.cli import main
from calc.graph import example


def test_each_way_is_the_mildest_and_its_length_the_longest():
    rows = {row.name: row for row in advice.fits(Scenario(gpu="rtx-3060")).rows}
    chosen = [rows[name] for name in ("qwen3_0_6b", "gemma3_4b", "llama3_1_8b", "llama3_3_70b")]
    assert [row.serving and row.serving.label for row in chosen] == ["as stored", "8-bit", "4-bit", None]
    assert [row.fine_tuning and row.fine_tuning.label for row in chosen] == ["full", "QLoRA", "QLoRA", None]
    model, way = example("llama3_1_8b"), rows["llama3_1_8b"].fine_tuning
    assert calc.estimate(model, way.scenario).verdict == way.verdict == "fits"
    assert calc.estimate(model, replace(way.scenario, sequence=way.longest * 3 // 2)).verdict != "fits"
    assert calc.estimate(model, replace(way.scenario, quantize=None, sequence=1024)).verdict != "fits"


def test_a_card_too_old_for_vllm_generates(capsys):
    with pytest.raises(Error, match="vLLM needs compute capability 7"):
        calc.estimate(example("qwen3_0_6b"), Scenario(loop="vllm", gpu="gtx-1060"))
    assert main(["fits", "--gpu", "gtx-1060", "--json"]) == 0
    smallest = json.loads(capsys.readouterr().out)["rows"][0]
    job = Scenario(**smallest["serving"]["scenario"])
    assert job.generate
    assert calc.estimate(example(smallest["name"]), job).verdict == "fits"


def test_it_needs_a_card_or_a_budget(capsys):
    assert main(["fits"]) == 2
    assert "Set gpu to a card" in capsys.readouterr().err
    assert advice.fits(Scenario(budget="1GB")).sentence == "None of these models fits."


def test_a_desktop_card_leads_with_gguf():
    found = advice.fits(Scenario(gpu="rtx-3050"))
    labels = {row.name: row.gguf and row.gguf.label for row in found.rows}
    wanted = {"qwen3_0_6b": "Q8_0", "qwen3_30b_a3b": "Q4_K_M, experts on CPU", "qwen3_32b": None}
    assert wanted.items() <= labels.items()
    assert [*found.columns][:2] == [*replace(found, desktop=False).columns][1::-1] == ["gguf", "serving"]


@pytest.mark.parametrize("name", ["qwen3_0_6b", "gemma3_4b", "mistral_7b"])
@pytest.mark.parametrize("way", [{}, {"lora": 16}, {"lora": 16, "quantize": "int4-double"}])
def test_no_length_that_is_passed_over_would_have_fitted(name, way):
    model = example(name)
    job = Scenario(mode="train", loop="trainer", checkpointing="blocks", precision="bf16", gpu="a100-80gb", **way)
    beyond = calc.estimate(model, replace(job, sequence=int(_most_tokens(model, job)) + 1))
    assert beyond.allocated_bytes > beyond.capacity_bytes
