"""Walks through the page in a browser, each past several places where a visitor could be misled."""

import json
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import calc
from calc import advice, graph
from tests.advice import messages
from tests.page import browser
from tests.page.browser import column, download, main, next_run, upload, verdict
from tests.page.driving import RECORDING, TINY, expected, reference

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    browser.require_chromium()
    with browser.server(tmp_path_factory.mktemp("server")) as address, browser.chromium() as chromium:
        yield address, chromium.new_context(viewport={"width": 1366, "height": 768})


def click(page, role, name):
    with next_run(page):
        page.get_by_role(role, name=name).first.click()


def enter(page, label, text):
    with next_run(page):
        browser.enter(page, label, text)


def type_into(page, label, text):
    with next_run(page):
        page.get_by_role("combobox", name=label).click()
        page.keyboard.type(f"{text}\n")


def complaint(page):
    return expect(page.locator(".st-key-complaint"))


def test_models_keep_their_settings_and_slips_change_nothing(visit):
    page = visit(model="llama3_2_1b", lora=16, quantize="int4-double", view="calibration")
    upload(page, "yolo_v8n.onnx", reference("encoder"))
    uploaded = expected(calc.load(reference("encoder")))
    verdict(page).to_contain_text(uploaded)
    type_into(page, "Model", "no such model")
    complaint(page).to_contain_text("Nothing was changed")
    for batch in ("0", "-4"):
        enter(page, "Batch", batch)
        complaint(page).to_contain_text(f"batch can't be {batch}")
        expect(page.get_by_label("Batch", exact=True)).to_have_value("64")
    verdict(page).to_contain_text(uploaded)
    type_into(page, "Model", "llama3_2_1b")
    main(page).to_contain_text("quantize int4-double")
    click(page, "radio", "Serve")
    enter(page, "Context", "0")
    complaint(page).to_contain_text("can't be 0")
    type_into(page, "Model", "yolo")
    expect(page.locator(".st-key-subject")).to_contain_text("yolo_v8n.onnx")
    main(page).not_to_contain_text("quantize")


def test_cards_by_size_by_speed_and_side_by_side(visit):
    page = visit(**TINY, batch=300_000, view="compare", price="2 USD")
    with next_run(page):
        browser.choose(page, "Card", "RTX 4090")
    main(page).to_contain_text("times as fast")
    expect(page.locator(".st-key-pair").get_by_text(re.compile("step (takes|would take) about"))).to_have_count(2)
    expect(page.locator(".st-key-pair").get_by_text("and costs about")).to_have_count(2)
    type_into(page, "Card", "13.5GB")
    verdict(page).to_contain_text("the 13.5 GB card has")
    click(page, "tab", "Cards")
    assert column(page, "Card")[0] == "13.5 GB card ~ (chosen)"
    rows = advice.compare_cards(graph.mlp(TINY["widths"]), calc.Scenario(mode="train", batch=300_000), batches=False)
    assert sum(row.step_seconds is None for row in rows.rows) > 20
    grid = page.get_by_test_id("stDataFrame")
    grid.click(position={"x": grid.bounding_box()["width"] - 70, "y": 18})  # the last heading
    browser.until(page, lambda: column(page, "Card")[0].startswith(rows.fastest_first().rows[0].card.name))


def test_two_contexts_of_a_server_differ_in_their_caches(visit):
    served = {"model": "llama3_2_1b", "mode": "infer", "loop": "vllm", "gpu": "l4"}
    page = visit(**served, context=32768, view="compare", pinned=urlencode(served | {"context": 131072}))
    main(page).to_contain_text("It now needs 3.00 GiB less")
    expect(page.get_by_role("row", name="KV cache")).to_contain_text(re.compile(r"4\.00 GiB\s*1\.00 GiB"))


def test_remedies_lead_and_each_undo_takes_one_back(visit):
    page = visit(model="llama3_1_8b", mode="infer", loop="vllm", gpu="rtx-4090", vllm_version="0.19")
    before = page.locator(".st-key-verdict p").inner_text()
    expect(page.locator(".st-key-next-remedy")).to_be_in_viewport(ratio=1)
    click(page, "tab", "Remedies")
    main(page).to_contain_text("Keep the KV cache in fp8 and serve a 4-bit checkpoint")
    click(page, "button", "Apply")
    verdict(page).to_contain_text("It fits")
    click(page, "button", "Apply")
    for _ in range(2):
        click(page, "button", "Undo")
    verdict(page).to_contain_text(before)
    with next_run(page):
        page.locator("button:visible", has_text="Reset the settings").click()
    verdict(page).to_contain_text("RTX 4090")


def test_charts_over_images_have_their_sizes_and_each_cell_its_verdict(visit):
    page = visit(model="vit_b_16", view="scaling", over="image")
    main(page).to_contain_text("runs at only one image size, 224×224")
    assert column(page, "Image") == ["224×224"]
    page = visit(model="resnet50", mode="infer", allocator="onnxruntime", view="scaling", over="image")
    expect(
        page.get_by_test_id("stVegaLiteChart").locator("text", has_text=re.compile(r"^\d+×\d+$")).nth(2)
    ).to_be_visible()
    click(page, "tab", "Map")
    cell = page.locator('[aria-roledescription="rect mark"][aria-label*="batch 512, image 224×224"]')
    shown = re.search("Verdict: ([a-z ]+)", cell.get_attribute("aria-label"))[1]
    with next_run(page):
        cell.click()
    main(page).to_contain_text("batch 512")
    verdict(page).to_contain_text(f"{shown}:")


def test_a_diagnosis_comes_first_and_doubtful_figures_are_named(visit):
    readings = {"size1": "270x480", "peak1": "4.5GB", "before1": "1.3GB", "size2": "540x960", "peak2": "7.8GB"}
    figures = {"allocated": "1GB", "reserved": "2GB", "enough": "0 GB"}
    page = visit(view="diagnose", batch=8, target="2160x3840", size3="720x1280", **readings, **figures)
    page.get_by_label("Paste the error").fill(messages.CURRENT)
    click(page, "button", "Explain")
    expect(page.get_by_role("heading", name=advice.explain(messages.CURRENT).headline)).to_be_in_viewport()
    verdict(page).to_have_count(0)
    expect(page.get_by_label("Check it against")).not_to_be_checked()
    click(page, "radio", "PyTorch's figures")
    main(page).to_contain_text("A card can't have no memory")
    click(page, "radio", "My readings")
    for told in ("about 72.5 GiB", "does not say what the card held before", "Reading 3 has no peak"):
        main(page).to_contain_text(told)
    enter(page, "Peak, reading 3", "5GB")
    main(page).to_contain_text("The readings fall")
    upload(page, "run.vramplan", RECORDING.read_bytes())
    assert page.locator(".st-key-verdict").bounding_box()["y"] > page.get_by_text("readings fall").bounding_box()["y"]


@pytest.mark.parametrize("width", [1366, 390])
def test_the_subject_is_wide_and_no_toolbar_covers_a_download(visit, width):
    page = visit(view="layers")
    page.set_viewport_size({"width": width, "height": 900})
    if width < 500 and page.get_by_test_id("stSidebar").get_attribute("aria-expanded") == "true":
        page.get_by_test_id("stSidebarCollapseButton").locator("button").dispatch_event("click")
    assert page.locator(".st-key-subject > :first-child").bounding_box()["width"] > 300
    for table in range(2):
        page.get_by_test_id("stDataFrame").nth(table).hover()
        toolbar = page.get_by_test_id("stDataFrame").nth(table).get_by_test_id("stElementToolbar").bounding_box()
        button = page.locator("button:visible", has_text="JSON").nth(table)
        assert button.bounding_box()["x"] + button.bounding_box()["width"] <= toolbar["x"]
        assert json.loads(download(page, button))
