"""In a browser on a laptop's screen: each answer is in view, says what it means, and survives a slip."""

import csv
import io
import json
import re
import shutil
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

import calc
from calc import graph
from tests.advice import messages
from tests.devices.profiles import VERSION_1
from tests.graph.graphs import proto
from tests.page import browser
from tests.page.browser import column, download, enter, main, settle, upload, verdict
from tests.page.driving import TINY, expected, reference

pytestmark = pytest.mark.browser

LAPTOP = {"width": 1366, "height": 768}


@pytest.fixture(scope="module")
def chromium():
    browser.require_chromium()
    with browser.chromium() as running:
        yield running


@pytest.fixture(scope="module")
def site(chromium, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    (home / "profiles").mkdir()
    shutil.copy(VERSION_1, home / "profiles")
    other = json.loads(VERSION_1.read_text()) | {"allocator": "onnxruntime"}
    (home / "profiles" / "a.json").write_text(json.dumps(other))  # it is listed first
    with browser.server(home) as address:
        yield address, chromium.new_context(viewport=LAPTOP)


def link(page):
    return dict(parse_qsl(urlsplit(page.url).query))


def in_view(locator):
    expect(locator).to_be_in_viewport(ratio=1)


def open_view(page, name):
    with browser.next_run(page):
        page.get_by_role("tab", name=name).click()


def rows(page, table):
    settle(page)
    return list(csv.DictReader(io.StringIO(download(page, page.get_by_role("button", name="CSV").nth(table)))))


def test_model_task_and_card_are_in_view_and_a_fold_tells_of_its_changes(visit):
    page = visit(model="llama3_2_1b", lora=16, checkpointing="blocks")
    for name in ("Model", "Card", "Quantised weights"):
        in_view(page.get_by_role("combobox", name=name))
    for control in (page.get_by_role("radio", name="Fine-tune"), page.get_by_label("LoRA rank", exact=True)):
        in_view(control)
    in_view(page.locator(".st-key-verdict"))
    expect(page.get_by_role("combobox", name="Optimizer")).to_be_hidden()
    fold = page.locator("summary", has_text="Training options")
    expect(page.locator("summary", has_text="changed")).to_have_count(1)
    expect(fold).to_contain_text("1 changed")
    fold.click()
    enter(page, "Accumulation steps", "2")
    expect(fold).to_contain_text("2 changed")
    settle(page)
    browser.until_still(page)  # were it closing
    expect(page.get_by_label("Accumulation steps", exact=True)).to_be_visible()


def test_a_click_on_the_map_takes_that_point(visit):
    page = visit(model="bert_base", view="map", gpu="t4")
    for shown in ("fits", "tight", "does not fit"):
        cell = page.locator(f'[aria-roledescription="rect mark"][aria-label*="Verdict: {shown}"]').last
        batch, size = re.search(r"batch ([\d,]+), sequence (\d+)", cell.get_attribute("aria-label")).groups()
        cell.click()
        expect(page.locator(".st-key-subject")).to_contain_text(f"batch {batch}, sequence {size}")
        verdict(page).to_contain_text(f"{shown}:")
        settle(page)


def test_a_way_to_run_a_model_on_the_card_opens_as_a_job(visit):
    page = visit(**TINY, view="fits", budget="3 GB", gpu="l4", optimizer="sgd")
    way = page.locator(".st-key-ways button", has_text="LoRA").first
    tokens = re.search(r"up to ([\d,]+)", way.inner_text())[1]
    way.click()
    expect(page.locator(".st-key-subject")).to_contain_text(f"with Trainer, batch 1, sequence {tokens}")
    verdict(page).to_contain_text(re.compile("It (fits|is tight).*the budget is 3.0+ GiB"))
    assert "optimizer" not in link(page)


@pytest.mark.parametrize("pause", [100, 450])
def test_a_double_click_applies_the_remedy_that_was_clicked_once(visit, pause):
    page = visit(model="bert_base", batch=64, sequence=512, gpu="t4", view="remedies")
    page.locator('[class*="st-key-apply"][class*="ccumulat"] button').first.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.wait_for_timeout(pause)
    main(page).to_contain_text(re.compile("Applied: .*ccumulat"))
    settle(page)
    assert int(link(page)["batch"]) * int(link(page)["accumulate"]) == 64
    assert "precision" not in link(page)


def test_layers_are_searched_then_grouped_and_downloaded_in_the_order_stated(visit):
    page = visit(model="resnet18", view="layers", search="conv")
    browser.choose(page, "Group by", "Module, level 1")
    main(page).to_contain_text("5 rows")
    assert sum(int(row["layers"]) for row in rows(page, 0)) == 20
    main(page).to_contain_text("A click on a column's heading sorts only the screen")
    browser.choose(page, "Order", "Heaviest first")
    sizes = [int(row["bytes"]) for row in rows(page, 1)]
    assert sizes == sorted(sizes, reverse=True) != sorted(sizes)


def test_a_files_name_finds_its_rows_in_both_tables(visit):
    page = visit(**TINY, beside="resnet18", view="layers")
    upload(page, "my.model.onnx", reference("mlp"))
    expect(page.locator(".st-key-subject")).to_contain_text("my.model.onnx")
    enter(page, "Search", "my.model.onnx")
    alone = calc.estimate(calc.load(reference("mlp")), calc.Scenario(mode="train"))
    assert (len(rows(page, 0)), len(rows(page, 1))) == (len(alone.activations), len(alone.weights))


def test_after_a_restart_each_upload_is_asked_for_by_name_and_returns_to_its_place(chromium, tmp_path):
    page, files = chromium.new_page(viewport=LAPTOP), {"first é.onnx": "encoder", "second.onnx": "mlp"}
    subject, problem = page.locator(".st-key-subject"), expect(page.locator(".st-key-problem"))
    with browser.server(tmp_path) as address:
        browser.visit(page, address, **TINY, batch=5)
        for name, model in files.items():
            upload(page, name, reference(model))
            expect(subject).to_contain_text(name)
            settle(page)
        page.get_by_text("Other models in the process").click()
        browser.choose(page, "Also loaded", "first")
        expect(subject).to_contain_text("first")
        settle(page)
        before = subject.inner_text()
    with browser.server(tmp_path, port=urlsplit(address).port):
        page.reload()
        for name, model in files.items():  # not in the order that they are asked for
            problem.to_contain_text("second.onnx is no longer on the server")
            settle(page)
            upload(page, name, reference(model))
            expect(page.get_by_test_id("stSidebar")).not_to_contain_text("first é.onnx (not here)")
        expect(subject).to_have_text(before, use_inner_text=True)
    page.close()


def test_a_slip_is_told_beside_its_field_and_the_earlier_value_is_back(visit):
    page = visit(model="resnet18", batch=7, image="96x128", budget="2 GB")
    slips = [
        ("Batch", "", "Batch can't be empty", "7"),
        ("Batch", "1.5", "not '1.5'", "7"),
        ("Image", "96y128", "is not an image size", "96x128"),
        ("Image", "3x96x128", "Its inputs are: input (batch×3×height×width)", "96x128"),
        ("Budget", "lots", "is not an amount of memory", "2 GB"),
        ("Budget", "0 GB", "Give an amount above 0, like 8GiB", "2 GB"),
    ]
    complaint = page.get_by_test_id("stSidebar").locator(".st-key-complaint")
    for label, typed, told, earlier in slips:
        with browser.next_run(page):
            enter(page, label, typed)
        expect(complaint.filter(has_text=told)).to_be_visible()
        expect(complaint).to_have_count(1)
        expect(page.get_by_label(label, exact=True)).to_have_value(earlier)
        verdict(page).to_contain_text(expected("resnet18", batch=7, image=(96, 128), budget="2 GB"))
    enter(page, "Batch", "8")
    expect(complaint).to_have_count(0)


def test_the_message_about_a_wrong_file_goes_with_the_next_change(visit):
    page = visit(**TINY)
    upload(page, "wrong.onnx", b"<html>")
    main(page).to_contain_text("That file was not loaded")
    settle(page)
    enter(page, "Batch", "3")
    main(page).not_to_contain_text("That file was not loaded")


def test_a_volume_is_a_size_like_any_other(visit):
    volumes = proto("g (float[s77, 1, s53, s0, s92] x) => (y) { y = Conv(x, w) }", w=(4, 1, 3, 3, 3))
    page = visit(**TINY, batch=2)
    upload(page, "unet3d.onnx", volumes.SerializeToString())
    expect(page.get_by_label("Image", exact=True)).to_have_value("32×224×224")
    settle(page)
    main(page).not_to_contain_text(re.compile(r"\bs53\b"))
    enter(page, "Image", "128x128x128")
    model = calc.load(volumes.SerializeToString())
    verdict(page).to_contain_text(expected(model, batch=2, shapes={"x": (2, 1, 128, 128, 128)}))


def test_the_overview_says_what_each_figure_means(visit):
    page = visit(model="resnet18")
    trainable = expect(page.locator("th", has_text="Trainable"))
    main(page).to_contain_text(re.compile(r"Parameters\s*11.7M"))
    main(page).to_contain_text("By the memory kept for the backward pass")
    trainable.to_have_count(1)
    page.get_by_role("radio", name="Inference").click()
    main(page).to_contain_text("By the size of the output")
    trainable.to_have_count(0)


def test_at_the_largest_batch_need_and_room_read_differently(visit):
    batch = calc.largest_batch(graph.mlp(TINY["widths"]), calc.Scenario(mode="train", gpu="t4"))
    sentence = visit(**TINY, batch=batch).locator(".st-key-verdict p").inner_text()
    need, _, room = map(float, re.findall(r"([\d.]+) GiB", sentence))
    assert round(need, 1) == round(room, 1)
    assert need < room


def test_two_gpus_against_one_gives_the_samples_and_the_total(visit):
    page = visit(model="resnet18", view="compare", pinned="model=resnet18", gpus=2)
    main(page).to_contain_text("more per GPU")
    main(page).to_contain_text("The batch is per GPU: a step now takes 128 samples, against 64")
    each = calc.estimate(graph.example("resnet18"), calc.Scenario(mode="train", batch=64, gpus=2, gpu="t4"))
    main(page).to_contain_text(f"In all it needs {2 * each.process_bytes / 2**30:.2f} GiB on 2 GPUs")


def test_logits_for_every_position_are_named_and_dropped_first(visit):
    page = visit(model="smollm2_135m", mode="infer", batch=8, sequence=8192, kv_cache="on", view="remedies")
    main(page).to_contain_text("The largest tensor is the output of model.lm_head: 12.0 GiB")
    main(page).to_contain_text("The mildest way to make it fit: keep only the last position's logits")


def test_with_only_an_error_its_diagnosis_comes_first(visit):
    page = visit()
    page.get_by_role("button", name="Have an error?").click()
    page.get_by_label("Paste the error").fill(messages.CURRENT)
    page.get_by_role("button", name="Explain").click()
    in_view(page.get_by_role("heading", name=calc.advice.explain(messages.CURRENT).headline))
    verdict(page).to_have_count(0)


def test_a_cache_larger_than_the_card_gives_the_least_that_it_needs(visit):
    page = visit(view="diagnose", tool="figures", allocated="1.9GB", reserved="4.5GB", enough="4GB")
    main(page).to_contain_text(re.compile(r"4.00 GiB is tight: it needs at least 2\.[012]\d GiB, if the cache is"))


def test_a_far_extrapolation_has_its_warning_and_its_card_in_view(visit):
    readings = {"size1": "8", "peak1": "2GB", "size2": "16", "peak2": "3GB"}
    page = visit(view="diagnose", tool="readings", varied="batch", target="128", **readings)
    in_view(page.get_by_role("alert").filter(has_text=re.compile("17.0 GiB.*to 2.*far beyond the readings")))
    in_view(page.get_by_text("The smallest card that holds the upper end"))


def test_a_language_models_targets_are_token_ids(visit):
    page = visit(model="gpt2", batch=1, view="diagnose", tool="dataset", samples="3 million")
    main(page).to_contain_text("The targets are token ids, which add 2.86 GiB")


def test_calibration_opens_on_the_jobs_allocator_and_plans_on_that_card(visit):
    page = visit(**TINY, view="calibration", occupied="3GB")
    expect(page.get_by_role("combobox", name="Calibration")).to_have_value(re.compile("2. Invented X1 · pytorch"))
    main(page).to_contain_text("calibrate import cards.json")
    page.get_by_role("button", name="Plan on this card").click()
    verdict(page).to_contain_text(re.compile("the Invented X1 has .* to use"))  # not "free": nothing is occupied
    main(page).to_contain_text("calibrated on 2026-03-14")


def test_time_is_one_line_under_the_verdict_and_each_view_has_its_share(visit):
    page = visit(model="resnet18", price="2 USD", samples="3M")
    result = calc.estimate(graph.example("resnet18"), calc.Scenario(mode="train", batch=64, gpu="t4"))
    line, banner = page.get_by_text(calc.advice.time_sentence(result)), page.locator(".st-key-verdict").bounding_box()
    assert 0 <= line.bounding_box()["y"] - banner["y"] - banner["height"] < line.bounding_box()["height"] < 30
    main(page).to_contain_text(calc.advice.epoch(result, "3M", "2 USD").sentence)

    open_view(page, "Layers")
    assert float(column(page, "Operations")[0]) == pytest.approx(result.activations[0].operations / 1e9)
    assert float(column(page, "Time")[0]) == pytest.approx(result.activations[0].seconds * 1000)

    open_view(page, "Scaling")
    page.get_by_text("Plot throughput").click()
    expect(page.get_by_test_id("stVegaLiteChart")).to_contain_text("Samples a second")

    open_view(page, "Remedies")
    main(page).to_contain_text(re.compile(r"Saves [^A-Z]*[MG]iB, down to \S+ .iB. A sample takes about \d+% more time"))


def test_a_long_search_shows_its_progress(visit):
    page = visit(**TINY, gpu="a100-40gb")
    page.get_by_role("tab", name="What can this card run?").click()
    expect(page.get_by_test_id("stProgress")).to_contain_text("Trying each model")
    main(page).to_contain_text("Llama 3.3 70B")
    expect(page.get_by_test_id("stProgress")).to_have_count(0)
