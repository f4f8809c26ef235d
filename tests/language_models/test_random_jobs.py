"""Random settings give an estimate or one error, and the same peak with every block simulated."""

import random
from dataclasses import replace

import pytest

import calc
from calc import Error, Scenario
from calc.runtimes.pytorch import trace
from calc.traces.events import Part
from tests.language_models.configs import CONFIGS, model_of

EITHER = {
    "batch": (2, 3), "precision": ("fp32", "fp16", "bf16", "amp-bf16"), "quantize": ("int8", "int4", "int4-double"),
    "padding": (True, False), "attention": ("eager", "fused"), "tied_embeddings": (True, False), "gpus": (2,),
    "gpu": ("t4", "h100-sxm", "cpu", "gtx-1060"), "cut": ("model.layers.1", "lm_head"), "sequence": (1, 70, 300),
    "allocator": ("pytorch-expandable", "tensorflow"), "torch_version": ("2.4",),
    "task": ("text-classification", "feature-extraction", None, None),
}  # fmt: skip
BY_MODE = {
    "train": {
        "loop": ("trainer", "sft"), "lora": (4,), "checkpointing": ("blocks",), "accumulate": (2,), "ema": (True,),
        "strategy": ("fsdp", "zero1", "zero2", "split", "data-parallel"), "optimizer": ("adam-8bit", "adafactor"),
        "validation_batch": (5,), "freeze": ("model.layers.0",), "dropout": (True,), "loss": ("mse",),
    },
    "infer": {
        "generate": (1, 2, 50), "context": (1, 400), "last_logits": (True,), "kv_cache": (True, False),
        "forget_no_grad": (True,), "strategy": ("data-parallel",), "loop": ("vllm",),
    },
}  # fmt: skip


def random_job(chance, sees):
    while True:
        mode = chance.choice([*BY_MODE])
        chosen = {
            name: chance.choice(values) for name, values in (EITHER | BY_MODE[mode]).items() if chance.random() < 0.3
        }
        try:
            return Scenario(mode=mode, image=(200, 300) if sees and chance.random() < 0.7 else None, **chosen)
        except Error:
            continue


def deeper(config):
    """Enough for repeated blocks to be left out."""
    parts = {key: deeper(config[key]) for key in ("text_config", "vision_config") if key in config}
    return (
        config
        | parts
        | {"num_hidden_layers": 9, "depth": 6, "layer_types": None, "hybrid_override_pattern": "ME" * 6 + "*-"}
    )


def most_requested(network, job):
    return [each.requests(lambda _: 0).most_requested for each in trace(network, job).devices]


@pytest.mark.parametrize("family", CONFIGS)
def test_any_job_gets_an_estimate_or_an_error(family):
    chance, model, answered = random.Random(family), model_of(deeper(CONFIGS[family])), 0
    for job in (random_job(chance, model.takes_images) for _ in range(10)):
        try:
            result = calc.estimate(model, job)
        except Error:
            continue
        answered += 1
        assert sum(result.parts.values()) == result.process_bytes <= result.high_bytes, job
        assert result.parts[Part.WEIGHTS] and result.activations and result.weights and result.timeline, job
        if not job.serving:
            network = model.network(result.scenario)
            assert most_requested(network, result.scenario) == most_requested(
                replace(network, repeated_blocks=None), result.scenario
            ), job
    assert answered > 2
