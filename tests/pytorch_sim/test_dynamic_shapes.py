"""A trace from a template is the one that simulating gives, whatever was asked before."""

import gc
import weakref
from unittest.mock import Mock

import pytest

import calc
from calc.devices import find_card
from calc.graph import example
from calc.simulate.pytorch import dynamic_shapes
from tests.graph import graphs
from tests.language_models.configs import model_of
from tests.traces import check_at_sizes

TRAIN = {"mode": "train"}


@pytest.fixture
def simulations(monkeypatch):
    monkeypatch.setattr(dynamic_shapes, "trace", counted := Mock(wraps=dynamic_shapes.trace))
    return counted


@pytest.fixture
def compilations(monkeypatch):
    monkeypatch.setattr(dynamic_shapes, "_compile", counted := Mock(wraps=dynamic_shapes._compile))
    return counted


def batches(*sizes):
    return [{"batch": size} for size in sizes]


@pytest.mark.parametrize(
    "job",
    [
        {"precision": "fp16", "channels_last": True},
        TRAIN | {"precision": "amp-bf16", "checkpointing": "blocks", "accumulate": 2},
        TRAIN | {"strategy": "fsdp", "gpus": 4},
        TRAIN | {"strategy": "data-parallel", "gpus": 2, "optimizer": "adafactor"},
    ],
    ids=lambda job: "-".join(map(str, job.values())),
)
@pytest.mark.parametrize(
    ("load", "sizes"), [(lambda: example("resnet18"), {}), (model_of, {"sequence": 256})], ids=["resnet", "llama"]
)
def test_two_simulations_serve_every_batch_on_one_path(load, sizes, job, simulations):
    check_at_sizes(load(), calc.Scenario(**job, **sizes), batches(16, 17, 64, 21, 500))
    assert simulations.call_count == 2


def test_a_size_that_starts_to_change_becomes_a_symbol_too(simulations):
    sizes = [*batches(4, 5, 6), {"batch": 6, "image": 128}, {"batch": 9, "image": 320}, {"batch": 4}]
    check_at_sizes(example("resnet18"), calc.Scenario(**TRAIN), sizes)
    assert simulations.call_count == 3


def test_each_side_of_a_kernels_threshold_gets_a_template(simulations):
    """The embedding's backward sorts its indices beyond 3,072."""
    check_at_sizes(model_of(), calc.Scenario(**TRAIN, sequence=512), batches(2, 3, 5, 7, 4, 900))
    assert simulations.call_count == 3


def test_a_card_that_chooses_other_kernels_does_not_share_a_template(simulations):
    model, job = model_of(), calc.Scenario(**TRAIN, precision="amp-fp16", sequence=512)
    for card, sizes in (("a100-80gb", (8, 9)), ("t4", (10, 11)), ("a100-40gb", (12, 13))):
        check_at_sizes(model, job, batches(*sizes), find_card(card))
    assert simulations.call_count == 3


def test_a_tensor_may_lose_an_axis_at_another_batch():
    model = graphs.model("g (float[N, 1] x) => (float[N] y) { narrow = Squeeze(x)  y = Relu(narrow) }")
    check_at_sizes(model, calc.Scenario(), batches(2, 3, 1, 4))


@pytest.mark.parametrize("job", [{"generate": 20}, TRAIN | {"validation_batch": 3}], ids=["generate", "validate"])
def test_later_passes_at_other_shapes_follow_the_sizes_too(job):
    check_at_sizes(model_of(), calc.Scenario(**job), [{"sequence": size} for size in (64, 80, 96)])


def test_a_job_whose_template_holds_only_at_its_own_sizes_gets_no_second(compilations):
    """Where a split puts its stages depends on the very sizes."""
    check_at_sizes(example("resnet18"), calc.Scenario(**TRAIN, strategy="split", gpus=2), batches(2, 3, 4, 5))
    assert compilations.call_count == 1


def test_a_job_with_all_the_templates_that_it_may_have_is_simulated_plainly(compilations, monkeypatch):
    monkeypatch.setattr(dynamic_shapes, "_MOST_TEMPLATES", 1)
    check_at_sizes(model_of(), calc.Scenario(**TRAIN, sequence=512), batches(2, 3, 7, 9))
    assert compilations.call_count == 1


@pytest.mark.parametrize(("strategy", "templates"), [("fsdp", 0), ("ddp", 1)])
def test_a_row_of_like_blocks_gets_a_template_only_where_all_are_simulated(strategy, templates, compilations):
    job = calc.Scenario(**TRAIN, strategy=strategy, gpus=2, sequence=512)
    check_at_sizes(model_of(num_hidden_layers=12), job, batches(16, 17, 18))
    assert compilations.call_count == templates


def test_symbols_left_in_shared_caches_keep_no_network_alive():
    model = example("resnet18")
    check_at_sizes(model, calc.Scenario(**TRAIN), batches(2, 3))
    alive = weakref.ref(model.network(calc.Scenario(**TRAIN)).architecture)
    del model
    gc.collect()
    assert alive() is None
