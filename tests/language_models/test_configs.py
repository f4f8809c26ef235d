"""Reading a config, and what it decides by default."""

import json

import pytest

import calc
from calc import Error, Scenario
from calc.graph import example
from tests.language_models.configs import CONFIGS, LLAMA, model_of


def weight_bytes(model, **settings):
    return sum(row.bytes for row in calc.estimate(model, Scenario(**settings)).weights)


def notes(model, **settings):
    return " ".join(note.text for note in calc.estimate(model, Scenario(**settings)).notes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_its_folder_and_its_bytes_are_one_model(tmp_path, encoding):
    (folder := tmp_path / "my model").mkdir()
    (folder / "config.json").write_text("\n" + json.dumps(LLAMA, indent=2), encoding)
    models = [calc.load(each) for each in (folder, str(folder / "config.json"), (folder / "config.json").read_bytes())]
    assert [model.name for model in models[:2]] == ["my model"] * 2
    assert {calc.estimate(model).allocated_bytes for model in models} == {calc.estimate(model_of()).allocated_bytes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "has no hidden_size. Add it"),
        ({"hidden_size": "512"}, 'hidden_size must be a whole number, not "512"'),
        ({"num_hidden_layers": True}, "must be a whole number, not true"),
        ({"num_hidden_layers": 10**9}, "must be from 1 to 1,024, not 1000000000"),
        ({"vocab_size": -1}, "vocab_size must be from 1 to 16,777,216"),
        ({"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ({"num_attention_heads": 4096}, "at most half of hidden_size"),
        ({"tie_word_embeddings": "yes"}, "must be true or false"),
        ({"dtype": "int3"}, "dtype must be one of bfloat16"),
        ({"layer_types": ["full_attention"]}, "for each of the 2 layers"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types must be"),
        ({"rope_scaling": [2]}, "rope_scaling must be an object"),
        ({"model_type": 3}, "model_type must be a name"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 5}}, "quantised with gptq in 5 bits"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantised with aqlm. From a config alone"),
        ({"quantization_config": {"quant_algo": "INT2_X"}}, "quantised with modelopt as INT2_X"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}}, "no valid pattern"),
    ],
)
def test_a_wrong_value_is_named(changes, message):
    with pytest.raises(Error, match=message):
        model_of(**changes)


@pytest.mark.parametrize("family", CONFIGS)
def test_no_wrong_value_in_any_family_escapes_as_a_traceback(family):
    refused = 0
    for key in CONFIGS[family]:
        for value in (None, 0, 1, [], "x", 1e300):
            try:
                calc.estimate(model_of(CONFIGS[family], **{key: value}), Scenario(sequence=4, calibration="none"))
            except Error:
                refused += 1
    assert refused > len(CONFIGS[family])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"peft_type": "LORA", "r": 8}', "an adapter's config, not a model's. Give its folder"),
        ('{"tokenizer_class": "Qwen2Tokenizer"}', "a tokenizer's file, not a model's. Give the config.json"),
        ('{"do_sample": true}', "a generation config"),
        ('{"model_type": "llama",}', "not valid JSON at line 1, column 2[34]"),
        ("[1, 2]", "has no model_type"),
        ("[" * 100_000, "not valid JSON"),
        ("version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
    ],
    ids=range(7),
)
def test_another_file_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(Error, match=message):
        calc.load(tmp_path)


def test_the_defaults_are_transformers_own():
    result = calc.estimate(model_of(), Scenario(batch=8, sequence=100))
    assert {row.dtype for row in result.weights} == {"bfloat16"}
    assert result.parts["kv_cache"] == 2 * 2 * (8 * 2 * 100 * 64) * 2
    assert calc.estimate(model_of(), Scenario(kv_cache=False)).parts["kv_cache"] == 0
    assert calc.estimate(model_of(), Scenario(mode="train", loop="trainer")).scenario.optimizer == "adamw-fused"
    assert weight_bytes(model_of(dtype=None, torch_dtype="float32")) == 2 * weight_bytes(model_of())


def test_past_its_positions_it_runs_with_a_note():
    assert "more than the 4,096 that the model was made for" in notes(model_of(), sequence=4000, generate=97)
    assert "was made for" not in notes(model_of(), sequence=4000, generate=96)


@pytest.mark.parametrize(
    ("stored", "bytes_each"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5 + 4 / 64),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32),
        ({"quant_method": "fp8"}, 1 + 4 / 512),
        ({"quant_method": "gptq", "bits": 3, "group_size": 64}, 3 / 8 + (2 + 3 / 8) / 64),
    ],
)
@pytest.mark.parametrize("loop", [None, "vllm"])
def test_a_checkpoints_own_quantisation_counts(stored, bytes_each, loop):
    model = model_of(quantization_config=stored | {"ignore": ["re:.*layers\\.1\\..*o_proj$"]})
    sizes = {row.name: row.bytes for row in calc.estimate(model, Scenario(loop=loop, gpu="l4")).weights}
    assert sizes["model.layers.0.self_attn.o_proj.weight"] == 512 * 512 * bytes_each
    assert sizes["model.layers.1.self_attn.o_proj.weight"] == 512 * 512 * 2
    with pytest.raises(Error, match="Add lora"):
        calc.estimate(model, Scenario(mode="train"))
    assert calc.estimate(model, Scenario(mode="train", lora=8)).parts["optimizer"]


def test_mxfp4_is_expanded_to_train_and_the_range_covers_that_in_inference():
    model = example("gpt_oss_20b")
    packed, expanded = weight_bytes(model), weight_bytes(model, mode="train", lora=1)
    assert (packed, expanded) == (pytest.approx(13.8e9, rel=0.01), pytest.approx(41.8e9, rel=0.01))
    assert calc.estimate(model, Scenario(gpu="rtx-4090")).verdict == "tight"


def test_the_range_covers_padding_and_sampling():
    job = {"mode": "train", "loop": "trainer", "batch": 8, "sequence": 4096, "gpu": "a100-80gb"}
    assert (
        calc.estimate(model_of(), Scenario(**job, padding=True)).process_bytes
        <= calc.estimate(model_of(), Scenario(**job)).high_bytes
    )
    assert "sampling with top-p" in notes(model_of(), generate=2, gpu="t4")


def test_a_long_generation_takes_no_more_simulating_than_a_short_one():
    few, many = (calc.estimate(model_of(), Scenario(batch=4, sequence=8, generate=count)) for count in (8, 4000))
    assert few._trace.devices[0].steps == many._trace.devices[0].steps
    assert many.parts["kv_cache"] >= 2 * 2 * (4 * 2 * 4000 * 64) * 2


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("gpt2", {"generate": 5}, "generate needs a language model by its config.json"),
        ("resnet18", {"last_logits": True}, "does not end in a Linear layer with logits for each token"),
        ("qwen3_0_6b", {"allocator": "onnxruntime"}, "ONNX Runtime needs an ONNX file"),
        ("qwen3_0_6b", {"mode": "train", "context": 5}, "this job keeps none"),
        ("qwen3_0_6b", {"mode": "train", "loop": "trainer", "precision": "fp16"}, "can't scale the gradients"),
        ("qwen3_0_6b", {"mode": "train", "lora": 8, "lora_targets": "qproj"}, "Did you mean q_proj"),
        ("resnet18", {"task": "fill-mask"}, "task chooses a head for a transformers config"),
        ("qwen3_0_6b", {"task": "fill-mask"}, "Set task to text-generation or"),
        ("qwen3_0_6b", {"image": 224}, "image doesn't apply"),
        ("qwen3_0_6b", {"loop": "vllm", "gpus": 3}, "Set gpus to one of 1, 2, 4, 8, 16"),
        ("qwen3_0_6b", {"loop": "vllm", "context": 40961}, "beyond the model's 40,960 tokens"),
    ],
)
def test_a_job_that_cannot_run_says_why(model, settings, message):
    with pytest.raises(Error, match=message):
        calc.estimate(example(model), Scenario(**settings))


@pytest.mark.parametrize(("typed", "tokens"), [("32K", 32_768), ("32k", 32_000), (" 1.5 K", 1536), ("1M", 2**20)])
def test_a_length_is_read_as_vllm_reads_it(typed, tokens):
    assert Scenario(context=typed).context == Scenario(sequence=typed).sequence == tokens


def test_sft_has_trls_defaults_until_it_is_told_otherwise():
    job = Scenario(mode="train", loop="sft")
    assert (job.precision, job.checkpoints, job.optimizer_used) == ("amp-bf16", True, "adamw-fused")
    assert not Scenario(mode="train", loop="sft", checkpointing=False).checkpoints
    assert Scenario(mode="train", checkpointing="off") == Scenario(mode="train")


def test_a_classifier_has_no_logits_for_the_vocabulary():
    result = calc.estimate(model_of(num_labels=5), Scenario(mode="train", task="text-classification"))
    shapes = {row.name: row.shape for row in result.weights}
    assert shapes["score.weight"] == (5, 512)
    assert "lm_head.weight" not in shapes


@pytest.mark.parametrize("family", [name for name, each in CONFIGS.items() if "vision_config" in each])
def test_an_image_runs_the_tower_in_the_prompts_pass(family):
    model, job = model_of(CONFIGS[family]), {"sequence": 8, "batch": 2, "gpu": "t4"}
    for more in ({"generate": 4}, {"mode": "train", "loop": "sft", "lora": 4}):
        text, seeing = (calc.estimate(model, Scenario(**job, **more, image=image)) for image in (None, (448, 896)))
        assert seeing.scenario.sequence > 8
        assert seeing.allocated_bytes > text.allocated_bytes
        assert any(row.kind == "EncoderAttention" and row.output_bytes for row in seeing.layers)


def test_an_adapters_folder_is_its_base_with_its_settings(tmp_path):
    for name in ("base", "adapter"):
        (tmp_path / name).mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(LLAMA))
    adapter = {"peft_type": "LORA", "r": 4, "lora_dropout": 0.1, "target_modules": ["v_proj", "q_proj"]}
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(adapter | {"base_model_name_or_path": str(tmp_path / "base")}))
    expected = calc.estimate(model_of(), Scenario(mode="train", lora=4, lora_dropout=0.1, lora_targets="q_proj,v_proj"))
    for source in (file, file.parent):
        assert calc.estimate(calc.load(source), Scenario(mode="train")).to_json() == expected.to_json()
    assert calc.estimate(calc.load(file), Scenario(mode="train", lora=9)).scenario.lora == 9
    file.write_text(json.dumps(adapter | {"base_model_name_or_path": str(file.parent)}))
    with pytest.raises(Error, match="adapter is an adapter for"):
        calc.load(file)
