"""What a quantised checkpoint puts on the card: by its method's rules, by its headers, and by its loader."""

import json

import pytest

import calc
from calc import Error, Scenario
from tests.language_models.checkpoints import packed_mlps, safetensors
from tests.language_models.configs import CONFIGS, LLAMA, model_of

INT4, NVFP4 = 4 + 20 / 128, 4 + 8 / 16  # bits for each weight
DOWN, OUT = "model.layers.{}.mlp.down_proj.weight", "model.layers.{}.self_attn.o_proj.weight"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def bits(model, **settings):
    rows = calc.estimate(model, Scenario(**{"loop": "vllm", "gpu": "b200"} | settings)).weights
    return {row.name: pytest.approx(8 * row.bytes / row.parameters, abs=0.01) for row in rows if row.parameters}


def compressed(*groups, **more):
    listed = {f"group_{at}": {"targets": targets, "weights": weights} for at, (targets, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": listed, **more}


def folder_with(path, config, files):
    for name, content in (files | {"config.json": config}).items():
        (path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return calc.load(path)


def test_gptqs_dynamic_leaves_modules_out_or_widens_them():
    found = bits(model_of(quantization_config=GPTQ | {"dynamic": {"-:.*attn.*": {}, r"+:.*\.1\.mlp": {"bits": 8}}}))
    assert (found[OUT.format(0)], found[DOWN.format(0)], found[DOWN.format(1)]) == (16, INT4, 8 + 24 / 128)


@pytest.mark.parametrize(
    "name",
    [
        "language_model.model.layers.1.mlp",
        "model.language_model.layers.1.mlp.down_proj",
        "model.layers.1.*",
        "layers.1.mlp",
        "model.layers.1.",
        r"re:language_model\.model\.layers\.(1|7)\.mlp",
    ],
)
def test_a_skip_list_is_understood_in_any_of_its_spellings(name):
    found = bits(model_of(CONFIGS["gemma3"], quantization_config=GPTQ | {"modules_to_not_convert": [name]}))
    assert [found[f"model.language_model.layers.{layer}.mlp.down_proj.weight"] for layer in range(2)] == [INT4, 16]


def test_each_group_of_compressed_tensors_has_its_own_targets():
    groups = [
        (["Linear"], {"num_bits": 4, "type": "float", "group_size": 16}),
        (["re:.*self_attn.*"], {"num_bits": 8, "type": "float"}),
        ([r"re:.*layers\.1\.block_sparse_moe\.experts\.\d+\.w[123]$"], {"num_bits": 4, "group_size": 128}),
    ]
    found = bits(model_of(CONFIGS["mixtral"], quantization_config=compressed(*groups)))
    experts = [found[f"model.layers.{layer}.mlp.experts.gate_up_proj"] for layer in range(2)]
    assert [*experts, found[OUT.format(0)], found["lm_head.weight"]] == [NVFP4, INT4, 8 + 32 / 512, 16]


def test_modelopts_file_beside_the_config_counts(tmp_path):
    layers = {"model.layers.0.mlp.down_proj": {"quant_algo": "W4A16_NVFP4"}, "lm_head": {"quant_algo": "MXFP8"}}
    sidecar = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    model = folder_with(tmp_path, LLAMA, {"hf_quant_config.json": sidecar})
    found = bits(model)
    assert [found[DOWN.format(0)], found[DOWN.format(1)], found["lm_head.weight"]] == [NVFP4, 16, 8.25]
    with pytest.raises(Error, match="transformers can't load ModelOpt"):
        calc.estimate(model)


@pytest.mark.parametrize("method", ["awq", "one-of-tomorrows"])
def test_headers_overrule_the_config(tmp_path, method):
    config = LLAMA | {"quantization_config": GPTQ | {"quant_method": method}}
    found = bits(folder_with(tmp_path, config, {"model.safetensors": safetensors(packed_mlps(0))}))
    assert [found[DOWN.format(0)], found[OUT.format(0)]] == [4 + 20 / 32, 16]


def test_headers_sum_the_experts_and_give_a_type_that_the_config_lacks(tmp_path):
    tensors = {"model.embed_tokens.weight": ("F32", 3000, 512)}
    for name in (
        f"model.layers.0.block_sparse_moe.experts.{each}.{part}" for each in range(4) for part in ("w1", "w3")
    ):
        tensors |= {f"{name}.weight": ("F8_E4M3", 1408, 512), f"{name}.weight_scale": ("U8", 1408, 64)}
    config = CONFIGS["mixtral"] | {"dtype": None, "quantization_config": GPTQ}
    found = bits(folder_with(tmp_path, config, {"model.safetensors": safetensors(tensors)}), loop=None)
    assert [found["model.layers.0.mlp.experts.gate_up_proj"], found["model.embed_tokens.weight"]] == [9, 32]


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1", b"\2\0\0\0\0\0\0\0[]"])
def test_without_readable_headers_the_config_answers_and_says_so(tmp_path, content):
    model = folder_with(tmp_path, LLAMA | {"quantization_config": GPTQ}, {"model.safetensors": content})
    assert bits(model)[OUT.format(0)] == INT4
    assert any("its config alone" in note.text for note in calc.estimate(model).notes)


def test_transformers_decompresses_compressed_tensors():
    model = model_of(quantization_config=compressed((["Linear"], {"num_bits": 4, "group_size": 128})))
    assert [bits(model, loop=loop)[DOWN.format(0)] for loop in ("vllm", None)] == [INT4, 16]


def test_transformers_expands_fp8_before_ada_and_for_trl():
    model = model_of(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert [bits(model, loop=None, gpu=gpu)[DOWN.format(0)] for gpu in ("a10", "l4", "t4")] == [16, 8, 16]
    assert bits(model, mode="train", loop="sft", precision="bf16")[DOWN.format(0)] == 16


def test_an_adapter_that_trains_whole_modules_is_refused(tmp_path):
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "acme/tiny-llama", "modules_to_save": ["lm_head"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(calc.Error, match=r"also trains whole modules \(lm_head\)"):
        calc.load(tmp_path)
