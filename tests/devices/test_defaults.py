from dataclasses import asdict

import pytest

import calc
from calc.core.bundled import DATA
from calc.core.units import MIB
from calc.devices import cards, correction_for, find_card
from calc.devices.defaults import shipped
from calc.graph import example
from data.scripts.derive_defaults import context_terms, published_runs


def default(gpu, allocator="pytorch", mode="train"):
    return correction_for(calc.Scenario(mode=mode, allocator=allocator, calibration="default"), gpu and find_card(gpu))


def estimate(name, **settings):
    return calc.estimate(example(name), calc.Scenario(calibration="default", **settings))


def test_the_shipped_contexts_are_those_that_the_published_figures_give():
    assert asdict(shipped()).items() >= context_terms().items()


def test_every_card_has_a_plausible_context_that_is_a_guess_unless_reported():
    assert all(100 * MIB < default(card.id).context_bytes < 900 * MIB for card in cards())
    assert (default("t4").context_bytes, default("t4").notes) == (207 * MIB, ())
    unbacked = [default("t4", allocator, "infer") for allocator in ("onnxruntime", "tensorflow")]
    for guessed in default(None), default("b200"), *unbacked:
        assert [note.guess for note in guessed.notes] == [True]
    assert any("usable memory" in note.text and note.guess for note in default("a10").notes)


def test_the_range_is_wide_where_workspaces_are_likely_to_be_large():
    def width(name):
        found = estimate(name, mode="train", batch=128, gpu="a100-40gb")
        return found.high_bytes / found.process_bytes - 1

    assert width("mobilenet_v2") < 0.15 < width("vgg16")


@pytest.mark.parametrize("model", ["efficientnet_b0", "inception_v3", "mobilenet_v2", "resnet50", "vgg16"])
def test_published_runs_on_an_a100_lie_within_the_range(model):
    runs = [
        run for run in published_runs(DATA) if run.measure == "process_bytes" and run.graph.stem == f"{model}.script"
    ]
    assert len(runs) == 3
    for run in runs:
        found = estimate(model, **run.scenario.settings())
        assert found.low_bytes <= run.bytes <= found.high_bytes
