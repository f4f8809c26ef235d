"""A seeded walk: random controls are moved, sound values and slips alike, while each view is open in turn.

`Page` fails at the first fault, with the address that shows it. For longer walks, set $VRAMPLAN_WALKS to a number.
"""

import os
from random import Random

import pytest

import calc
from calc.ui.page import VIEWS
from tests.page.driving import Page, reference

pytestmark = pytest.mark.frameworks

MOVES = 3  # in each view

_SLIPS = ["", "0", "-1", "many", "1e99"]
_AMOUNTS = ["300 MB", "1.9 GB", "6GiB", "200 GB"]
_SIZES = ["8", "64", "4096", "270x480"]
_TYPED = {
    **dict.fromkeys(("budget", "occupied", "allocated", "reserved", "enough", "peak", "before"), _AMOUNTS),
    **dict.fromkeys(("size", "target"), _SIZES),
    "image": ["1", "64", "97x131", "1024x2048", "8x64x64"],
    "shapes": ["input=2x3x64x64", "nothing=1x2"],
    "lora_targets": ["q_proj,v_proj", "all-linear"],
    "memory_fraction": ["0.05", "0.5", "0.99"],
    "torch_version": ["2.0", "2.13"],
    "samples": ["1", "3 million"],
    "price": ["2.50"],
    "search": ["1", "weight"],
    "pasted": ["Killed", "CUDA out of memory. Tried to allocate 2.00 GiB"],
}
_COUNTS = [None, 1, 1.5, 2, 3, 8, 100, 4096]
_OTHER_MODELS = ("model", "beside")


def a_file(folder):
    return Page().upload("encoder.onnx", reference("encoder"))


def a_name(folder):
    return Page(model="llama3_2_1b", sequence=256)


def a_captured_module(folder):
    torch = pytest.importorskip("torch")
    from tests.capturing.modules import Features

    calc.capture(Features(), torch.zeros(2, 3, 64, 64)).save(folder / "mine.onnx")
    return Page().upload("mine.onnx", (folder / "mine.onnx").read_bytes())


def moves(block):
    """Each control, with the values that it could be given. A button has none."""
    for each in (*block.selectbox, *block.segmented_control):
        if each.key not in _OTHER_MODELS:
            yield each, list(each.format_func.__self__)
    for each in (*block.text_input, *block.text_area):
        yield each, _TYPED.get(each.key.rstrip("0123456789"), []) * 4 + _SLIPS
    yield from ((each, _COUNTS) for each in block.number_input)
    yield from ((each, [not each.value]) for each in block.toggle)
    yield from ((each, []) for each in block.button if not each.disabled and "up to" not in each.label)


def move(page, random):
    places = [found for block in (page.app.sidebar, page.app.sidebar, page.app.main) if (found := [*moves(block)])]
    control, values = random.choice(random.choice(places))
    control.set_value(random.choice(values) if values else True)
    page.run()


@pytest.mark.parametrize("seed", range(int(os.environ.get("VRAMPLAN_WALKS", 1))))
@pytest.mark.parametrize("start", [a_file, a_name, a_captured_module])
def test_no_settings_end_in_an_exception(start, seed, tmp_path):
    random, page = Random(f"{start.__name__} {seed}"), start(tmp_path)
    model, verdicts = page.url["model"], set()
    for view in random.sample(list(VIEWS), len(VIEWS)):
        page.view(view)
        for _ in range(MOVES):
            move(page, random)
            if not page.verdict:  # or the rest of the walk would see no view
                assert page.errors, page.url
                page.click("Undo")
            assert page.verdict, page.url
            verdicts.add(page.verdict)
    assert page.url["model"] == model
    assert len(verdicts) > 3
