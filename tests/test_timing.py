"""How the time follows from the job and the card. tests/pytorch_sim/test_kernels.py checks what is counted."""

import json
from dataclasses import replace
from functools import cache

import pytest

import calc
from calc import advice, tables
from calc.cli import main
from calc.devices import cards
from calc.devices.kernels.rates import published_peaks
from calc.devices.kernels.work import ARITHMETIC
from calc.devices.profiles.store import save
from calc.graph import example, mlp
from calibrate.check.predictions import Predictor
from calibrate.interpreter import find_interpreter
from calibrate.messages import Workload
from calibrate.targets import Target
from tests.devices.profiles import profile

model = cache(example)
WIDE = "8192,8192,8192,8192"


def timed(name, **settings):
    job = calc.Scenario(**{"gpu": "a100-80gb", **settings})
    return calc.estimate(mlp(name) if "," in name else model(name), job)


def seconds(name, **settings):
    return timed(name, **settings).step_seconds


@pytest.mark.parametrize(
    ("name", "batch", "bound"),
    [(WIDE, 8192, "compute"), (WIDE, 1, "memory bandwidth"), ("resnet18", 1, "the host")],
)
def test_what_bounds_a_job(name, batch, bound):
    result = timed(name, batch=batch, precision="fp16")
    assert result.timing.bound == bound
    assert result.low_seconds < result.step_seconds < result.high_seconds
    assert any(note.guess for note in result.time_notes) == (bound == "the host")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_card_beats_its_peaks_or_falls_far_below_them(precision):
    for card in cards():
        peaks = published_peaks()[card.id]
        if (peak := peaks.fp32 if precision == "fp32" or peaks.half == 0 else peaks.half) is not None:
            large, small = (timed(WIDE, batch=batch, precision=precision, gpu=card.id) for batch in (16384, 1))
            # The lowest is the T4, whose 70 W hold it to a quarter of its peak in the published runs.
            assert 0.2 < large.timing.operations / large.step_seconds / peak < 1, card.id
            assert small.parts["weights"] / small.step_seconds < peaks.bandwidth, card.id


def test_tensor_cores_serve_only_the_types_that_a_card_has():
    def gain(name, gpu, precision):
        return seconds(name, batch=256, gpu=gpu) / seconds(name, batch=256, gpu=gpu, precision=precision)

    assert gain(WIDE, "t4", "fp16") > 2 and gain(WIDE, "a100-80gb", "bf16") > 8
    assert gain(WIDE, "t4", "bf16") < 1.1 and gain(WIDE, "gtx-1080-ti", "fp16") < 1.1
    assert gain("vgg16", "a100-80gb", "fp16") < 2.2  # its fp32 convolutions are TF32 already


def test_channels_last_saves_time_only_on_tensor_cores():
    def gain(gpu):
        return seconds("vgg16", batch=64, gpu=gpu) / seconds("vgg16", batch=64, gpu=gpu, channels_last=True)

    assert gain("a100-80gb") > 1.15 and gain("v100-16gb") == pytest.approx(1, abs=0.02)


def test_a_step_holds_its_micro_steps_and_no_validation():
    job = {"mode": "train", "batch": 128}
    one, many = timed("resnet18", **job), timed("resnet18", **job, accumulate=100)
    assert many.timing.samples == 12800
    assert many.timing.samples_per_second == pytest.approx(one.timing.samples_per_second, rel=0.05)
    assert seconds("resnet18", **job, validation_batch=512) == one.step_seconds


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "fsdp", "data-parallel", "split"])
def test_communication_is_a_marked_guess(strategy):
    job = {"mode": "train", "batch": 1, "gpu": "rtx-4090", "precision": "amp-bf16"}
    alone, shared = timed("vgg16", **job), timed("vgg16", **job, gpus=4, strategy=strategy)
    assert any(note.guess and "exchange" in note.text for note in shared.time_notes)
    assert shared.timing.samples == (1 if strategy == "split" else 4)
    if strategy != "split":  # half a gigabyte of gradients takes far longer over PCIe than one image does
        assert shared.timing.bound == "communication" and shared.step_seconds > 2 * alone.step_seconds
        assert 0.1 * alone.step_seconds < shared.low_seconds < shared.step_seconds  # its kernels still have to run


@pytest.mark.parametrize(
    ("gpu", "nvlink"), [("h100-sxm", True), ("h100-pcie", False), ("h200-nvl", False), ("a30", False)]
)
def test_a_pcie_board_has_no_nvlink_to_all_others(gpu, nvlink):
    assert ("exchange 10 GB/s" in timed(WIDE, mode="train", gpu=gpu, gpus=8).time_notes[-1].text) != nvlink


def test_models_in_one_process_take_turns():
    jobs = [(model("resnet18"), calc.Scenario(batch=batch, gpu="t4")) for batch in (8, 64)]
    together = calc.estimate_together(jobs)
    assert together.step_seconds == pytest.approx(sum(calc.estimate(*job).step_seconds for job in jobs))
    assert sum(row["operations"] for row in tables.activation_table(together, 1).rows) == together.timing.operations


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"gpu": None}, "without a card"),
        ({"gpu": "cpu"}, "calibrate"),
        ({"allocator": "onnxruntime"}, "it takes PyTorch"),
        ({"allocator": "tensorflow"}, "it takes PyTorch"),
    ],
)
def test_what_nothing_backs_has_no_time_and_says_why(settings, why):
    result = timed("784,100,10", **settings)
    assert (result.step_seconds, result.low_seconds, result.timing, advice.epoch(result, 10, 1)) == (None,) * 4
    assert why in advice.time_sentence(result)
    assert {row["seconds"] for row in tables.activation_table(result, 1).rows} == {None}


@pytest.mark.parametrize("price", [2.5, "2.5", "$2.50/h", "2,50 €", " 2.5 USD per hour"])
def test_an_epoch_costs_its_hours_on_every_gpu(price):
    result = timed("resnet18", mode="train", batch=100, gpus=2)
    epoch = advice.epoch(result, "1,000,001", price)
    assert (epoch.steps, epoch.seconds) == (5001, 5001 * result.step_seconds)
    assert epoch.cost == pytest.approx(2 * 2.5 * epoch.seconds / 3600)


@pytest.mark.parametrize(("cost", "printed"), [(0, "$0.00"), (0.0000042, "$0.0000042"), (1234.5, "$1,234.50")])
def test_a_small_cost_keeps_its_digits(cost, printed):
    assert replace(advice.epoch(timed("784,10"), 1, "$1"), cost=cost).sentence.endswith(f"costs about {printed}.")


@pytest.mark.parametrize("price", ["cheap", "-1", "1,200", "2/day", float("nan"), ""])
def test_what_is_no_price_is_refused(price):
    with pytest.raises(calc.Error, match="price"):
        advice.epoch(timed("784,10"), 10, price)


def test_remedies_state_their_time_and_the_faster_of_the_mildest_comes_first():
    job = calc.Scenario(mode="train", batch=256, gpu="t4")
    before = calc.estimate(model("resnet50"), job).timing.samples_per_second
    mildest = advice.remedies(model("resnet50"), job).ranked[:3]
    assert [each.title.split()[0] for each in mildest] == ["Use", "Accumulate", "Checkpoint"]
    for each in mildest:
        after = calc.estimate(model("resnet50"), each.scenario).timing.samples_per_second
        assert each.slowdown == pytest.approx(before / after)
    assert "less time" in mildest[0].cost and f"{mildest[2].slowdown - 1:.0%} more time" in mildest[2].cost


def test_a_remedys_time_is_marked_where_it_is_a_guess_and_left_out_where_no_step_shows_it():
    job = calc.Scenario(mode="train", batch=32, sequence=512, validation_batch=512, gpu="t4")
    ranked = advice.remedies(model("bert"), job).ranked
    (validating,) = (each for each in ranked if each.title == f"Validate at batch {each.scenario.validation_batch}")
    assert validating.slowdown is None and "about" not in validating.cost
    marked = {
        (each.scenario.gpus > 1, "(a guess)" in each.cost)
        for each in ranked
        if each.slowdown and not each.scenario.compile
    }
    assert marked == {(False, False), (True, True)}


def test_the_faster_remedy_comes_first_whatever_the_lists_order():
    job = calc.Scenario(batch=1100, gpu="t4")
    assert [each.title.split()[0] for each in advice.remedies(model("resnet50"), job).ranked[:2]] == ["Convert", "Run"]


def test_the_commands_give_the_time(capsys):
    main(["gpus", WIDE, "--batch", "200000", "--fastest", "--json"])
    times = [row["step_seconds"] for row in json.loads(capsys.readouterr().out)["rows"]]
    known = sorted(filter(None, times))
    assert times == known + [None] * (len(times) - len(known)) and 0 < len(known) < len(times)

    main(["estimate", WIDE, "--batch", "50", "--gpu", "t4", "--samples", "1k", "--price", "3600", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["epoch"]["cost"] == pytest.approx(20 * printed["step_seconds"])

    for flags in [], ["--gpu", "t4", "--allocator", "onnxruntime"]:
        main(["estimate", WIDE, "--price", "1", *flags])
        assert capsys.readouterr().out.count("No time is given") == 1


def timings(product_seconds):
    rows = [("stream", 0, 10**9, 0.01), ("strided", 10**9, 0, 0.01), ("launch", 6, 0, 6e-5)]
    rows.append(("product", 10**12, 0, product_seconds))
    return [dict(zip(("kind", "operations", "bytes", "seconds"), row, strict=True), dtype="float32") for row in rows]


def test_a_profiles_rates_replace_the_catalogues(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path))
    job, listed = {"batch": 8192, "gpu": "t4"}, seconds(WIDE, batch=8192, gpu="t4")
    t4 = {"name": "Tesla T4", "total_bytes": 15 * 2**30, "usable_bytes": 14 * 2**30}
    save(profile(t4))  # as version 1 stored it, without rates
    listed = pytest.approx(listed, rel=1e-4)  # the profile counts other multiprocessors
    assert seconds(WIDE, **job) == listed

    save(profile(t4, timings=timings(1.0)))
    measured = timed(WIDE, **job)
    assert measured.step_seconds == pytest.approx(measured.timing.operations / 10**12, rel=0.02)
    assert "measured on 2026-03-14" in measured.time_notes[0].text
    assert "no known rate" in advice.time_sentence(timed(WIDE, **job, precision="fp16"))  # which was not timed
    assert calc.estimate(mlp(WIDE), replace(measured.scenario, calibration="default")).step_seconds == listed

    save(too_fast := profile(t4, timings=timings(0.01)))
    assert "can't pass" in too_fast.implausibility and seconds(WIDE, **job) == listed


@pytest.mark.parametrize("name", ["Tesla T4", "A card outside the catalogue"])
@pytest.mark.parametrize("at", range(4))
def test_any_rate_beyond_the_hardware_is_rejected(name, at):
    device, rows = {"name": name, "total_bytes": 15 * 2**30, "usable_bytes": 14 * 2**30}, timings(1.0)
    assert not profile(device, timings=rows).implausibility
    rows[at]["seconds"] /= 1000
    assert profile(device, timings=rows).implausibility


def test_the_check_times_a_job_by_the_catalogue_and_by_the_profile(tmp_path, monkeypatch):
    """The test double can't show this: its cards are not in the catalogue, and their rates are rejected."""
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path))
    t4 = {"name": "Tesla T4", "total_bytes": 15 * 2**30, "usable_bytes": 14 * 2**30}
    rows = timings(1.0)
    save(stored := profile(t4, timings=[*rows, *(rows[-1] | {"kind": kind} for kind in ARITHMETIC)]))
    predictor = Predictor(Target("cuda:0", stored.device, find_interpreter()), stored)

    predicted = predictor.predictions(Workload("vgg11", "infer", "fp32", 64, "pytorch"))

    operations = 64 * 15e9  # VGG-11's, which run at the 1 TFLOPS that were timed, or at most at a T4's 8.1
    assert predicted["profile"].step_seconds == pytest.approx(operations / 1e12, rel=0.25)
    assert operations / 8.1e12 < predicted["default"].step_seconds < predicted["profile"].step_seconds / 2


def test_a_profile_scales_the_host_only_by_calls_that_were_timed_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path))
    t4 = {"name": "Tesla T4", "total_bytes": 15 * 2**30, "usable_bytes": 14 * 2**30}
    job, listed = {"batch": 1, "gpu": "t4"}, seconds("8,8,8", batch=1, gpu="t4")
    save(profile(t4, timings=timings(1.0)))
    assert seconds("8,8,8", **job) == pytest.approx(listed)

    call = {"kind": "elementwise call", "dtype": "float32", "operations": 20, "bytes": 0, "seconds": 20 * 16.2e-6}
    save(profile(t4, timings=[*timings(1.0), call, call | {"seconds": 0.01}]))
    slow = timed("8,8,8", **job)
    assert slow.step_seconds == pytest.approx(2 * listed) and not any(note.guess for note in slow.time_notes)


def test_an_odd_vocabulary_slows_half_precision_until_it_is_compiled():
    def ratio(**job):
        odd, even = (seconds(f"768,{each}", batch=8192, gpu="h200", **job) for each in (50257, 50304))
        return odd / even

    assert ratio(precision="bf16") > 4
    assert ratio() == pytest.approx(1, abs=0.01) == ratio(precision="bf16", compile="default")


@pytest.mark.parametrize(("gpu", "helps"), [("a100-80gb", True), ("t4", False)])
def test_tf32_is_advised_where_it_helps(gpu, helps):
    off, on = (timed(WIDE, batch=8192, gpu=gpu, tf32=each) for each in (False, True))
    assert (on.step_seconds < off.step_seconds / 3) == helps and on.process_bytes == off.process_bytes
    assert any("TF32 is off" in note.text for note in off.time_notes) == helps
    assert not any("TF32 is off" in note.text for note in on.time_notes)
    assert any("changes nothing" in note.text for note in on.time_notes) != helps
    assert not any("TF32" in note.text for note in timed(WIDE, batch=8192, gpu=gpu, precision="fp16").time_notes)
