import json
import random
import shlex
from dataclasses import replace

import pytest

import calc
from calc import graph
from calc.cli import main
from calc.core.units import MIB
from calc.devices import LocalCard
from calc.scenario import CHOICES, SETTINGS
from calc.ui import controls
from calc.ui.page import VIEWS
from tests.advice.graphs import needs_multiples_of_32
from tests.page.driving import TINY, Page, expected, reference


def test_it_opens_on_resnet_50_with_its_answer_and_both_tables():
    page = Page()
    assert page.verdict == expected("resnet50")
    assert [list(table)[1] for table in page.tables] == ["Output", "Size"]
    assert page.url == {}
    assert page.app.get_by_key("optimizer").value == "adamw"


def test_every_field_of_a_scenario_has_a_control_that_offers_every_choice():
    offered = {}
    for job in (
        {"model": "resnet18", "mode": "train"},
        {"model": "gpt2", "mode": "infer"},
        {"model": "llama3_2_1b", "mode": "train", "lora": 4},
        {"model": "llama3_2_1b", "mode": "infer"},
        {"model": "llama3_2_1b", "mode": "infer", "loop": "vllm"},
        {"model": "llama3_2_1b", "mode": "infer", "loop": "llama.cpp"},
    ):
        page = Page(**job, batch=1, gpus=2, view="diagnose")
        for name in filter(page.has, SETTINGS):
            offered.setdefault(name, set()).update(option_texts(page.app.get_by_key(name)) if CHOICES.get(name) else ())
    assert offered.keys() == SETTINGS.keys()
    for name, choices in CHOICES.items():
        assert offered[name] - {"", controls.UNSET_AS.get(name)} == set(choices)


def test_a_field_is_shown_only_for_the_models_and_the_jobs_that_it_names(monkeypatch):
    narrowed = replace(SETTINGS["ema"], when={"optimizer": ("sgd",)}, models=["image"])
    monkeypatch.setitem(SETTINGS, "ema", narrowed)
    monkeypatch.setitem(controls.FOLDS, "Training options", (narrowed,))
    page = Page(model="resnet18", batch=2, ema="on", view="diagnose")
    assert not page.has("ema")
    assert "--ema" not in page.command
    assert page.set("optimizer", "sgd").has("ema")
    assert "--ema" in page.command
    assert not page.set("model", "widths").has("ema")


def test_only_the_modes_own_strategies_are_offered_and_the_one_in_force_is_shown():
    page = Page(**TINY, gpus=2)
    assert page.app.get_by_key("strategy").value == "ddp"
    strategy = page.set("strategy", "fsdp").set("mode", "infer").app.get_by_key("strategy")
    assert (strategy.value, option_texts(strategy)) == ("split", ["data-parallel", "split"])


@pytest.mark.parametrize(("word", "on"), [("on", True), ("Yes", True), ("1", True), ("false", False), ("0", False)])
def test_a_link_and_the_command_line_take_the_same_words_for_a_switch(word, on, capsys):
    page = Page(**TINY, batchnorm=word, ema=word)
    assert page.app.get_by_key("ema").value is on
    assert page.app.get_by_key("batchnorm").value == ("on" if on else "off")
    main(["estimate", "8,8", "--mode", "train", "--for", f"1:ema={word}", "--json"])
    assert json.loads(capsys.readouterr().out)["scenario"].get("ema", False) is on


@pytest.mark.parametrize(
    "changes",
    [
        {"batch": 7, "sequence": 40, "precision": "amp-bf16", "optimizer": "sgd", "gpu": "l4", "budget": "7,5 gb"},
        {"accumulate": 2, "checkpointing": "blocks", "lora": 8, "validation_batch": 300, "ema": True},
        {"gpus": 2, "strategy": "fsdp", "occupied": "1 GiB", "allocator": "pytorch-expandable", "calibration": "none"},
        {"mode": "infer", "quantize": "int4", "kv_cache": "on"},
        {"mode": "infer", "kv_cache": "off", "torch_version": "2.13"},
        {"freeze": "none", "loss": "focal"},
    ],
)
def test_the_controls_ask_the_library_what_they_say(changes):
    page = Page(**TINY, view="diagnose").upload("decoder.onnx", reference("decoder"))
    for name, value in changes.items():
        page.set(name, value)
    assert page.verdict == expected(calc.load(reference("decoder")), **changes)
    assert Page(**page.url).verdict == page.verdict


def test_only_the_sizes_that_the_model_has_are_offered():
    page = Page(model="resnet18")
    offered = [[size for size in ("batch", "image", "sequence", "context") if page.has(size)]]
    for model in ("bert_base", "widths"):
        page.set("model", model)
        offered.append([size for size in ("batch", "image", "sequence", "context") if page.has(size)])
    assert offered == [["batch", "image"], ["batch", "sequence"], ["batch"]]


def test_settings_outlast_a_change_of_mode_model_and_view():
    page = Page(model="resnet18", batch=8, image="96 x 128", accumulate=4, freeze="layer2", gpus=2, strategy="zero1")
    before = page.verdict
    assert page.set("mode", "infer").verdict == expected("resnet18", mode="infer", batch=8, image=(96, 128), gpus=2)
    assert page.set("mode", "train").set("model", "widths").verdict
    assert page.view("layers").set("model", "resnet18").verdict == before
    assert page.app.get_by_key("freeze").value == "layer2"


def test_an_assumption_is_overruled_beside_its_note():
    page = Page(model="resnet18").set("overrule batchnorm", "off")
    assert page.verdict == expected("resnet18", batchnorm=False) != expected("resnet18")
    assert page.app.get_by_key("batchnorm").value == "off"
    assert ":orange-badge[guess] The loss" in page.text


def test_a_shape_that_is_given_outright_shows_in_the_size_controls():
    page = Page(**TINY).set("shapes", "input = 5 × 512")
    assert page.app.get_by_key("batch").value == 5


def test_a_link_may_spell_values_as_people_type_them():
    page = Page(model="ResNet-18", gpu="RTX 4090", optimizer="AdamW_fused", image="96×96", mode="Training", ema="Yes")
    assert page.verdict == expected("resnet18", gpu="rtx-4090", optimizer="adamw-fused", image=96, ema=True)
    assert [page.app.get_by_key(key).value for key in ("gpu", "optimizer", "ema")] == ["rtx-4090", "adamw-fused", True]


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("batch", "many", "whole number"),
        ("batch", "9" * 30, "Give a number from 1"),
        ("gpu", "A100", "a100-80gb"),
        ("precision", "fp61", "Did you mean"),
        ("budget", "8", "no unit"),
        ("mode", "?", "no mode"),
        ("shapes", "nonsense", "name and shape"),
        ("cut", "fc9", "no layer"),
        ("widths", "wide", "layer widths"),
        ("beside", "nothing", "gallery has no"),
    ],
)
def test_a_bad_value_gets_a_sentence_and_a_button_that_keeps_the_rest(name, text, told):
    page = Page(**TINY | {"optimizer": "sgd", name: text})
    assert page.verdict is None
    assert told in page.errors[0]
    page.app.main.button[0].click()
    assert page.run().verdict
    assert name not in page.url
    assert page.url["optimizer"] == "sgd"


def test_a_combination_that_makes_no_sense_offers_each_way_out():
    page = Page(**TINY, batch=3).set("allocator", "onnxruntime")
    assert "inference only" in page.errors[0]
    assert [button.label for button in page.app.main.button] == ["Undo", "Switch to inference"]
    linked = Page(**page.url)  # it has nothing to undo
    assert [each.label for each in linked.app.main.button] == ["Reset “Framework and allocator”", "Switch to inference"]
    assert page.click("Switch to inference").verdict


def test_a_size_that_cannot_run_names_the_nearest_that_can():
    page = Page(**TINY).upload("detector.onnx", needs_multiples_of_32()).set("image", "100x100")
    assert "96×96" in page.errors[0]
    assert page.set("image", "96x96").verdict


def test_reset_keeps_the_model_and_the_card():
    kept = TINY | {"view": "layers", "gpu": "l4", "budget": "9GB"}
    assert Page(**kept, batch=3, occupied="1GB").click("Reset the settings").url == kept


def test_a_server_refuses_a_context_of_nothing_and_a_link_with_one_shows_the_context_in_force():
    page = Page(model="llama3_2_1b", mode="infer", loop="vllm", context=0, view="calibration")
    assert page.app.get_by_key("context").value == 131_072
    assert "can't be 0. It is still 4096" in page.set("context", 4096).set("context", 0).errors[0]


def install_card(monkeypatch, name, total_mib):
    """The driver keeps 200 MiB, and the desktop holds 300."""
    card = LocalCard("GPU-0", name, total_mib * MIB, (total_mib - 500) * MIB, 300 * MIB, 0, False, ())
    monkeypatch.setattr("calc.ui.page.local_cards", lambda: (card,))


@pytest.mark.parametrize(
    ("name", "total_mib"),
    [("NVIDIA GeForce RTX 3060", 8192), ("NVIDIA GeForce RTX 4090", 23028), ("NVIDIA Unheard Of", 6144)],
    ids=["a smaller namesake", "error correction on", "unknown"],
)
def test_a_card_that_no_entry_matches_starts_as_a_budget(monkeypatch, name, total_mib):
    install_card(monkeypatch, name, total_mib)
    page, own = Page(), f"{total_mib - 200}MiB"
    assert page.verdict == expected("resnet50", gpu=None, budget=own)
    assert page.app.get_by_key("budget").value == own
    assert page.set("gpu", "l40s").verdict == expected("resnet50", gpu="l40s")
    assert Page().set("budget", "3 GB").verdict == expected("resnet50", gpu=None, budget="3 GB")


def test_a_fresh_page_starts_on_this_machines_card(monkeypatch):
    install_card(monkeypatch, "NVIDIA GeForce RTX 3090", 24576)
    page = Page()
    assert page.verdict == expected("resnet50", gpu="rtx-3090")
    assert page.set("budget", "40 GB").verdict == expected("resnet50", gpu=None, budget="40 GB")
    assert Page(**page.url).set("budget", "").verdict == expected("resnet50", gpu="rtx-3090")
    assert "the T4" in Page(**TINY).verdict


def test_the_starting_card_gives_way_to_a_budget_and_a_chosen_one_does_not():
    page = Page(**TINY).set("budget", "24 GB")
    assert "the budget is 24.0 GiB" in page.verdict
    assert page.app.get_by_key("gpu").value == controls.NO_CARD
    assert "--gpu" not in page.command
    assert "the T4 has 14.6 GiB" in page.set("budget", "").verdict
    assert "the T4 has 14.6 GiB" in page.set("budget", "24 GB").set("gpu", "t4").verdict


@pytest.mark.parametrize("settings", [TINY, {"model": "resnet18", "beside": "mobilenet_v2", "mobilenet_v2.batch": 9}])
def test_the_command_gives_the_same_answer(settings, capsys):
    page = Page(**settings, precision="amp-fp16", budget="3 GB")
    main(shlex.split(page.command)[1:])
    assert page.verdict in " ".join(capsys.readouterr().out.split())


def test_an_estimate_is_not_repeated_and_a_closed_view_costs_nothing(monkeypatch):
    asked = []
    monkeypatch.setattr("calc.advice.estimate_beside", lambda *job: asked.append(job) or calc.estimate(*job[:2]))
    Page(model="widths", widths="11, 12, 13").view("layers").view("overview")
    assert len(asked) == 1


TYPED = ("", "0", "3", "64x96", "2 GB", "-1", "1e99", "🙂", "input=2x512", "8, 4, 2", "[x](y)")
QUICK_MODELS = ("widths", "resnet18")


def move(page, chance):
    """Do anything that a visitor could."""
    app = page.app
    kinds = (
        app.selectbox,
        app.number_input,
        app.text_input,
        app.text_area,
        app.toggle,
        app.segmented_control,
        app.button,
    )
    widget = chance.choice([widget for kind in kinds for widget in kind if not widget.disabled])
    if widget.key == "model":
        return widget.set_value(chance.choice([*QUICK_MODELS, *app.session_state["uploads"]]))
    if widget.type == "selectbox":
        return widget.set_value(chance.choice(option_texts(widget)))
    if widget.type == "number_input":
        return widget.set_value(chance.choice((1, 2, 3, 64, 4097)))
    if widget.type == "toggle":
        return widget.set_value(not widget.value)
    if widget.type == "button":
        return widget.click()
    return widget.set_value(chance.choice(TYPED if widget.type.startswith("text") else option_texts(widget)))


def option_texts(widget):
    return list(widget.format_func.__self__)


@pytest.mark.parametrize("seed", range(2))
def test_a_random_walk_never_crashes_or_loses_the_upload(seed):
    chance = random.Random(seed)
    page = Page(**TINY).upload("mlp.onnx", reference("mlp"))
    uploaded, answered = page.url["model"], 0
    for step in range(35):
        if step % 5 == 0:
            page.app.query_params["view"] = chance.choice([view for view in VIEWS if view != "cards"])
        move(page, chance)
        if page.run().verdict is None:
            assert page.errors
            page.app.main.button[0].click()
            page.run()
        answered += page.verdict is not None
    assert answered > 30
    assert page.set("model", uploaded).app.get_by_key("model").value == uploaded
    assert uploaded in page.app.session_state["uploads"]


@pytest.mark.parametrize("seed", range(8))
def test_a_hand_edited_link_never_crashes(seed):
    chance = random.Random(seed)
    names = [name for name in SETTINGS if seed % 2]
    names += [
        "pinned",
        "depth",
        "search",
        "over",
        "close",
        "speed",
        "price",
        "tool",
        "profile",
        "varied",
        "size1",
        "peak1",
        "target",
    ]
    link = {name: chance.choice(TYPED) for name in chance.sample(names, 8)}
    page = Page(**TINY | link | {"view": list(VIEWS)[seed], "unknown": "1"})
    assert page.verdict or page.errors


def test_the_gallery_is_all_there():
    assert Page(**TINY).app.get_by_key("model").options[:-1] == list(graph.gallery())


def test_trls_checkpointing_is_shown_and_can_be_turned_off_and_a_tower_takes_an_image():
    page = Page(model="gemma3_4b", loop="sft", lora=8, view="diagnose")
    assert page.app.get_by_key("checkpointing").value == "blocks"
    page.set("checkpointing", "off").set("image", "896x896")
    job = calc.Scenario(mode="train", loop="sft", lora=8, checkpointing="off", image=896, gpu="t4")
    assert (
        page.verdict
        == Page(**page.url).verdict
        == calc.advice.verdict_sentence(calc.estimate(graph.example("gemma3_4b"), job))
    )
