"""The questions in docs/recipes.md, each asked as its recipe says."""

import re
from urllib.parse import parse_qsl

import pytest

import calc
from calc import advice, graph
from calc.core.units import GIB, parse_bytes
from tests.advice import messages
from tests.page.driving import APP, Page, expected

RECIPES = (APP.parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8").split("\n## ")[1:]


def recipe(number, link=0):
    """The page at one of a recipe's links."""
    return Page(**dict(parse_qsl(re.findall(r"\(http://localhost:8501/\?(.*?)\)", RECIPES[number - 1])[link])))


def need(page):
    return parse_bytes(re.search(r"needs about (\S+ .iB)", page.verdict)[1])


def test_1_pytorchs_figures_carry_over_to_a_4_gib_card():
    page = recipe(1)
    assert "4.00 GiB is enough" in page.text
    assert all(figure in page.text for figure in ("Allocated, 1.90 GiB", "cached, is 2.50 GiB", "nvidia-smi shows"))
    assert {*page.tables[0]["Verdict"]} == {"fits"}


def test_1_two_networks_share_one_process():
    first, second = (calc.Scenario(batch=1, image=(736, 1280), gpu="t4"), calc.Scenario(batch=32, image=(32, 320)))
    together = calc.estimate_together([(graph.example("fcn_resnet50"), first), (graph.example("resnet18"), second)])
    page = recipe(1, link=1)
    assert page.verdict == advice.verdict_sentence(together)
    assert page.set("beside", []).verdict != advice.verdict_sentence(together)


def test_2_the_network_is_tiny_and_the_data_set_fills_the_host():
    page = recipe(2)
    assert need(page) < GIB / 2
    assert parse_bytes(page.figures["The data set, on the host"]) == pytest.approx(3e6 * 6400 * 4, rel=0.01)
    assert all(
        words in page.text for words in ("uses no GPU memory", "calc.capture", "torch.onnx.export", 'format="onnx"')
    )


def test_3_4k_is_sixteen_times_the_pixels():
    page = recipe(3)
    assert "expect about 62.0 GiB" in page.text  # 3.2 and 6.0 GiB of its own, and 20 more such steps
    assert "16 times the pixels" in page.text
    assert "far beyond the readings" in page.text
    assert "simulation of Inception v3" in page.set("shaped", True).text


def test_4_a_share_of_a_card():
    page = recipe(4)
    assert page.verdict.startswith("It does not fit")
    assert "the budget is 8.00 GiB" in page.verdict
    assert page.set("budget", "").verdict.startswith("It fits")


def test_5_two_cards_are_not_one_and_the_first_is_fuller():
    page = recipe(5)
    assert parse_bytes(page.figures["GPU 0"]) > parse_bytes(page.figures["GPU 1"])
    assert all(words in page.text for words in ("don't pool their memory", "The first GPU is the fullest"))


def test_6_autocast_in_inference_adds_to_the_weights_and_only_half_precision_shrinks_them():
    page = recipe(6)
    assert re.search(r"Weights \|.*:red\[\+", page.text)
    assert re.search(r"Weights \|.*:green\[–", page.set("precision", "fp16").text)


def test_7_half_the_batch_accumulated_twice_takes_little_over_half():
    page = recipe(7)
    assert page.verdict == expected("resnet50", batch=96, accumulate=2)
    assert 0.5 < need(page) / need(page.click("Go back to it")) < 0.6


def test_8_memory_rises_in_steps_and_sometimes_falls():
    page = recipe(8)
    process, allocated = page.tables[0]["Process"], page.tables[0]["Allocated"]
    assert allocated.is_monotonic_increasing
    assert not process.is_monotonic_increasing
    assert "Memory falls by" in page.text


def test_9_bert_cannot_account_for_80_gib():
    page = recipe(9).set("pasted", messages.CURRENT)
    assert "BERT base can't account for this" in page.text
    assert "Tried to allocate" not in str(page.url)
    assert page.view("layers").view("diagnose").app.get_by_key("pasted").value == messages.CURRENT
    causes = {messages.MIDDLE: "fragmented", messages.SHARED: "Other processes hold", "Killed": "host memory"}
    for message, cause in causes.items():
        assert cause in page.set("pasted", message).text


def test_10_only_adapters_can_be_trained():
    assert recipe(10).verdict.startswith("It fits")
    page = recipe(10, link=1)
    assert page.verdict.startswith("It does not fit")
    assert all(words in page.text for words in ("TrainingArguments(", "BitsAndBytesConfig("))


def test_11_the_server_starts_with_a_shorter_context():
    assert re.search("does not start.* The longest context is", recipe(11).verdict)
    assert re.search(r"runs \d+ requests of 8,192 tokens", recipe(11, link=1).verdict)


def test_12_the_card_lists_what_it_can_run():
    assert advice.fits(calc.Scenario(gpu="rtx-3060")).sentence in recipe(12).text
