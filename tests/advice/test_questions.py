"""The questions that people ask in forums."""

import pytest

import calc
from calc import Scenario, advice
from calc.advice import Reading
from calc.core.units import GIB, MIB
from calc.graph import example, mlp

READINGS = [Reading("270x480", "4.5 GB", "1.3 GB"), Reading("540 × 960", "7,8 gb", "1.8GB")]


def test_a_reading_on_a_t4_carries_over_to_a_4_gib_card():
    reading = advice.carry_over("1.9 GB", "2.5 GB", "t4", budget="4GB")
    assert reading.sentence.startswith("4.00 GiB is enough")
    assert 100 * MIB < reading.process_bytes - 2.5 * GIB < 600 * MIB
    assert {row.verdict for row in reading.rows} == {"fits"}
    assert len({row.process_bytes for row in reading.rows}) > 1  # the context differs by card


@pytest.mark.parametrize(("budget", "verdict"), [("2GiB", "does not fit"), ("2.75GiB", "tight"), ("4GiB", "fits")])
def test_between_allocated_and_reserved_a_reading_cannot_tell(budget, verdict):
    assert advice.carry_over("1.9GiB", "2.5GiB", "t4", budget).rows[0].verdict == verdict


@pytest.mark.parametrize("size", [6, 8, 12, 16, 24, 48, 80])
def test_a_typed_size_gets_no_better_verdict_than_the_cards_of_that_size(size):
    for share in (0.8, 0.86, 0.9, 0.93, 0.97):
        asked, *rows = advice.carry_over(int(share * size * GIB), int(share * size * GIB), budget=f"{size}GB").rows
        verdicts = {row.verdict for row in rows if 0.92 * size <= row.card.total_bytes / GIB <= size}
        assert asked.verdict == (verdicts.pop() if len(verdicts) == 1 else "tight")


def test_no_card_is_wholly_usable():
    assert advice.carry_over("6.5GB", "7.1GB", "t4", "8GB").sentence.startswith("8.00 GiB is tight")
    assert 3.5 * GIB < advice.carry_over(GIB, GIB, budget="4GB").rows[0].capacity_bytes < 3.9 * GIB
    assert "does not fit the T4" in advice.carry_over("15GB", "15GB", budget="16GB").notes[0].text


def test_cached_below_allocated_is_the_unused_part():
    reading = advice.carry_over(3 * GIB, GIB)
    assert reading.reserved_bytes == 4 * GIB
    assert reading.notes[0].guess


def test_the_data_set_fills_the_host_and_not_the_card():
    model, job = mlp("6400,100,1500"), Scenario(mode="train", batch=128)
    data = advice.dataset_memory(model, job, 3_000_000)
    assert (data.sample_bytes, data.host_bytes) == (6400 * 4, 6400 * 4 * 3_000_000)
    assert "143 GiB" in data.notes[0].text
    assert calc.estimate(model, job).allocated_bytes < 50 * MIB


def test_one_sample_is_singular():
    data = advice.dataset_memory(mlp("256,2"), Scenario(), 1)
    assert data.sentence.startswith("1 sample takes 1.00 KiB of host memory.")
    assert "it takes 2.00 KiB" in data.notes[0].text


@pytest.mark.parametrize("typed", ["3000000", "3,000,000", "3.000.000", "3 000 000", "3e6", "3M", "3 million"])
def test_a_count_of_samples_may_be_typed(typed):
    assert advice.dataset_memory(mlp("4,2"), Scenario(), typed).samples == 3_000_000


def test_4k_is_sixteen_times_the_pixels():
    answer = advice.anchor(READINGS, "image").at("2160x3840")
    assert answer.reach == 16
    assert answer.process_bytes == pytest.approx((3.2 + 2.8 / 3 * 63) * GIB)
    assert 32 * GIB < answer.low_bytes < answer.process_bytes < answer.high_bytes
    assert "far beyond" in answer.sentence


def test_with_the_model_the_curve_still_passes_through_the_readings():
    curve = advice.anchor(READINGS, "image", example("inception"), Scenario(mode="train", batch=7))
    points = curve.towards((2160, 3840), count=4)
    assert [points[0].process_bytes, curve.at((540, 960)).process_bytes] == pytest.approx([3.2 * GIB, 6 * GIB])
    assert points[-1].process_bytes == pytest.approx(62 * GIB, rel=0.1)
    assert [point.process_bytes for point in points] == sorted(point.process_bytes for point in points)


def test_the_model_knows_that_eager_attention_is_quadratic(bert):
    def process(sequence):
        return calc.estimate(bert, Scenario(mode="train", batch=64, attention="eager", sequence=sequence)).process_bytes

    readings = [Reading(length, process(length)) for length in (64, 128)]
    shaped = advice.anchor(readings, "sequence", bert, Scenario(mode="train", batch=64, attention="eager")).at(512)
    straight = advice.anchor(readings, "sequence").at(512)
    assert shaped.process_bytes == pytest.approx(process(512), rel=0.1)
    assert straight.process_bytes < 0.8 * process(512) < straight.high_bytes


def test_one_reading_scales_and_says_that_it_is_a_guess():
    answer = advice.anchor([Reading(8, "2GiB")], "batch").at(32)
    assert (answer.low_bytes, answer.process_bytes) == (2 * GIB, 8 * GIB)
    assert answer.notes[0].guess


@pytest.mark.parametrize("readings", [[], [Reading(8, "1GiB", "2GiB")], [Reading("8x8", "1GiB")], [Reading(8, "lots")]])
def test_readings_that_make_no_sense_are_refused(readings):
    with pytest.raises(calc.Error):
        advice.anchor(readings, "batch")


def test_a_baseline_on_one_reading_stands_for_the_others_and_says_so():
    def at_4k(before):
        return advice.anchor([READINGS[0], Reading("540x960", "7.8 GB", *before)], "image").at("2160x3840")

    assert at_4k([]).process_bytes == at_4k(["1.3 GB"]).process_bytes == pytest.approx(72.5 * GIB)
    assert "540×960 does not say what the card held before" in at_4k([]).notes[0].text
    assert at_4k(["0"]).process_bytes == pytest.approx(99.8 * GIB)


@pytest.mark.parametrize(("peak", "told"), [("", "at batch 16 has no peak"), ("3GB", "fall, from 4.00 GiB at batch 8")])
def test_a_reading_without_a_peak_or_below_a_smaller_sizes_is_named(peak, told):
    with pytest.raises(calc.Error, match=told):
        advice.anchor([Reading(8, "4GB"), Reading(16, peak)], "batch")


@pytest.mark.parametrize("peaks", [("4GB", "3.8GB"), ("2GB", "8GB", "7.5GB")])
def test_no_answer_is_below_a_peak_that_was_measured_at_a_smaller_size(peaks):
    curve = advice.anchor([Reading(8 * place, peak) for place, peak in enumerate(peaks, 1)], "batch")
    assert curve.at(17).process_bytes >= max(held for _, held in curve.readings)


def test_a_sweep_of_a_model_with_one_size_names_it_and_says_why():
    found = advice.sweep(example("vit_b_16"), Scenario(), "image")
    assert [point.label for point in found.points] == ["224×224"]
    assert "only one image size, 224×224" in found.notes[0].text


def test_a_sweep_explains_why_memory_can_fall_with_a_larger_batch(resnet):
    found = advice.sweep(resnet, Scenario(mode="train"), "batch", range(8, 20))
    reserved = [point.estimate.reserved_bytes for point in found.points]
    assert reserved != sorted(reserved)
    assert found.notes[0].text.startswith("Memory falls by")


def test_a_sweep_carries_on_past_a_size_that_cannot_run(bert):
    points = advice.sweep(bert, Scenario(), "sequence", ["600", "64"]).points
    assert "512" in points[0].problem
    assert points[1].estimate.process_bytes == calc.estimate(bert, Scenario(sequence=64)).process_bytes


@pytest.mark.parametrize("setting", ["batch", "precision", "optimizer", "gpus", "ema", "allocator", "gpu"])
def test_a_sweep_has_usual_values(setting):
    points = advice.sweep(mlp("64,64,8"), Scenario(mode="train"), setting).points
    assert len({point.label for point in points if point.estimate}) > 1


def test_the_difference_between_two_estimates_adds_up(resnet):
    change = advice.difference(*(calc.estimate(resnet, Scenario(mode=mode, batch=8)) for mode in ("infer", "train")))
    assert sum(change[part] for part in advice.PART_NAMES) == change["process_bytes"] > 0
