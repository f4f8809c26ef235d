"""Whole jobs, with each option and with several at once, against real PyTorch on the test double."""

from functools import cache, partial

import pytest

import calc
from tests import drycuda
from tests.pytorch_sim.export import export
from tests.pytorch_sim.models import ConvNet, Decoder, edited
from tests.pytorch_sim.real import carry_out, in_fresh_process

pytestmark = pytest.mark.frameworks

TRAIN = {"mode": "train"}
# name: (the model that is exported, the scenario, and the model that runs where that is another)
JOBS = {
    "inference": (ConvNet, {}),
    "inference without no_grad": (ConvNet, {"forget_no_grad": True}),
    "decoder inference under autocast": (Decoder, {"precision": "amp-fp16"}),
    "training": (ConvNet, TRAIN),
    "training in bf16": (ConvNet, TRAIN | {"precision": "bf16"}),
    **{
        optimizer: (Decoder, TRAIN | {"optimizer": optimizer, "batch": 1})
        for optimizer in ("sgd", "sgd-momentum", "adam", "adamw-fused", "rmsprop", "adagrad", "adafactor")
    },
    "no loss": (Decoder, TRAIN | {"loss": "none"}),
    "accumulation": (Decoder, TRAIN | {"accumulate": 6, "batch": 4}),
    "freezing": (ConvNet, TRAIN | {"freeze": "blocks.1"}),
    "cutting": (ConvNet, TRAIN | {"cut": "stem", "loss": "mse"}),
    "lora": (Decoder, TRAIN | {"lora": 16}),
    "lora beside bf16 weights": (Decoder, TRAIN | {"lora": 16, "precision": "bf16"}),
    "checkpointing a CNN": (ConvNet, TRAIN | {"checkpointing": "blocks"}),
    "checkpointing a decoder": (Decoder, TRAIN | {"checkpointing": "blocks", "loss": "none"}),
    "ema": (Decoder, TRAIN | {"ema": True, "batch": 2}),
    "validation": (ConvNet, TRAIN | {"validation_batch": 256, "batch": 8}),
    "expandable segments": (Decoder, TRAIN | {"allocator": "pytorch-expandable"}),
    **{
        strategy: (Decoder, TRAIN | {"strategy": strategy, "gpus": 2, "batch": 4})
        for strategy in ("ddp", "data-parallel", "zero1", "zero2", "fsdp")
    },
    "lora, checkpointing and autocast": (
        Decoder,
        TRAIN | {"lora": 8, "checkpointing": "blocks", "precision": "amp-bf16"},
    ),
    "freezing, accumulation and ema": (ConvNet, TRAIN | {"freeze": "stem", "accumulate": 2, "ema": True}),
    "checkpointing, autocast and ddp": (
        ConvNet,
        TRAIN | {"checkpointing": "blocks", "precision": "amp-fp16", "strategy": "ddp", "gpus": 4},
    ),
    "fsdp, checkpointing and accumulation": (
        Decoder,
        TRAIN | {"strategy": "fsdp", "gpus": 4, "checkpointing": "blocks", "accumulate": 2, "batch": 4},
    ),
    "overruled to eager attention": (Decoder, TRAIN | {"attention": "eager"}, partial(Decoder, fused=False)),
    "overruled to fused attention": (partial(Decoder, fused=False), TRAIN | {"attention": "fused"}, Decoder),
    "overruled to no dropout": (Decoder, TRAIN | {"dropout": False}, partial(Decoder, dropout=0.0)),
    "overruled to untied": (Decoder, TRAIN | {"tied_embeddings": False, "batch": 2}, partial(Decoder, tied=False)),
}


def scenario_of(name):
    return calc.Scenario(**{"batch": 32, "gpu": "a100-80gb", "calibration": "none"} | JOBS[name][1])


def measure(name):
    exported, _, *instead = JOBS[name]
    model = (instead or [exported])[0]()
    return carry_out(edited(model, scenario_of(name)), model.examples, scenario_of(name), list(model.blocks))


def measure_all():
    return {name: in_fresh_process(measure, name) for name in JOBS}


@pytest.fixture(scope="module")
def measured():
    return drycuda.call(measure_all, cards=["a100", "a100"])


@cache
def loaded(build, exporter):
    model = build()
    return calc.load(export(model, model.examples, exporter))


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("name", JOBS)
def test_both_peaks_are_pytorchs(name, exporter, measured):
    estimate = calc.estimate(loaded(JOBS[name][0], exporter), scenario_of(name))
    assert estimate.allocated_bytes == pytest.approx(measured[name].allocated_bytes, rel=0.03)
    assert estimate.reserved_bytes == pytest.approx(measured[name].reserved_bytes, rel=0.03)
