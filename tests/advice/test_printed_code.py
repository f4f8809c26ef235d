"""Every remedy's code is run as printed, by the real libraries on the CUDA test double."""

import re

import pytest

from calc import Scenario, advice
from calc.advice.changes import CHANGES, filled
from calc.graph import mlp
from tests import drycuda
from tests.advice.graphs import with_layer_named

JOB = {"mode": "train", "batch": 2, "accumulate": 2, "image": (32, 48), "sequence": 2, "context": 64, "lora": 4}
PRINTED = sorted(
    {
        (framework, filled(code, Scenario(**JOB, validation_batch=2, precision=precision)))
        for change in CHANGES
        for framework, code in change.code.items()
        for precision in ("fp16", "bf16", *([] if "{dtype}" in code else [None]))
    }
)


def users_variables(framework, code, folder):
    """What the lines take from the program that they are pasted into. Of the libraries, only `torch` is among them."""
    import onnx
    import tokenizers
    import torch
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    text = {"tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words), "texts": ["a a a"]}
    if framework == "onnxruntime":
        return text | {"model": onnx.load_from_string(with_layer_named("w")), "path": with_layer_named("w")}
    if framework == "tensorflow":
        return text
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).cuda()
    inputs = targets = torch.ones(4, 64, device="cuda", requires_grad=True)
    if "use_cache" in code:
        model, inputs = transformers.AutoModel.from_pretrained(folder), torch.zeros(1, 4, dtype=torch.long)
    return text | {
        "torch": torch, "model": model, "name": folder, "criterion": torch.nn.MSELoss(), "inputs": inputs,
        "targets": targets, "validation_set": [inputs], "x": inputs, "block": next(model.children()),
        "blocks": list(model.children()), "early_layers": next(model.children()),
        **dict.fromkeys(("query", "key", "value"), torch.ones(1, 2, 4, 8, device="cuda")),
    }  # fmt: skip


def run_all(printed, folder):
    """The error of each piece of code that fails, and the type that each 4-bit model computes in."""
    import os

    import torch

    failures, computes_in = {}, {}

    def run(code, variables):
        try:
            exec(code, variables)
        except Exception as error:
            failures[code] = repr(error)

    # These come first, since importing another library can bring in a submodule that `import torch` does not.
    for _, code in printed:
        for name in re.findall(r"(?<!from )\btorch(?:\.\w+)+", code):
            run(name, {"torch": torch})

    os.environ |= {"KERAS_BACKEND": "torch", "KERAS_HOME": folder, "HF_HUB_OFFLINE": "1"}
    import transformers
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=1)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(folder)
    for framework, code in printed:
        variables = users_variables(framework, code, folder)
        run(code, variables)
        if "4bit" in code and code not in failures:
            computes_in[code] = str(variables["model"].layers[0].mlp.up_proj.compute_dtype)
    return failures, computes_in


def test_every_line_runs(tmp_path):
    failures, computes_in = drycuda.call(run_all, PRINTED, str(tmp_path))
    assert failures == {}
    assert sorted(computes_in.values()) == ["torch.bfloat16", "torch.float16", "torch.float16"]


def test_libraries_parts_are_imported_by_name():
    """`import onnxruntime` does not bring `onnxruntime.transformers`, though an earlier line's import might have."""
    assert {name for _, code in PRINTED for name in re.findall(r"^import (.+)", code, re.MULTILINE)} == {"keras", "os"}


@pytest.mark.parametrize(("precision", "half"), [(None, "float16"), ("fp16", "float16"), ("bf16", "bfloat16")])
def test_4_bit_layers_are_told_to_compute_in_the_jobs_half_type(precision, half):
    ranked = advice.remedies(mlp("8192,8192,8192,10"), Scenario(precision=precision, gpu="a10")).ranked
    (code,) = (remedy.code for remedy in ranked if remedy.scenario.quantize == "int4")
    assert f"bnb_4bit_compute_dtype=torch.{half})" in code
