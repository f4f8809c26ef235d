"""A language model on the page, in a browser, with a stand-in for the Hub."""

import json

import pytest
from playwright.sync_api import expect

import calc
from calc import advice
from calc.ui.faults import FAULT
from tests.gguf_files.files import header
from tests.language_models.configs import LLAMA, model_of
from tests.language_models.hub import FILES, stand_in
from tests.page import browser

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    browser.require_chromium()
    home = tmp_path_factory.mktemp("server")
    (home / "private").mkdir()
    (home / "private" / "config.json").write_text(json.dumps(LLAMA))
    with (
        stand_in(home / "hub") as (variables, _),
        browser.server(home, variables) as address,
        browser.chromium() as chromium,
    ):
        yield address, chromium.new_context(viewport={"width": 1366, "height": 900})


@pytest.fixture
def page(site):
    address, context = site
    page = context.new_page()
    browser.visit(page, address, model="widths", gpu="a10")
    yield page
    page.close()


def type_name(page, name):
    page.get_by_role("combobox", name="Model").click()
    page.keyboard.type(name)
    page.get_by_role("option", name=name).last.click()


def shows(page, **settings):
    sentence = advice.verdict_sentence(calc.estimate(model_of(), calc.Scenario(gpu="a10", **settings)))
    expect(page.locator(".st-key-verdict")).to_contain_text(sentence)
    browser.settle(page)
    assert FAULT not in page.inner_text("body")


def offered(page):
    labels = ("Sequence", "New tokens", "Context", "LoRA rank")
    return {label for label in labels if page.get_by_test_id("stSidebar").get_by_label(label, exact=True).count()}


def test_a_name_a_task_and_a_verdict(page):
    type_name(page, "acme/tiny-llama")
    shows(page, mode="train", loop="trainer")
    assert offered(page) == {"Sequence", "LoRA rank"}
    page.get_by_role("radio", name="QLoRA").click()
    shows(page, mode="train", loop="trainer", lora=16, quantize="int4-double")
    page.get_by_role("radio", name="Full").click()
    shows(page, mode="train", loop="trainer")
    page.get_by_text("Generate", exact=True).click()
    shows(page, generate=256)
    assert offered(page) == {"Sequence", "New tokens"}
    page.get_by_text("Serve", exact=True).click()
    shows(page, loop="vllm")
    assert offered(page) == {"Context"}
    page.reload()
    shows(page, loop="vllm")


def test_a_refusal_gives_the_remedy_and_no_path_is_read(page):
    type_name(page, "meta-llama/Llama-3.1-8B")
    expect(page.locator(".st-key-complaint")).to_contain_text("is gated")
    browser.settle(page)
    type_name(page, "private/config.json")
    expect(page.locator(".st-key-complaint")).to_contain_text("is not a Hub id")


def test_a_config_can_be_uploaded(page):
    file = {"name": "config.json", "mimeType": "", "buffer": json.dumps(LLAMA).encode()}
    page.locator("input[type=file]").set_input_files(file)
    shows(page, mode="train", loop="trainer")


def test_a_gguf_by_its_name_keeps_its_own_mix(site, page, monkeypatch):
    content = header("qwen3_30b_a3b-Q4_K_M")
    monkeypatch.setitem(FILES, ("acme/moe-GGUF", "main"), {"moe-Q4_K_M.gguf": content})
    browser.visit(page, site[0], model="qwen3_8b", gpu="a10", mode="infer", loop="llama.cpp", quantize="q2_k")
    type_name(page, "acme/moe-GGUF:Q4_K_M")
    sentence = advice.verdict_sentence(calc.estimate(calc.load(content), calc.Scenario(gpu="a10")))
    expect(page.locator(".st-key-verdict")).to_contain_text(sentence)
    browser.settle(page)
    assert FAULT not in page.inner_text("body")
    assert offered(page) == {"Context"}
