import calc
from calc import advice, graph
from tests.page.driving import TINY, Page


def test_the_time_follows_the_verdict_and_a_price_gives_the_cost():
    page = Page(**TINY, batch=512, gpu="l4")
    result = calc.estimate(graph.mlp(TINY["widths"]), calc.Scenario(mode="train", batch=512, gpu="l4"))
    assert advice.time_sentence(result) in page.text

    page.set("samples", "3 billion").set("price", "0,80 €")
    assert advice.epoch(result, 3 * 10**9, "€0.8").sentence in page.text
    (error,) = page.set("price", "a lot").errors
    assert "not a price" in error and page.verdict


def test_the_cards_times_are_numbers_so_that_they_sort():
    (table,) = Page(**TINY, view="cards").tables
    assert table["Step"].dtype == float and table["Step"].min() > 0
