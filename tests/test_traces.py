"""A trace that was stretched, shared between cards or cut short says what the plain one would."""

import gc
import weakref
from dataclasses import replace
from functools import cache

import pytest

import calc
from calc.allocators.replay import replay
from calc.core.dtypes import FLOAT32
from calc.devices import Correction, cards
from calc.devices.hardware import Hardware
from calc.engine.evaluation import workspace_sizes
from calc.graph import example
from calc.network.builder import Builder, draft_of, shapes_of
from calc.network.network import finish
from calc.network.shapes import Sizes
from calc.runtimes import pytorch
from calc.runtimes.pytorch.strategies.single import Strategy
from tests.traces import readable, recorded, trace_of

TRAIN = {"mode": "train"}
JOBS = [
    {"kv_cache": True, "precision": "amp-fp16"},
    {"quantize": "int4", "precision": "fp16"},
    TRAIN | {"precision": "amp-bf16", "accumulate": 2},
    TRAIN | {"lora": 4, "checkpointing": "blocks"},
    TRAIN | {"optimizer": "adafactor", "ema": True, "validation_batch": 5},
    TRAIN | {"strategy": "fsdp", "gpus": 4, "checkpointing": "blocks"},
]
SIZE_OF = workspace_sizes(None, Correction("planted", workspace=lambda convolution: 3_000_000))
loaded = cache(example)


def spelt_out(trace):
    """Buffers are numbered as they first appear, so that the two lists say which each free is of."""
    numbers = {}
    return [
        (numbers.setdefault(buffer, len(numbers)), buffer.size, buffer.part, buffer.stream, allocates, moment)
        for buffer, allocates, moment in readable(trace.devices[0].requests(SIZE_OF), trace.layer_names)
    ]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: "-".join(map(str, job.values())))
@pytest.mark.parametrize("name", ["smollm2_135m", "gpt2", "vit_b_16"])
def test_an_abridged_network_gives_the_whole_ones_events_and_tables(name, job):
    scenario = calc.Scenario(batch=3, **job)
    network = loaded(name).network(scenario)
    short, whole = pytorch.trace(network, scenario), pytorch.trace(replace(network, repeated_blocks=None), scenario)
    assert 2 * len(short.devices[0].buffers.sizes) < len(whole.devices[0].buffers.sizes)
    assert spelt_out(short) == spelt_out(whole)
    assert (short.layers(), short.weights(), short.notes) == (whole.layers(), whole.weights(), whole.notes)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("gemma3_27b", {"lora": 4, "checkpointing": "blocks", "sequence": 2048}),  # shared masks and tables
        ("gemma3_27b", {"sequence": 64}),
        ("llama3_1_8b", {"freeze": "model.layers.15"}),
    ],
)
def test_blocks_repeat_around_what_only_one_of_them_does(name, job):
    scenario = calc.Scenario(mode="train", **job)
    network = loaded(name).network(scenario)
    short, whole = pytorch.trace(network, scenario), pytorch.trace(replace(network, repeated_blocks=None), scenario)
    assert len(short.devices[0].buffers.sizes) < 0.3 * len(whole.devices[0].buffers.sizes)
    assert spelt_out(short) == spelt_out(whole)


@pytest.mark.parametrize("odd_one", [1, 4, 8])
def test_blocks_that_are_alike_by_chance_repeat_at_that_size_alone(odd_one):
    net = Builder()
    x = net.input("x", ("batch", 8), FLOAT32)
    for index in range(10):
        with net.module(f"layers.{index}"):
            x = net.call("Relu", net.linear("up", x, 8), shape=(4 if index == odd_one else "batch", 8))
            x = net.linear("down", net.call("Relu", x, shape=("batch", 8)), 8)
    net.outputs = (x,)
    at_four, at_five = (shapes_of(net, Sizes(batch=batch), (), None) for batch in (4, 5))
    _, blocks = finish(draft_of(net, at_four, False))
    assert (blocks.holds_at(at_four), blocks.holds_at(at_five)) == (True, False)


def test_units_that_differ_in_their_events_are_all_simulated():
    scenario = calc.Scenario(forget_no_grad=True)  # the tape is dropped from its end, in no block's order
    network = loaded("gpt2").network(scenario)
    assert network.repeated_blocks
    short, whole = pytorch.trace(network, scenario), pytorch.trace(replace(network, repeated_blocks=None), scenario)
    assert spelt_out(short) == spelt_out(whole)


@pytest.mark.parametrize("allocator", ["pytorch", "pytorch-expandable", "tensorflow"])
@pytest.mark.parametrize("name", ["resnet18", "gpt2", "densenet121"])
def test_stopping_at_a_repeated_state_changes_no_peak(name, allocator):
    trace = trace_of(loaded(name), calc.Scenario(mode="train", batch=24), Hardware())
    requests = trace.devices[0].requests(SIZE_OF)
    every_step = recorded(readable(requests, trace.layer_names), trace.layer_names).requests(SIZE_OF)
    early, full = replay(requests, allocator), replay(every_step, allocator)
    assert (early.allocated_bytes, early.reserved_bytes) == (full.allocated_bytes, full.reserved_bytes)


def keeping_its_output(strategy, inputs):
    strategy.out = strategy.module.forward(inputs)
    return dict(strategy.out)


@pytest.mark.parametrize("job", [{}, {"forget_no_grad": True}, TRAIN, TRAIN | {"accumulate": 3, "validation_batch": 9}])
def test_the_last_output_adds_what_a_loop_that_keeps_it_holds(job, monkeypatch):
    scenario = calc.Scenario(batch=8, kv_cache=None if "mode" in job else True, **job)
    network = loaded("gpt2").network(scenario)
    worked_out = pytorch.trace(network, scenario).devices[0].requests(SIZE_OF)
    monkeypatch.setattr(Strategy, "warm_up_steps", 3)
    monkeypatch.setattr(Strategy, "forward", keeping_its_output)
    simulated = pytorch.trace(replace(network, repeated_blocks=None), scenario).devices[0].requests(SIZE_OF)
    assert worked_out.most_with_last_output == simulated.most_requested


def test_the_catalogue_needs_a_handful_of_traces():
    model, job = loaded("smollm2_135m"), calc.Scenario(mode="train", precision="amp-fp16")
    traces = {card: trace_of(model, job, Hardware.of(card)) for card in cards()}
    assert 1 < len(set(traces.values())) <= 4
    for card in {trace: card for card, trace in traces.items()}.values():  # the last to share each
        assert spelt_out(traces[card]) == spelt_out(pytorch.trace(model.network(job), job, Hardware.of(card)))


@pytest.mark.parametrize("allocator", ["pytorch", "onnxruntime"])
def test_a_dropped_model_takes_its_caches_with_it_though_its_estimate_lives(allocator):
    model = example("resnet18")
    result, alive = calc.estimate(model, calc.Scenario(allocator=allocator)), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert result.activations
