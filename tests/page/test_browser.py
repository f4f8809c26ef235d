"""What only a browser can show. One server and one browser serve them all."""

import csv
import io
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import calc
from tests.advice.graphs import with_layer_named
from tests.page import browser
from tests.page.browser import download, upload, verdict
from tests.page.driving import TINY, expected, reference

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    browser.require_chromium()
    with browser.server(tmp_path_factory.mktemp("server")) as address, browser.chromium() as chromium:
        yield address, chromium.new_context(viewport={"width": 1366, "height": 900})


@pytest.fixture
def page(site):
    """It must ask nothing of any other host."""
    address, context = site
    page, hosts = context.new_page(), set()
    page.on("request", lambda request: request.url.startswith("http") and hosts.add(urlsplit(request.url).hostname))
    browser.visit(page, address, **TINY)
    yield page
    page.close()
    assert hosts == {"127.0.0.1"}


def test_upload_move_controls_apply_a_remedy_reload_and_download(page):
    model = calc.load(reference("encoder"))
    upload(page, "encoder.onnx", reference("encoder"))
    verdict(page).to_contain_text(expected(model))
    browser.enter(page, "Batch", "512")
    browser.enter(page, "Budget", "2 GB")
    browser.choose(page, "Card", "RTX 3060")
    asked = expected(model, batch=512, budget="2 GB", gpu="rtx-3060")
    verdict(page).to_contain_text(asked)
    assert asked.startswith("It does not fit")

    browser.settle(page)
    page.get_by_role("button", name="Apply").click()
    verdict(page).to_contain_text("It fits")
    browser.settle(page)
    remedied = page.locator(".st-key-verdict p").inner_text()
    page.get_by_role("tab", name="Layers").click()
    expect(page.get_by_role("button", name="CSV")).to_have_count(2)

    page.reload()
    verdict(page).to_contain_text(remedied)
    expect(page.get_by_test_id("stDataFrame")).to_have_count(2)
    weights = csv.DictReader(io.StringIO(download(page, page.get_by_role("button", name="CSV").nth(1))))
    assert [row["name"] for row in weights] == [row.name for row in calc.estimate(model).weights]
    page.get_by_role("button", name="Report").click()
    assert remedied in download(page, page.get_by_role("button", name="Report with remedies"))


def test_names_stay_text_and_going_back_undoes_a_change(page):
    name = "=1+1 ![x](/x.png) <img src=/y.png> [a](/b) www.example.invalid :smile: :red[r] **b** $m$ --> `c` _i_"
    upload(page, "**odd**.onnx", with_layer_named(name))
    main = page.get_by_test_id("stMain")
    expect(main).to_contain_text("**odd**.onnx")
    page.get_by_role("tab", name="Layers").click()
    assert "\"'=1+1 " in download(page, page.get_by_role("button", name="CSV").nth(1))

    browser.enter(page, "Budget", name)
    expect(page.locator(".st-key-complaint")).to_contain_text(name)
    expect(page.locator(".st-key-complaint").locator("a, img, strong, em, .katex")).to_have_count(0)
    browser.settle(page)
    browser.enter(page, "Budget", "1 MiB")
    verdict(page).to_contain_text("It does not fit")
    browser.settle(page)
    page.go_back()
    verdict(page).to_contain_text("It fits")
    expect(page.get_by_label("Budget", exact=True)).to_have_value("")


def click_without_enter(page, label, text, button, held):
    """The press commits the text, so the page may be redrawn before the release."""
    browser.settle(page)
    page.get_by_label(label, exact=True).fill(text)
    with page.expect_download() as started:
        button.click(delay=held)
    return list(csv.DictReader(io.StringIO(started.value.path().read_text(encoding="utf-8-sig"))))


@pytest.mark.parametrize("held", [0, 80, 800], ids=["tap", "click", "slow click"])
def test_a_download_follows_what_was_typed_without_enter(page, held):
    page.get_by_role("tab", name="Layers").click()
    buttons, saved = page.get_by_role("button", name="CSV"), []
    page.on("download", lambda file: saved.append(file.suggested_filename))
    expect(buttons).to_have_count(2)
    rows = click_without_enter(page, "Batch", "7", buttons.first, held)
    assert {row["shape"].partition("×")[0] for row in rows} == {"7"}
    for search, names in (("fc2", ["fc2.weight", "fc2.bias"]), ("fc3.bias", ["fc3.bias"]), ("fc3.bias", ["fc3.bias"])):
        assert [row["name"] for row in click_without_enter(page, "Search", search, buttons.last, held)] == names
    browser.enter(page, "Batch", "8")
    browser.settle(page)
    assert saved == ["activations.csv", *["weights.csv"] * 3]


def test_so_do_the_report_and_its_command(page):
    page.get_by_label("Batch", exact=True).fill("77")
    page.get_by_role("button", name="Report").click()
    assert "--batch 77" in download(page, page.get_by_role("button", name="Report with remedies"))
    expect(page.locator(".st-key-command code")).to_contain_text("--batch 77")
    expect(page.locator(".st-key-command code")).to_be_visible()


def test_the_folded_controls_follow_a_link_and_change_it(page, site):
    subject = expect(page.locator(".st-key-subject"))
    browser.visit(page, site[0], model="gpt2", mode="infer", kv_cache="on")
    verdict(page).to_contain_text(expected("gpt2", mode="infer", kv_cache=True))
    page.get_by_text("Inference options").click()
    browser.choose(page, "KV cache", "Not kept")
    subject.to_contain_text("no kv cache")
    page.get_by_text("GPUs and framework").click()
    browser.enter(page, "PyTorch version", "2.13.1")
    subject.to_contain_text("torch version 2.13")
    page.get_by_role("radio", name="Training").click()
    page.get_by_text("Training options").click()
    browser.settle(page)
    browser.choose(page, "Freeze up to", "Nothing")
    subject.to_contain_text("freeze none")


def test_a_count_with_a_separator_is_read_as_meant_or_refused(page):
    for typed, shown in (("1,024", "batch 1,024"), ("2.048", "batch takes a whole number, not '2.048'")):
        page.get_by_label("Batch", exact=True).clear()
        page.keyboard.type(f"{typed}\n")
        expect(page.locator("body")).to_contain_text(shown)
        browser.settle(page)
