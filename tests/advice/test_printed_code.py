"""Every remedy's code is run as printed, by the real libraries on the CUDA test double."""

import re

import pytest

from calc import Scenario, advice, estimate
from calc.graph import example, mlp
from calc.runtimes.change import combined_code
from calc.runtimes.pytorch.language_model import TRAINING_PASS
from calc.runtimes.registry import RUNTIMES
from calc.scenario import CHOICES
from tests import drycuda
from tests.advice.graphs import with_layer_named

pytestmark = pytest.mark.frameworks

JOB = {"mode": "train", "batch": 2, "accumulate": 2, "image": (32, 48), "sequence": 2, "context": 64, "lora": 4}
PRECISIONS = (None, "fp16", "bf16")
JOBS_BY_SNIPPET = {
    "training_pass": [JOB | {"accumulate": n, "precision": p} for n in (1, 2) for p in (None, "amp-fp16", "amp-bf16")],
    "inference_pass": [
        *({"kv_cache": cache, "forget_no_grad": no} for cache in (None, False) for no in (False, True)),
        {"last_logits": True},
    ],
    "Loading": [
        {"gpus": 2, "precision": "fp16"},
        JOB | {"lora_targets": "q_proj, v_proj"},
        JOB | {"quantize": "int4-double", "precision": "amp-bf16"},
    ],
    "training_arguments": [
        JOB | {"loop": "trainer", "optimizer": optimizer, "precision": precision, "checkpointing": "blocks"}
        for optimizer, precision in (("adamw", "bf16"), ("adam-8bit", "amp-fp16"), ("adafactor", "fp32"))
    ]
    + [{"mode": "train", "gpus": 2, "strategy": "fsdp", "validation_batch": 2}],
    "new_optimizer": [
        JOB | {"optimizer": optimizer, "gpus": 2, "strategy": strategy}
        for optimizer in CHOICES["optimizer"]
        for strategy in ("ddp", "zero1")
    ],
    "from_pretrained": [
        *({"quantize": bits, "precision": each} for bits in ("int8", "int4") for each in PRECISIONS),
        *({"gpus": 2, "precision": each} for each in PRECISIONS),
        {"gpus": 2, "quantize": "int8"},
    ],
}


GRAPH, LANGUAGE_MODEL = mlp("8,8"), example("qwen3_0_6b")


def jobs_for(code):
    if callable(code.source):
        return JOBS_BY_SNIPPET.get(getattr(code.source, "__name__", type(code.source).__name__), [JOB])
    precisions = PRECISIONS[1:] if "{dtype}" in code.source else PRECISIONS
    return [JOB | {"validation_batch": 2, "precision": each} for each in precisions]


def changes_of(model, **settings):
    """Those that don't apply to the job too."""
    now = estimate(model, Scenario(**settings))
    return list(RUNTIMES[now.scenario.runtime].changes(model, now))


def printed(changes):
    """A language model's training pass is run with its whole program, in tests/language_models."""
    snippets = {change.code for change in changes} - {TRAINING_PASS}
    return {each.written_for(Scenario(**job)) for each in snippets for job in jobs_for(each)}


PRINTED = {name: printed(changes_of(GRAPH, allocator=name)) for name in ("pytorch", "onnxruntime", "tensorflow")}
PRINTED["pytorch"] |= printed(changes_of(LANGUAGE_MODEL) + changes_of(LANGUAGE_MODEL, mode="train", loop="trainer"))


def failures_of(pieces):
    """The error of each piece of code that fails with its variables."""
    failures = {}
    for code, variables in pieces:
        try:
            exec(code, variables)
        except Exception as error:
            failures[code] = repr(error)
    return failures


def pytorch_variables(code, folder):
    """What the lines take from the program that they are pasted into. Of the libraries, only `torch` is among them."""
    import tokenizers
    import torch
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).cuda()
    inputs = targets = torch.ones(4, 64, device="cuda", requires_grad=True)
    if re.search("use_cache|logits_to_keep|checkpointing_enable", code):
        model, inputs = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.zeros(1, 4, dtype=torch.long)
    return {
        "torch": torch, "model": model, "name": folder, "criterion": torch.nn.MSELoss(), "inputs": inputs,
        "targets": targets, "validation_set": [inputs], "x": inputs, "block": next(model.children()),
        "blocks": list(model.children()), "early_layers": next(model.children()),
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words), "texts": ["a a a"],
        **dict.fromkeys(("query", "key", "value"), torch.ones(1, 2, 4, 8, device="cuda")),
    }  # fmt: skip


def run_pytorch_and_keras(folder):
    """The failures, and the type that each 4-bit model computes in."""
    import torch

    # These come first, since importing another library can bring in a submodule that `import torch` does not.
    names = re.findall(r"(?<!from )\btorch(?:\.\w+)+", "\n".join(PRINTED["pytorch"]))
    failures = failures_of((name, {"torch": torch}) for name in names)

    import transformers
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=1)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(folder)
    pieces = {code: pytorch_variables(code, folder) for code in sorted(PRINTED["pytorch"])}
    failures |= failures_of(pieces.items())
    failures |= failures_of((code, {}) for code in sorted(PRINTED["tensorflow"] - PRINTED["pytorch"]))
    quantised = [variables["model"] for code, variables in pieces.items() if "4bit" in code and code not in failures]
    return failures, sorted(
        str(next(each.compute_dtype for each in model.modules() if hasattr(each, "compute_dtype")))
        for model in quantised
    )


def run_onnxruntime():
    import onnx

    file = with_layer_named("w")
    own = PRINTED["onnxruntime"] - PRINTED["pytorch"]
    return failures_of((code, {"model": onnx.load_from_string(file), "path": file}) for code in own)


def test_every_line_for_pytorch_and_keras_runs(tmp_path):
    env = {"KERAS_BACKEND": "torch", "KERAS_HOME": tmp_path, "HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": 0}
    failures, computes_in = drycuda.call(run_pytorch_and_keras, str(tmp_path), env=env)
    assert failures == {}
    assert computes_in == ["torch.bfloat16", "torch.bfloat16", "torch.float16", "torch.float16"]


def test_every_line_for_onnx_runtime_runs():
    """In a process without torch, whose cuDNN it would pick up in place of the double's."""
    assert drycuda.call(run_onnxruntime) == {}


def test_libraries_parts_are_imported_by_name():
    """`import onnxruntime` does not bring `onnxruntime.transformers`, though an earlier line's import might have."""
    everything = "\n".join(code for pieces in PRINTED.values() for code in pieces)
    assert set(re.findall(r"^import (.+)", everything, re.MULTILINE)) == {"keras", "os"}


@pytest.mark.parametrize(("precision", "half"), [(None, "float16"), ("fp16", "float16"), ("bf16", "bfloat16")])
def test_4_bit_layers_are_told_to_compute_in_the_jobs_half_type(precision, half):
    ranked = advice.remedies(mlp("8192,8192,8192,10"), Scenario(precision=precision, gpu="a10")).ranked
    (code,) = (remedy.code for remedy in ranked if remedy.scenario.quantize == "int4")
    assert f"bnb_4bit_compute_dtype=torch.{half})" in code


def test_autocast_and_accumulation_print_one_loop_that_does_both():
    both = Scenario(mode="train", precision="amp-bf16", batch=8, accumulate=8)
    codes = [change.code for change in changes_of(GRAPH) if change.title.startswith(("Use mixed", "Accumulate"))]
    assert combined_code(codes, both) == (
        "for x, y in zip(inputs.split(8), targets.split(8)):\n"
        '    with torch.autocast("cuda", torch.bfloat16):\n'
        "        loss = criterion(model(x), y) / 8\n"
        "    loss.backward()"
    )


def test_combined_code_loads_the_model_then_changes_it_then_runs_it():
    job = Scenario(mode="train", batch=1, accumulate=4, lora=16, optimizer="adafactor")
    titles = ("Use expandable", "Accumulate", "Checkpoint", "Use Adafactor", "Shard the model (", "Train LoRA")
    code = combined_code([each.code for each in changes_of(LANGUAGE_MODEL) if each.title.startswith(titles)], job)
    in_order = ["os.environ", "from_pretrained", "checkpointing_enable", "fully_shard(", "Adafactor(", "backward()"]
    assert sorted(in_order, key=code.index) == in_order
