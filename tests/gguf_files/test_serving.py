"""llama.cpp and Ollama, against llama-server's runs on an H200."""

import csv
import json
from dataclasses import replace
from functools import cache

import pytest

import calc
from calc import Error, Scenario, advice, tables
from calc.core.bundled import DATA
from calc.core.units import MIB
from calc.scenario import SETTINGS
from calc.sources.gguf.mixes import in_mix
from tests.gguf_files.files import header

RUNS = [*csv.DictReader((DATA / "measured/h200/llamacpp.csv").read_text().splitlines())]
DENSE, EXPERTS = "qwen2_5_14b-Q4_K_M", "qwen3_30b_a3b-Q4_K_M"


@cache
def model(name):
    return calc.load(header(name), name)


def estimate(name, **settings):
    return calc.estimate(model(name), Scenario(**settings))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["model"])
def test_a_real_run(run):
    settings = {name: value for name, value in run.items() if value and name in SETTINGS}
    result = estimate(run["model"], gpu="h200", budget=int(run["free_mib"] or 0) * MIB or None, **settings)
    assert result.server.context == pytest.approx(int(run["chosen_context"]), abs=256)
    assert result.server.gpu_layers == int(run["chosen_layers"])
    assert result.process_bytes / MIB == pytest.approx(int(run["process_mib"]), rel=0.02)
    if not run["free_mib"]:
        assert result.parts["weights"] / MIB == pytest.approx(float(run["model_mib"]), abs=0.1)
        assert result.parts["kv_cache"] / MIB == pytest.approx(float(run["cache_mib"]), abs=0.1)
        assert result.high_bytes >= int(run["process_mib"]) * MIB


@pytest.mark.parametrize("name", sorted({run["model"] for run in RUNS} | {"llama3_1_70b-Q4_K_M"}))
def test_a_stock_mix_is_what_llama_quantize_wrote(name):
    (family, mix), stored = name.split("-"), model(name).structure
    assert in_mix(stored, mix.lower()).tensors == stored.tensors
    if family in calc.graph.gallery_names():
        guessed = calc.estimate(calc.load(family), Scenario(quantize=mix, context=8192))
        assert guessed.parts == pytest.approx(estimate(name, context=8192).parts, rel=1e-3)
        assert any(note.guess and note.setting == "quantize" for note in guessed.notes)


def test_fits_means_all_on_the_card_at_the_context_asked():
    spilled = estimate(DENSE, gpu="rtx-3060", context="16K")
    assert (spilled.verdict, spilled.server.starts) == ("does not fit", True)
    assert f"leaves {49 - spilled.server.gpu_layers} of 49 layers on the CPU" in advice.verdict_sentence(spilled)
    longest = spilled.server.longest_context
    assert calc.advice.limit(model(DENSE), spilled.scenario, "context").largest == longest
    whole, beyond = (estimate(DENSE, gpu="rtx-3060", context=each) for each in (longest, longest + 1))
    assert (whole.verdict, whole.server.gpu_layers, beyond.fits) == ("fits", 49, False)
    assert spilled.server.host_bytes > whole.server.host_bytes
    faster = estimate(DENSE, gpu="rtx-3060", context="16K", host_bandwidth=200)
    assert spilled.server.tokens_per_second < faster.server.tokens_per_second < whole.server.tokens_per_second
    forced = estimate(DENSE, gpu="rtx-3060", context="64K", gpu_layers=999)
    assert (forced.fits, forced.server.starts, forced.server.tokens_per_second) == (False, False, None)


def test_a_shorter_context_is_all_that_fit_chooses_on_one_card():
    result = calc.estimate(calc.load("gemma3_27b"), Scenario(quantize="q4_0", gpu="24GB"))
    assert result.verdict == "fits" and result.server.gpu_layers == 63 and 4096 < result.server.context < 131072


def test_a_configs_mxfp4_experts_stay_so():
    result = calc.estimate(calc.load("gpt_oss_20b"), Scenario(loop="ollama"))
    assert result.parts["weights"] == pytest.approx(estimate("gpt_oss_20b-MXFP4_MOE").parts["weights"], rel=0.05)


def test_the_tables_say_what_is_where():
    result = estimate(EXPERTS, gpu="rtx-4070", context=8192)
    by_device = {row["module"]: row["bytes"] for row in tables.weight_table(result, 1).rows}
    assert by_device == {"GPU": result.parts["weights"], "CPU": result.server.host_bytes}
    assert max(row.live_bytes for row in result.activations) == result.allocated_bytes
    assert json.loads(json.dumps(result.to_json()))["server"]["cpu_experts"] > 0


def test_remedies_come_mildest_first_with_their_lines():
    ranked = advice.remedies(model(EXPERTS), Scenario(budget="21GiB", context="32K")).ranked
    flags = ["-ngl 999", "-ctk q8_0 -ctv q8_0", "-c 16384", "--n-cpu-moe", "with a file in IQ4_XS"]
    assert len(ranked) == len(flags)
    for remedy, flag in zip(ranked, flags, strict=True):
        assert remedy.code.startswith("llama-server") and flag in remedy.code
        assert calc.estimate(model(EXPERTS), remedy.scenario).verdict == "fits"
    ollama = advice.remedies(model(DENSE), Scenario(loop="ollama", gpu="rtx-3060", context="24K")).ranked
    assert "OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1 ollama serve" in ollama[0].code
    assert "PARAMETER num_gpu" in ollama[-1].code


@pytest.mark.parametrize(("gpu", "context"), [("rtx-4080", 4096), ("rtx-4090", 32_768), ("a100-80gb", 262_144)])
def test_ollama_takes_its_context_from_the_card(gpu, context):
    assert estimate(DENSE, loop="ollama", gpu=gpu).server.context == context


def test_searches_and_sweeps_take_a_gguf():
    job = Scenario(gpu="rtx-4090", context=8192)
    most = calc.largest_batch(model(DENSE), job)
    assert most == calc.estimate(model(DENSE), job).server.requests > 1
    assert not calc.estimate(model(DENSE), replace(job, batch=most + 1)).fits
    for setting in "context", "quantize", "kv_precision", "gpu_layers", "gpus":
        assert all(point.estimate for point in advice.sweep(model(DENSE), job, setting).points)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"mode": "train"}, "under llama.cpp and Ollama alone"),
        ({"loop": "vllm"}, "under llama.cpp and Ollama alone"),
        ({"sequence": 8}, "llama.cpp takes no sequence"),
        ({"precision": "fp16"}, "does not apply under llama.cpp"),
        ({"kv_precision": "q8_0", "attention": "eager"}, "needs flash attention"),
        ({"loop": "ollama", "cpu_experts": 3}, "only where loop is llama.cpp"),
    ],
)
def test_what_does_not_apply_is_refused(settings, complaint):
    with pytest.raises(Error, match=complaint):
        estimate(DENSE, **settings)


def test_ollama_gives_a_hybrid_one_slot():
    hybrid, job = model("qwen3_5_9b-Q4_K_M"), Scenario(loop="ollama", gpu="h200", context=4096)
    assert calc.largest_batch(hybrid, job) == calc.estimate(hybrid, job).server.requests == 1


def test_a_tied_embedding_is_on_both_devices_and_counts_once():
    rows = estimate("llama3_2_1b-Q8_0").weights
    assert {row.module for row in rows} >= {"CPU.token_embd", "GPU.token_embd"}
    assert sum(row.parameters for row in rows) == calc.load("llama3_2_1b").parameters
