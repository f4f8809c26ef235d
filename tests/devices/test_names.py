import pytest

from calc.devices import cards, find_card
from calc.errors import Error


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("RTX 4090", "rtx-4090"),
        ("rtx4090", "rtx-4090"),
        (" 4090 ", "rtx-4090"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("RTX 4090 24 GB", "rtx-4090"),
        ("Tesla T4", "t4"),
        ("T4 16GB", "t4"),
        ("3080", "rtx-3080"),
        ("3080ti", "rtx-3080-ti"),
        ("a6000", "rtx-a6000"),
        ("NVIDIA A10", "a10"),
        ("A10G 24GB", "a10g"),
        ("L40S 48GB", "l40s"),
        ("a100 80g", "a100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("Tesla P100-PCIE-16GB", "p100"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("CPU", "cpu"),
    ],
)
def test_names_as_people_and_drivers_write_them(typed, meant):
    assert find_card(typed).id == meant


def test_every_card_is_found_by_its_id_and_its_name():
    for card in cards():
        assert find_card(card.id) == find_card(card.name) == card


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("A100", "a100-40gb, a100-80gb"),
        ("h100", "h100-pcie, h100-sxm"),
        ("rtx 4091", "Did you mean rtx-4090?"),
        ("RTX 3060 8GB", "no card"),
        ("RTX 4090 Laptop GPU", "no card"),
        ("RTX 4070 Super", "no card"),
        ("RTX 4000", "Did you mean"),
        ("24GB", "budget"),
        ("nvidia", "no card"),
        ("", "no card"),
    ],
)
def test_a_name_that_is_not_one_card_is_never_taken_for_a_similar_one(typed, message):
    with pytest.raises(Error, match=message):
        find_card(typed)


def test_what_the_catalogue_lacks_is_estimated_and_marked():
    assert find_card("t4").guessed == ()
    assert find_card("k80").guessed == ("multiprocessors",)
    guessed = [card for card in cards() if "usable_bytes" in card.guessed]
    assert find_card("a10") in guessed
    assert all(0.95 < card.usable_bytes / card.total_bytes < 0.995 for card in guessed)
