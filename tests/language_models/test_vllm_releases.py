"""What the newest vLLM does differently, what each release refuses, and the flags that each has."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import calc
from calc import Error, Scenario, advice
from calc.core.units import GIB
from calc.graph import example
from calc.runtimes.vllm.releases import RELEASES
from calc.runtimes.vllm.remedies import vllm_serve
from calc.scenario import CHOICES, GGUF_MIXES, VLLM_VERSIONS
from tests.language_models.configs import CONFIGS, LLAMA, model_of

FLAGS = json.loads(Path(__file__).with_name("vllm_flags.json").read_bytes())  # by tests/tools/vllm_flags.py
QWEN2_7B = LLAMA | {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN2_7B |= {
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}
HYBRID = CONFIGS["qwen3_5_text"] | {"num_hidden_layers": 64, "linear_num_value_heads": 64, "linear_key_head_dim": 256}


def served(model, **settings):
    model = example(model) if isinstance(model, str) else model
    return calc.estimate(model, Scenario(**{"loop": "vllm", "context": 4096} | settings))


@pytest.mark.parametrize("version", VLLM_VERSIONS)
def test_every_printed_flag_and_value_is_in_that_releases_source(version):
    job = Scenario(loop="vllm", vllm_version=version, context=9, gpus=2, memory_fraction=0.5, max_num_seqs=8)
    jobs = [replace(job, quantize=each, kv_precision="fp8") for each in CHOICES["quantize"] if each not in GGUF_MIXES]
    jobs += [replace(job, precision=each) for each in ("fp32", "fp16", "bf16")]
    for words in (vllm_serve(each).partition("#")[0].split()[3:] for each in jobs):
        assert len(words) >= 10
        for flag, value in zip(words[::2], words[1::2], strict=True):
            assert flag in FLAGS[version]["flags"]
            assert value in FLAGS[version]["choices"].get(flag, [value])
    assert [*RELEASES] == [*FLAGS] == [*VLLM_VERSIONS]


def test_by_default_it_takes_all_that_is_free_but_a_margin():
    for occupied in (0, 3 * GIB):
        result = served("qwen3_0_6b", gpu="rtx-3060", occupied=occupied)
        assert result.verdict == "fits"
        assert result.capacity_bytes - result.process_bytes == pytest.approx(GIB, rel=0.01)
    short = Scenario(loop="vllm", gpu="rtx-4090")
    assert not any("Give vLLM" in each.title for each in advice.remedies(example("llama3_1_8b"), short).ranked)


def test_the_range_reaches_down_to_a_published_log_of_0_30():
    server = served(model_of(QWEN2_7B), gpu="l4", context=8192, memory_fraction=0.9).server
    assert 40_000 < server.low_cache_tokens <= 53_696 <= server.high_cache_tokens


def test_the_logged_cache_counts_whole_requests():
    new, old = (served("gemma3_27b", gpu="h100-sxm", context=131_072, vllm_version=each) for each in VLLM_VERSIONS)
    assert new.cache_tokens // 131_072 == new.server.requests >= 1
    assert old.cache_tokens < 131_072


@pytest.mark.parametrize(("gpu", "tokens"), [("a100-80gb", "2,048"), ("h200", "8,192"), ("b200", "16,384")])
def test_a_step_grows_with_the_card(gpu, tokens):
    assert any(f"up to {tokens} tokens" in note.text for note in served("qwen3_0_6b", gpu=gpu).notes)


@pytest.mark.parametrize(
    ("name", "settings", "reason", "lifted_by"),
    [
        ("gemma3_4b", {"precision": "fp16"}, "gemma3 is unstable in float16", {"precision": None}),
        (
            "qwen3_0_6b",
            {"precision": "bf16", "gpu": "t4"},
            "bfloat16 needs compute capability 8.0",
            {"precision": None},
        ),
        ("qwen3_0_6b", {"kv_precision": "fp8", "gpu": "t4"}, "an fp8 cache needs", {"kv_precision": None}),
        ("qwen3_0_6b", {"quantize": "int4"}, "0.36 has no bitsandbytes", {"vllm_version": "0.19"}),
        ("qwen3_0_6b", {"gpu": "v100-32gb"}, "0.36 needs compute capability 7.5", {"vllm_version": "0.19"}),
        ("gpt_oss_20b", {"gpu": "t4"}, "mxfp4 needs compute capability 8.0", None),
        ("qwen3_0_6b", {"gpu": "v100-32gb", "quantize": "fp8", "vllm_version": "0.19"}, "fp8 needs", None),
    ],
)
def test_a_server_that_is_refused_does_not_fit_and_says_why(name, settings, reason, lifted_by):
    result = served(name, **{"gpu": "l4"} | settings)
    assert (result.verdict, result.server.starts) == ("does not fit", False)
    assert reason in advice.verdict_sentence(result)
    if lifted_by:
        best = advice.remedies(example(name), result.scenario).ranked[0]
        assert best.fits
        assert best.scenario == replace(result.scenario, **lifted_by)


def test_without_a_card_a_refusal_is_an_error():
    with pytest.raises(Error, match="unstable in float16"):
        served("gemma3_4b", precision="fp16")


def test_gemma_is_served_in_float32_before_ampere():
    old, new = (served("gemma3_4b", gpu=gpu).parts["weights"] for gpu in ("t4", "l4"))
    assert old == pytest.approx(2 * new, rel=0.01)


def test_tensor_parallelism_must_not_cut_a_block():
    model = model_of(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}, head_dim=128)
    assert served(model, gpu="h100-sxm").fits
    assert "704 of model.layers.0.mlp.gate_proj.weight's 1,408" in advice.verdict_sentence(
        served(model, gpu="h100-sxm", gpus=2)
    )


def test_a_hybrid_needs_a_block_for_each_request_of_a_step():
    result = served(model := model_of(HYBRID), gpu="l4")
    assert not result.fits
    assert "each of a step's 256 requests needs one" in advice.verdict_sentence(result)
    best = advice.remedies(model, result.scenario).ranked[0]
    assert best.fits
    assert "--max-num-seqs 128" in best.code
    assert served(model, gpu="l4", vllm_version="v0.19.1").fits


def test_a_tower_and_latent_attention_add_to_the_profiling_pass():
    def profiled(family):
        result = served(model_of(CONFIGS[family]), gpu="l4")
        return result.allocated_bytes - result.parts["weights"] - result.parts["kv_cache"]

    assert profiled("qwen3_vl") > 65536 * (1536 + 2 * 512) * 2 > 4 * profiled("qwen3")
    assert profiled("deepseek_v2") > 65536 * 8 * 256 * 2


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_is_served_and_two_gpus_share_its_weights(family):
    model = model_of(CONFIGS[family])
    one, two = (served(model, gpu="h200", gpus=gpus) for gpus in (1, 2))
    assert one.fits and two.fits
    assert sum(row.parameters for row in one.weights) == pytest.approx(model.parameters, rel=0.005)
    assert 0.5 <= sum(row.parameters for row in two.weights) / model.parameters < 0.65


@pytest.mark.parametrize("version", VLLM_VERSIONS)
@pytest.mark.parametrize("gpu", [None, "rtx-4090"])
def test_on_a_small_budget_the_share_leaves_room_for_the_context(version, gpu):
    result = served("qwen3_0_6b", budget=5 * GIB, gpu=gpu, vllm_version=version)
    assert result.fits
    assert result.process_bytes <= 5 * GIB


@pytest.mark.parametrize("gpu", ["rtx-3060", "v100-16gb"])
def test_beside_a_desktop_small_models_are_served(gpu):
    ways = [row.serving for row in advice.fits(Scenario(gpu=gpu, occupied="600MB")).rows[:2]]
    assert [way.verdict for way in ways] == ["fits", "fits"]
