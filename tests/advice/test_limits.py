from dataclasses import replace

import pytest

import calc
from calc import Scenario, advice
from calc.advice import estimator
from calc.advice.searches.cards import TOLERANCE
from calc.advice.searches.limits import MARGIN
from calc.devices import cards
from calc.graph import example, mlp
from tests.advice.graphs import needs_multiples_of_32, runs_just_above_multiples_of_32

TRAIN = Scenario(mode="train", gpu="t4")


@pytest.fixture
def estimates(monkeypatch):
    made, real = [], estimator.estimate_together
    monkeypatch.setattr(estimator, "estimate_together", lambda jobs, **how: made.append(jobs) or real(jobs, **how))
    return made


def fits(model, job, **changes):
    return calc.estimate(model, replace(job, **changes)).fits


@pytest.mark.parametrize("job", [TRAIN, Scenario(gpu="a100-80gb"), Scenario(mode="train", budget="3GiB", batch=4096)])
@pytest.mark.parametrize("name", ["resnet18", "bert_base", "6400,100,1500", "4,8,2"])
def test_the_largest_batch_fits_and_the_next_does_not(name, job, estimates):
    model = mlp(name) if "," in name else example(name)
    batch = calc.largest_batch(model, job)
    assert 0 < len(estimates) <= batch.bit_length() + 4
    assert fits(model, job, batch=batch)
    assert not fits(model, job, batch=batch + 1)


@pytest.mark.parametrize("name", ["mobilenet_v2", "vgg16"])
def test_an_arena_that_doubles_takes_no_more_estimates(name, estimates):
    model, job = example(name), Scenario(gpu="h200", allocator="tensorflow")
    batch = calc.largest_batch(model, job)
    assert 0 < len(estimates) <= 20
    assert [fits(model, job, batch=batch + more) for more in (0, 1)] == [True, False]


def test_the_largest_batch_is_zero_where_nothing_fits(bert):
    job = Scenario(mode="train", budget="1GiB", batch=64)
    assert calc.largest_batch(bert, job) == 0
    assert advice.limit(bert, job, "batch").sentence == "No batch fits, however small."


def test_a_shape_given_outright_still_lets_the_batch_move(resnet):
    shaped = replace(TRAIN, shapes={resnet.inputs[0].name: (2, 3, 320, 320)})
    assert calc.largest_batch(resnet, shaped) == calc.largest_batch(resnet, replace(TRAIN, batch=2, image=320))


def test_a_search_needs_a_card_and_a_size_that_the_model_has(resnet):
    with pytest.raises(calc.Error, match="Set gpu"):
        calc.largest_batch(resnet, Scenario())
    with pytest.raises(calc.Error, match="no sequence size"):
        advice.limit(resnet, TRAIN, "sequence")


def test_the_recommended_batch_is_round_and_leaves_the_margin(resnet):
    found = advice.limit(resnet, TRAIN, "batch")
    result = calc.estimate(resnet, replace(TRAIN, batch=found.recommended))
    assert found.largest / 2 < found.recommended < found.largest
    assert found.recommended % 8 == 0
    assert result.verdict == "fits"
    assert result.process_bytes <= (1 - MARGIN) * result.capacity_bytes


def test_the_largest_image_keeps_its_aspect_ratio(resnet):
    job = replace(TRAIN, batch=8, image=(540, 960))
    height, width = advice.limit(resnet, job, "image").largest
    assert height == round(width * 9 / 16)
    assert fits(resnet, job, image=(height, width))
    assert not fits(resnet, job, image=(round((width + 1) * 9 / 16), width + 1))


@pytest.mark.parametrize("build", [needs_multiples_of_32, runs_just_above_multiples_of_32])
def test_sizes_that_the_model_cannot_run_at_are_stepped_over(build):
    model, job = calc.load(build()), replace(TRAIN, batch=16, image=(256, 256))
    found = advice.limit(model, job, "image")
    side = found.largest[0]
    assert (side % 32, found.recommended[0] % 32, found.bound_by) == (0, 0, "memory")
    assert fits(model, job, image=side)
    assert not fits(model, job, image=side + 32)


def test_a_sequence_ends_at_the_models_positions_or_at_the_memory(bert):
    assert advice.limit(bert, TRAIN, "sequence") == advice.Limit("sequence", 512, 512, "model")
    found = advice.limit(bert, replace(TRAIN, batch=128), "sequence")
    assert found.bound_by == "memory"
    assert not fits(bert, TRAIN, batch=128, sequence=found.largest + 1)


def test_a_model_of_one_size_says_so():
    found = advice.limit(example("vit"), Scenario(gpu="t4"), "image")
    assert (found.largest, found.bound_by) == ((224, 224), "model")


def test_another_model_in_the_process_lowers_the_limit(resnet, bert):
    job = Scenario(budget="2GiB")
    assert advice.limit(resnet, job, "batch", [(bert, Scenario())]).largest < 0.9 * calc.largest_batch(resnet, job)


def test_every_card_gets_its_verdict_and_a_batch_that_fits(resnet, estimates):
    job, steps = Scenario(batch=2000, gpu="t4"), []
    comparison = advice.compare_cards(resnet, job, progress=lambda *step: steps.append(step))
    assert len(estimates) <= 5 * len(cards())
    assert steps == [(done, len(cards())) for done in range(len(cards()) + 1)]
    for row in comparison.rows:
        on_card = replace(job, gpu=row.card.id)
        assert row.verdict == calc.estimate(resnet, on_card).verdict
        assert fits(resnet, on_card, batch=row.largest_batch)
    by_id = {row.card.id: row for row in comparison.rows}
    assert by_id["t4"].largest_batch == calc.largest_batch(resnet, job)
    exact = calc.largest_batch(resnet, replace(job, gpu="h200"))
    assert by_id["h200"].largest_batch == pytest.approx(exact, rel=2 * TOLERANCE)
    enough = [row.card for row in comparison.rows if row.verdict == "fits"]
    assert comparison.smallest.usable_bytes == min(card.usable_bytes for card in enough) > by_id["t4"].capacity_bytes


def test_a_cards_largest_batch_agrees_with_its_verdict(resnet):
    for row in advice.compare_cards(resnet, Scenario(mode="train", batch=512)).rows:
        assert (row.largest_batch >= 512) == (row.verdict != "does not fit")


def test_a_card_without_bf16_is_not_offered_for_it():
    comparison = advice.compare_cards(mlp("8,8"), Scenario(precision="bf16"), batches=False)
    assert comparison.smallest.compute_capability >= (8, 0)
    assert next(row for row in comparison.rows if row.card.id == "t4").problem == "no bf16"


def test_it_says_so_when_no_card_fits():
    comparison = advice.compare_cards(mlp("300000,300000"), Scenario())
    assert comparison.smallest is None
    assert comparison.sentence.startswith("No single card")
    assert {row.largest_batch for row in comparison.rows} == {0}


@pytest.mark.parametrize("name", ["resnet50", "densenet121", "6400,100,1500"])
def test_the_largest_batch_does_not_depend_on_the_one_that_was_typed(name):
    model = calc.load(name)
    jobs = (Scenario(mode="train", batch=batch, budget="3GiB") for batch in (None, 3, 11, 17, 700, 7000))
    assert len({calc.largest_batch(model, job) for job in jobs}) == 1


def test_trying_cards_until_one_fits_names_the_same_card(resnet):
    job = Scenario(mode="train", batch=200, gpu="t4")
    assert advice.plan(resnet, job, brief=True).cards.sentence == advice.plan(resnet, job).cards.sentence


def test_the_recommended_batch_safely_fits_below_the_largest(resnet):
    job = calc.Scenario(mode="train", gpu="t4")
    batch = calc.recommended_batch(resnet, job)
    assert 0.6 < batch / calc.largest_batch(resnet, job) <= 0.91
    assert calc.estimate(resnet, calc.Scenario(mode="train", gpu="t4", batch=batch)).verdict == "fits"
    assert calc.recommended_batch(resnet, calc.Scenario(mode="train", budget="100MiB")) == 0


def test_a_margin_that_only_a_tiny_size_leaves_is_not_recommended():
    model, job = calc.load("llama3_2_1b"), calc.Scenario(last_logits=True, gpu="rtx-4090")
    tiny = calc.estimate(model, replace(job, sequence=16))
    job = replace(job, budget=round(max(tiny.high_bytes, tiny.process_bytes / 0.9)))
    found = advice.limit(model, job, "sequence")
    assert found.largest > 1000
    assert found.recommended is None or found.recommended >= found.largest / 8
