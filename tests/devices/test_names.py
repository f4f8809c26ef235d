import csv

import pytest

from calc.core.bundled import DATA
from calc.core.errors import Error
from calc.devices import cards, find_card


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
        ("3050", "rtx-3050"),
        ("NVIDIA A30", "a30"),
        ("H20", "h20"),
        ("L40", "l40"),
        ("NVIDIA A800-SXM4-80GB", "a800"),
        ("4060 Ti 16 GB", "rtx-4060-ti-16gb"),
        ("4070 super", "rtx-4070-super"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx-4070-ti-super"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "rtx-4090-laptop"),
        ("4060 mobile", "rtx-4060-laptop"),
        ("RTX PRO 6000 Blackwell", "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000-workstation"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("H200 141GB", "h200"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GB10", "gb10"),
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
        ("h100", "h100-pcie, h100-sxm, h100-nvl"),
        ("H100 80GB", r"h100-pcie, h100-sxm\."),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx-4060-ti-8gb, rtx-4060-ti-16gb"),
        ("rxt 4090", "Did you mean rtx-4090?"),
        ("4080 supr", "Did you mean rtx-4080-super?"),
        ("Radeon RX 7900 XTX", "On AMD's, tensors take the same"),
        ("mi300x", "AMD"),
        ("Arc B580", "Intel"),
        ("M3 Max", "On a Mac"),
        ("nvidia", "no card"),
        ("", "no card"),
    ],
)
def test_a_name_that_is_not_one_card_is_never_taken_for_a_similar_one(typed, message):
    with pytest.raises(Error, match=message):
        find_card(typed)


@pytest.mark.parametrize(
    "typed",
    [
        *("rtx 4091", "RTX 3060 8GB", "RTX 4000", "Quadro RTX 6000", "4050"),
        *("A16", "M40", "H20-3e", "GB300", "GH200 144G HBM3e", "10", "A100-SXM4-80GB MIG 1g.10gb"),
    ],
)
def test_an_unknown_card_is_steered_to_a_budget_and_to_no_other_card(typed):
    with pytest.raises(Error, match=r"knows no card.*--budget") as raised:
        find_card(typed)
    assert "Did you mean" not in str(raised.value)


@pytest.mark.parametrize("typed", ["12GB", "12 gb", "12GiB", "12G"])
def test_a_size_is_the_worst_card_that_is_sold_with_it(typed):
    card = find_card(typed)
    assert card.usable_bytes == min(find_card(name).usable_bytes for name in ("rtx-3060", "rtx-5070", "k80"))
    assert "usable_bytes" in card.guessed
    assert find_card(card.id) == card


@pytest.mark.parametrize(
    ("instance", "card"),
    [
        ("g5.2xlarge", "a10g"),
        ("ml.p4d.24xlarge", "a100-40gb"),
        ("p4de.24xlarge", "a100-80gb"),
        ("a3-highgpu-8g", "h100-sxm"),
        ("g2-standard-4", "l4"),
        ("Standard_NC4as_T4_v3", "t4"),
        ("Standard_NC24ads_A100_v4", "a100-80gb"),
    ],
)
def test_a_cloud_instance_is_its_card(instance, card):
    assert find_card(instance).id == card


def test_every_card_has_a_row_of_rates_with_its_source():
    with (DATA / "rates.csv").open(newline="", encoding="utf-8") as file:
        sources = {row["id"]: row["source"] for row in csv.DictReader(file)}
    assert list(sources) == [card.id for card in cards()] and all(sources.values())


def test_what_the_catalogue_lacks_is_estimated_and_marked():
    assert find_card("t4").guessed == ()
    assert find_card("k80").guessed == ("multiprocessors",)
    guessed = [card for card in cards() if "usable_bytes" in card.guessed]
    assert find_card("a10") in guessed
    assert all(0.91 < card.usable_bytes / card.total_bytes < 0.998 for card in guessed)
