"""Every view and each of its choices, on each kind of model. `Page` fails at the first fault."""

import pytest

from calc.ui.page import VIEWS
from tests.page.driving import TINY, Page

pytestmark = pytest.mark.slow

KINDS = {
    "images": {"model": "resnet50"},
    "dense map": {"model": "fcn_resnet50", "batch": 4},
    "one image size": {"model": "vit_b_16"},
    "encoder": {"model": "bert_base"},
    "decoder": {"model": "gpt2", "mode": "infer"},
    "widths": TINY,
    "fine-tuning": {"model": "llama3_2_1b", "lora": 8},
    "generating": {"model": "llama3_2_1b", "mode": "infer", "generate": 2},
    "serving": {"model": "llama3_2_1b", "mode": "infer", "loop": "vllm"},
    "gguf": {"model": "llama3_2_1b", "mode": "infer", "loop": "llama.cpp", "quantize": "q4_k_m"},
}


def choices(page):
    """The view's own: the key of each control, and the values that it could be moved to."""
    main = page.app.main
    listed = [*main.selectbox, *main.segmented_control]
    found = {each.key: [text for text in each.format_func.__self__ if text != each.value] for each in listed}
    found.pop("measured_on", None)  # one for each card, whatever the model
    return found | {each.key: [not each.value] for each in main.toggle}


def try_each(page, tried):
    """A choice may bring further controls, which are tried while it holds."""
    fresh = {key: values for key, values in choices(page).items() if key not in tried}
    tried |= fresh.keys()
    for key, values in fresh.items():
        before = page.app.get_by_key(key).value
        for value in values:
            assert page.set(key, value).verdict, (key, value)
            assert not page.errors, (key, value)
            try_each(page, tried)
        page.set(key, before)
    return tried


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_choice_ends_in_an_error(kind, view):
    page = Page(**KINDS[kind], view=view)
    assert page.verdict
    assert not page.errors
    tried = try_each(page, set())
    assert tried >= {"scaling": {"over", "close"}, "layers": {"depth"}, "diagnose": {"tool"}}.get(view, set())


def test_scaling_over_images_has_a_row_for_the_jobs_own():
    assert "224×224" in list(Page(model="resnet18", view="scaling", over="image").tables[0]["Image"])


def test_the_close_up_is_around_a_batch_that_a_shape_gave():
    page = Page(**TINY, view="scaling", close="on", shapes="input=500x512")
    assert "500" in list(page.tables[0]["Batch"])
