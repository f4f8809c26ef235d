"""A vLLM server, and the advice about language models."""

from dataclasses import replace
from functools import cache

import pytest

import calc
from calc import Scenario, advice
from calc.core.units import GIB
from calc.graph import example

model = cache(example)
OLDER = {"loop": "vllm", "vllm_version": "0.19"}  # what the published logs are of


def served(name="llama3_1_8b", **settings):
    return calc.estimate(model(name), Scenario(**OLDER | {"gpu": "h100-sxm", "context": 8192} | settings))


# From the logs of H100 servers at a fraction of 0.95, as llm-d published them.
@pytest.mark.parametrize(
    ("name", "settings", "tokens"),
    [
        ("llama3_1_8b", {}, 476_016),
        ("llama3_1_8b", {"kv_precision": "fp8"}, 952_032),
        ("llama3_1_8b", {"gpus": 4}, 2_209_792),
        ("llama3_1_8b", {"quantize": "gptq-int4"}, 554_704),
        ("llama3_3_70b", {"quantize": "fp8", "gpus": 2}, 244_304),
        ("qwen3_30b_a3b", {}, 168_288),
        ("gemma3_27b", {}, 36_560),
    ],
)
def test_the_cache_is_as_published(name, settings, tokens):
    result = served(name, memory_fraction=0.95, **settings)
    assert result.cache_tokens == pytest.approx(tokens, rel=0.005)
    assert result.server.low_cache_tokens <= tokens <= result.server.high_cache_tokens
    assert sum(result.parts.values()) == result.process_bytes <= result.capacity_bytes
    assert max(sum(point.parts.values()) for point in result.timeline) == result.allocated_bytes


def test_a_server_that_was_published_as_failing_is_not_said_to_fit():
    verdicts = [served("gpt_oss_20b", gpus=2, memory_fraction=fraction).verdict for fraction in (0.9, 0.95)]
    assert verdicts == ["fits", "tight"]


def test_it_fits_while_the_cache_holds_the_requests():
    server = served().server
    assert server.requests == server.cache_tokens // 8192 == calc.largest_batch(model("llama3_1_8b"), served().scenario)
    roomy = server.low_cache_tokens // 1024
    batches = (roomy, roomy + 1, server.cache_tokens // 1024 + 1)
    assert [served(context=1024, batch=batch).verdict for batch in batches] == ["fits", "tight", "does not fit"]


def test_a_server_that_does_not_start_says_with_which_context_it_would():
    result = served(gpu="rtx-4090", context=None)
    longest = result.server.longest_context
    assert (result.scenario.context, result.server.starts) == (131_072, False)
    assert f"The longest context is {longest:,} tokens" in advice.verdict_sentence(result)
    assert [served(gpu="rtx-4090", context=longest + more).fits for more in (0, 1)] == [True, False]
    assert advice.limit(model("llama3_1_8b"), result.scenario, "context").largest == longest


def test_sliding_layers_leave_room_that_the_count_of_tokens_does_not_show():
    result = served("gemma3_27b", context=131_072, memory_fraction=0.95)
    assert result.cache_tokens < 131_072
    assert (result.server.requests, result.verdict) == (1, "tight")
    assert f"But the cache may hold only {result.server.low_cache_tokens:,}." in advice.verdict_sentence(result)


def test_a_server_that_may_outgrow_its_card_says_so():
    result = served(memory_fraction=0.98)
    assert result.verdict == "tight"
    assert "But it may take up to" in advice.verdict_sentence(result)


def test_it_does_not_start_where_its_share_is_not_free():
    result = served(occupied="20GB")
    assert not result.fits
    assert "more than the 59.2 GiB that is free" in advice.verdict_sentence(result)
    best = advice.remedies(model("llama3_1_8b"), result.scenario).ranked[0]
    assert best.fits
    assert "--gpu-memory-utilization 0.7" in best.code


@pytest.mark.parametrize("gpu", ["rtx-4060", "rtx-3060"])
def test_a_server_whose_graphs_may_overflow_a_small_card_is_offered_a_lower_share(gpu):
    job = Scenario(**OLDER, context=8192, gpu=gpu)
    assert calc.estimate(model("qwen3_0_6b"), job).verdict == "tight"
    best = advice.remedies(model("qwen3_0_6b"), job).ranked[0]
    assert best.verdict == "fits"
    assert best.scenario == replace(job, memory_fraction=best.scenario.memory_fraction)
    assert 0.75 < best.scenario.memory_fraction < 0.9


@pytest.mark.parametrize(("name", "one_card"), [("qwen3_8b", True), ("qwen3_32b", False)])
def test_a_share_that_overflows_a_small_card_does_not_hide_what_fits(name, one_card):
    best = advice.remedies(model(name), Scenario(**OLDER, gpu="rtx-4070")).ranked[0]
    assert calc.estimate(model(name), best.scenario).fits
    assert (best.scenario.gpus == 1) == one_card


@pytest.mark.parametrize("budget", ["6GB", "12GB"])
def test_a_printed_command_keeps_to_a_budget_on_a_larger_card(budget):
    job = Scenario(loop="vllm", context=32768, gpu="rtx-4090", budget=budget)
    fitting = [each for each in advice.remedies(model("qwen3_0_6b"), job).ranked if each.fits]
    assert fitting
    for remedy in fitting:
        notes = calc.estimate(model("qwen3_0_6b"), remedy.scenario).notes
        flag = next(note.text for note in notes if note.setting == "budget").partition("with ")[2].rstrip(".")
        assert flag.startswith("--gpu-memory-utilization") and flag in remedy.code
        assert "of the card" not in remedy.title


def test_a_budget_is_kept_and_no_card_means_no_verdict():
    assert served(budget="40GB").process_bytes < 40 * GIB
    alone = served(gpu=None)
    assert (alone.cache_tokens, alone.verdict, alone.parts["kv_cache"]) == (None, None, GIB)
    assert calc.estimate(model("llama3_1_8b")).cache_tokens is None


def test_remedies_name_the_fewest_gpus_and_an_fp8_cache():
    def fitting(name, **settings):
        job = Scenario(loop="vllm", gpu="a100-80gb", **settings)
        return [each.code for each in advice.remedies(model(name), job).ranked if each.fits]

    assert 'vllm serve "$MODEL" --max-model-len 8192 --tensor-parallel-size 2' in fitting("llama3_3_70b", context=8192)
    assert 'vllm serve "$MODEL" --kv-cache-dtype fp8' in fitting("llama3_1_8b", batch=6)


def test_fine_tuning_on_one_small_card_is_offered_qlora():
    job = Scenario(mode="train", loop="trainer", sequence=512, gpu="rtx-3060")
    remedy, *others = advice.remedies(model("mistral_7b"), job).ranked
    assert (remedy.fits, remedy.scenario.gpus) == (True, 1)
    assert any(each.fits and each.scenario.gpus > 1 for each in others)
    assert (remedy.scenario.lora, remedy.scenario.quantize) == (16, "int4-double")
    assert "bnb_4bit_use_double_quant=True" in remedy.code


def test_the_longest_sequence_stops_at_the_models_positions():
    job = Scenario(generate=960, gpu="h200")
    found = advice.limit(model("qwen3_0_6b"), job, "sequence")
    assert (found.largest, found.bound_by) == (40_000, "model")
    small = replace(job, gpu=None, budget=3 * GIB)
    longest = advice.limit(model("qwen3_0_6b"), small, "sequence").largest
    assert [calc.estimate(model("qwen3_0_6b"), replace(small, sequence=longest + n)).fits for n in (0, 1)] == [
        True,
        False,
    ]


def test_logits_for_every_position_are_the_first_thing_to_drop():
    job = Scenario(batch=8, sequence=8192, kv_cache=True, gpu="t4")
    best = advice.remedies(model("smollm2_135m"), job).ranked[0]
    assert best.scenario.last_logits
    assert best.fits


def test_explain_tells_what_would_start_the_loaded_model():
    message = (
        "ValueError: To serve at least one request with the models's max seq len (65536), "
        "(8.00 GiB KV cache is needed, which is larger than the available KV cache memory (5.52 GiB)."
    )
    diagnosis = advice.explain(message, model("llama3_1_8b"), Scenario(mode="train", gpu="rtx-4090"))
    assert diagnosis.accounted_for
    assert "To serve 65,536 tokens" in diagnosis.notes[0].text
    assert any("--max-model-len 65536 --kv-cache-dtype fp8" in line for line in diagnosis.advice)
    assert advice.explain(message, model("llama3_1_8b"), Scenario(gpu="h100-sxm")).accounted_for is False


def test_a_model_without_a_state_is_not_told_to_lower_its_requests():
    result = calc.estimate(calc.load("qwen3_8b"), Scenario(loop="vllm", gpu="l4", context=8192, occupied="3GB"))
    assert result.verdict == "tight" and "may hold only" in advice.report(["qwen3_8b"], result)
