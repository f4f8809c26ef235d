import json
import shutil
from types import SimpleNamespace
from urllib.parse import urlencode

import altair as alt
import pytest
import streamlit as st
from typer.testing import CliRunner

import calc
import calibrate.cli
from calc import advice, graph
from calc.core.units import GIB, format_bytes
from calc.devices import cards
from calc.ui import timeline
from calc.ui.faults import FAULT
from tests.advice import messages
from tests.devices.profiles import VERSION_1
from tests.graph.graphs import proto
from tests.page.driving import TINY, Page, expected

TOO_LARGE = TINY | {"batch": 600_000}
READINGS = {"tool": "readings", "varied": "batch", "size1": "8", "peak1": "2GB", "target": "64"}


@pytest.fixture
def charts(monkeypatch):
    drawn, draw = [], st.vega_lite_chart
    monkeypatch.setattr(st, "vega_lite_chart", lambda spec, **looks: drawn.append(spec) or draw(spec=spec, **looks))
    return drawn


@pytest.fixture
def calibrated(home):
    (home / "profiles").mkdir()
    shutil.copy(VERSION_1, home / "profiles")
    return home / "profiles"


def labels(chart):
    return [row["label"] for rows in chart["datasets"].values() for row in rows if "label" in row]


@pytest.mark.parametrize("view", ["overview", "layers", "map", "scaling", "compare", "diagnose", "calibration"])
def test_every_chart_is_valid_vega_lite(view, charts, calibrated):
    Page(**TINY, **READINGS, view=view)
    assert charts
    for chart in charts:
        alt.LayerChart.validate(chart)


def test_the_overview_has_the_three_figures_and_marks_the_peak_and_the_card(charts):
    estimate = calc.estimate(graph.example("resnet18"), calc.Scenario(mode="train", batch=200, gpu="t4"))
    page = Page(model="resnet18", batch=200)
    for figure in ("Allocated", "Reserved", "Process"):
        assert page.figures[figure] == format_bytes(getattr(estimate, f"{figure.lower()}_bytes"))
    bar, step = charts
    parts = next(rows for rows in bar["datasets"].values() if "Part" in rows[0])
    assert sum(row["amount"] for row in parts) * GIB == pytest.approx(estimate.process_bytes)
    assert {f"Peak: {estimate.peak.layer}", f"T4: {format_bytes(estimate.capacity_bytes)}"} <= {*labels(step)}


def test_ten_thousand_rows_are_all_in_the_table_and_few_in_the_chart(charts):
    nodes = "\n".join(f"t{n + 1} = Tanh(t{n})" for n in range(10_000))
    chain = proto(f"g (float[b, 64] t0) => (float[b, 64] t10000) {{ {nodes} }}")
    page = Page(**TINY, mode="infer").upload("chain.onnx", chain.SerializeToString())
    assert max(map(len, charts[-1]["datasets"].values())) <= timeline.MOST_POINTS + 1
    assert len(page.view("layers").tables[0]) == 10_000


def test_layers_can_be_searched_and_grouped():
    page = Page(model="resnet18", view="layers").set("search", "LAYER4 conv2")
    assert list(page.tables[1]["Name"]) == ["layer4.0.conv2.weight", "layer4.1.conv2.weight"]
    weights = page.set("search", "").set("depth", "1").tables[1]
    assert list(weights["Module"]) == ["conv1", "bn1", "layer1", "layer2", "layer3", "layer4", "fc"]
    assert not page.set("search", "no such layer").tables


def test_a_weight_that_the_exporter_renamed_is_shown_with_its_module():
    weights = Page(model="bert", view="layers").set("search", "layer.0.attention.self.query").tables[1]
    assert len(weights) == 2
    assert all("layer.0.attention.self.query" in name for name in weights["Name"])


def test_a_size_that_is_guessed_is_marked_in_the_table():
    guessed = proto("g (float[b, 8] x) => (float[] y) { y = custom.Mystery(x) }")
    page = Page(**TINY, view="layers").upload("custom.onnx", guessed.SerializeToString())
    assert page.tables[0]["Shape"][0].startswith("~")


def test_a_remedy_applies_with_one_click_and_can_be_undone_or_compared():
    page = Page(**TOO_LARGE)
    before = page.verdict
    assert before.startswith("It does not fit")
    scenario = calc.Scenario(mode="train", batch=TOO_LARGE["batch"], gpu="t4")
    best = advice.remedies(graph.mlp(TINY["widths"]), scenario).ranked[0]
    assert format_bytes(best.process_bytes) in page.click("Every remedy").click("Apply").verdict
    assert page.click("Undo").verdict == before
    assert f"{format_bytes(best.saved_bytes)} less" in page.click("Apply").click("Compare with before").text


def test_the_overview_leads_with_the_batch_and_the_remedy_and_a_new_batch_takes_no_new_search(monkeypatch):
    model, job = graph.mlp(TINY["widths"]), calc.Scenario(mode="train", batch=TOO_LARGE["batch"], gpu="t4")
    page, limit = Page(**TOO_LARGE), advice.limit(model, job, "batch")
    assert limit.sentence in page.text and advice.remedies(model, job).sentence in page.text
    monkeypatch.setattr(advice, "limit", lambda *job: 1 / 0)
    assert page.click(f"Use {limit.recommended:,}").verdict.startswith("It fits")
    assert limit.sentence in page.text and "mildest" not in page.text


def test_a_servers_comparison_has_parts_that_add_up_to_its_headline():
    served = {"model": "llama3_2_1b", "mode": "infer", "loop": "vllm", "gpu": "l4"}
    text = Page(**served, context=32768, view="compare", pinned=urlencode(served | {"context": 131072})).text
    assert "It now needs 3.00 GiB less" in text
    assert "KV cache | 4.00 GiB | 1.00 GiB | :green[–3.00 GiB]" in text
    assert text.count("–3.00 GiB") == 4


def test_plan_on_this_card_forgets_what_others_held_of_the_last(calibrated):
    assert "occupied" not in Page(**TINY, view="calibration", occupied="3GB").click("Plan on this card").url


def test_the_recommended_batch_fits():
    page = Page(**TOO_LARGE, view="remedies")
    next(each for each in page.app.button if each.key.startswith("use batch")).click()
    assert page.run().verdict.startswith("It fits")


@pytest.mark.parametrize("view", ["overview", "remedies", "scaling", "compare"])
@pytest.mark.parametrize("card", ["none", "cpu"])
def test_the_views_work_without_a_gpu(view, card):
    assert not Page(**TINY, view=view, gpu=card).errors


def test_scaling_draws_the_chosen_card_and_others(charts):
    page = Page(**TOO_LARGE, view="scaling")
    assert {"T4", "A100 80GB"} <= {label.partition(":")[0] for label in labels(charts[0])}
    assert {"fits", "does not fit"} <= {*page.tables[0]["Verdict"]}


def test_every_card_gets_a_verdict_and_a_largest_batch_with_progress(monkeypatch):
    shown, draw = [], st.delta_generator.DeltaGenerator.progress
    monkeypatch.setattr(
        st.delta_generator.DeltaGenerator, "progress", lambda slot, done, text: shown.append(done) or draw(slot, done)
    )
    page = Page(**TOO_LARGE, view="cards")
    (table,) = page.tables
    assert len(table) == len(cards())
    assert table.set_index("Card")["Largest batch"]["T4 (chosen)"] == calc.largest_batch(
        graph.mlp(TINY["widths"]), calc.Scenario(mode="train", batch=TOO_LARGE["batch"], gpu="t4")
    )
    assert (shown[0], shown[-1]) == (0, 1)
    assert not page.app.get("progress")
    assert page.click("Use it").verdict.startswith("It fits")


def test_a_comparison_survives_a_reload_and_leads_back():
    page = Page(model="resnet18", view="compare", batch=8).set("model", "widths").set("batch", 16)
    reloaded = Page(**page.url)
    assert "It now needs" in reloaded.text
    assert reloaded.click("Go back to it").verdict == expected("resnet18", batch=8)


def test_without_a_calibration_the_command_to_run_is_shown():
    text = Page(**TINY, view="calibration").text
    assert "No card is calibrated yet" in text
    assert "calibrate --gpu all" in text


def test_the_commands_that_carry_a_profile_run_as_shown(calibrated, home, monkeypatch):
    (shown,) = (each.value for each in Page(**TINY, view="calibration").app.code if "import cards" in each.value)
    monkeypatch.chdir(home)
    for line, machine in zip(shown.splitlines(), (home, home / "another"), strict=True):
        monkeypatch.setenv("VRAMPLAN_HOME", str(machine))
        assert CliRunner().invoke(calibrate.cli.app, line.split()[1:]).exit_code == 0
    assert "calibrated on 2026-03-14" in Page(**TINY, gpu="Invented X1").text


def test_a_calibrated_card_is_listed_with_its_date_and_used(calibrated):
    page = Page(**TINY, view="calibration", gpu="Invented X1")
    assert any(each.startswith("Invented X1") and "2026-03-14" in each for each in page.app.get_by_key("gpu").options)
    assert (page.figures["Error before"], page.figures["Error after"]) == ("10.0%", "1.0%")
    assert "calibrated on 2026-03-14" in page.text


def test_a_new_calibration_changes_the_answer_and_a_damaged_one_is_reported(calibrated):
    page = Page(**TINY, view="calibration", gpu="Invented X1")
    before = page.verdict
    profile = json.loads(VERSION_1.read_text())
    profile["modes"]["train"]["context_bytes"] += GIB
    (calibrated / VERSION_1.name).write_text(json.dumps(profile))
    (calibrated / "other.json").write_text("{")
    assert page.run().verdict != before
    assert "damaged" in page.text


def test_local_cards_show_their_free_memory(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", total_bytes=15 * GIB, used_bytes=4 * GIB, free_bytes=11 * GIB)
    monkeypatch.setattr("calc.ui.views.calibration.local_cards", lambda: (card,))
    assert Page(**TINY, view="calibration").tables[0].to_dict("records") == [
        {"Card": "Tesla T4", "Memory": 15, "In use": 4, "Free": 11}
    ]


def test_a_fault_in_a_view_is_a_sentence_and_the_rest_of_the_page_stays(monkeypatch):
    page = Page(**TINY)
    monkeypatch.setattr(timeline, "show", lambda *arguments, **more: 1 / 0)
    page.app.run()
    assert not page.app.exception
    assert FAULT in page.errors[0]
    assert page.verdict


def test_a_fault_in_the_calculator_is_told_once_and_the_controls_stay(monkeypatch):
    page = Page(**TINY)
    monkeypatch.setattr("calc.advice.estimate_beside", lambda *job: 1 / 0)
    page.app.get_by_key("widths").set_value("3, 5, 7").run()
    (error,) = page.errors
    assert FAULT in error
    assert all(map(page.has, ("model", "batch", "cut", "beside")))


def test_a_fault_behind_a_control_is_told_though_the_job_runs(monkeypatch, caplog):
    page = Page(**TINY)
    monkeypatch.setattr("calc.ui.answers.places", lambda query: 1 / 0)
    page.app.run()
    (error,) = page.errors
    assert FAULT in error
    assert caplog.text.count("The page failed") == 1
    assert page.verdict
    assert page.has("cut")


def test_a_fault_in_training_does_not_start_the_page_in_inference(monkeypatch):
    page = Page(**TINY)
    monkeypatch.setattr(
        "calc.ui.query.advice.estimate_beside",
        lambda model, job, beside: 1 / 0 if job.training else calc.estimate(model, job),
    )
    page.app.get_by_key("widths").set_value("3, 5, 9").run()
    assert page.app.get_by_key("mode").value == "train"
    assert FAULT in page.errors[0]


def test_explain_keeps_a_value_that_its_own_click_committed():
    """The press commits the text, and the release may still carry the address from before it."""
    page = Page(**TINY, view="diagnose").set("batch", 77)
    del page.app.query_params["batch"]
    assert page.click("Explain").url["batch"] == "77"
    assert "--batch 77" in page.command


def test_an_error_is_checked_against_every_model_in_the_process():
    bert = {"beside": "bert_base", "bert_base.mode": "train", "bert_base.batch": 32, "bert_base.sequence": 512}
    alone, together = (
        Page(**TINY, **more, mode="infer", view="diagnose").set("pasted", messages.EARLY) for more in ({}, bert)
    )
    assert "can't account" in alone.text
    assert "can account" in together.text


def test_a_file_that_runs_at_one_image_size_says_so():
    fixed = proto("g (float[n, 3, 50, 50] x) => (y) { z = Flatten(x) y = MatMul(z, w) }", w=(7500, 10))
    page = Page(**TINY, batch=100_000, budget="1 GB").upload("fixed.onnx", fixed.SerializeToString())
    assert "The model runs at only this image size" in page.view("map").text
    remarks = {each.label: each.proto.delta_description for each in page.view("remedies").app.metric}
    assert remarks["Largest image"] == "the model runs at only one"
