"""The controls: the model, the job and the card in view, and everything else folded away."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from calc.advice.searches.cards import by_size
from calc.devices import HOST, Card, cards
from calc.network.model import at_sizes
from calc.scenario import LARGEST_EXTENT, Setting
from calc.scenario.kinds import CardName, Choice, Count, ImageSize, LayerName, Memory, Shapes, Switch
from calc.text import printable
from calc.ui import answers, controls, faults, models, state, switching, tasks, widgets
from calc.ui.query import (
    BESIDE,
    KEPT_BY_RESET,
    Draft,
    about_the_job,
    drafts,
    keys_beside,
    own_draft,
    query_from,
)
from calc.units import GIB, format_shape

_MOST_INPUTS = 6
_CAPTURES = {
    "python": """\
import calc
model = calc.capture(module, images, targets)
model.save("mine.onnx")""",
    "sh": "vramplan capture my_project.models:build \\\n    --shape 2x3x224x224 -o mine.onnx",
}
_EXPORTS = {
    "PyTorch": """\
torch.onnx.export(
    model.eval(), (example_input,), "model.onnx",
    dynamic_shapes=({0: "batch"},),
)""",
    "Keras": """\
model(example_input)
model.export("model.onnx", format="onnx")""",
}


def essentials() -> None:
    st.title("vramplan", anchor=False)
    with st.container(gap=None, key="uploading"):
        st.file_uploader("ONNX file or config.json", key="upload", on_change=_take_upload)
        with st.popover("No ONNX file?", type="tertiary"):
            _export_help()
    draft = own_draft(state.settings())
    # A group whose length varies has a container, or the controls below would move and show twice during a run.
    with st.container():
        _model_picker(draft)
    if "config" in draft.traits:
        tasks.picker(draft)
    else:
        modes = dict(reversed(draft.choices(controls.MODE).items()))  # the page starts in training
        widgets.segments("mode", "Mode", modes, draft.values["mode"], width="stretch", label_visibility="collapsed")
    with st.container():
        _in_pairs(draft, controls.SIZES)
    with st.container():
        _in_pairs(draft, controls.REST_OF_THE_JOB)
    for column, control in zip(st.columns((3, 2), gap="xsmall"), (controls.CARD, controls.BUDGET), strict=True):
        with column:
            draw(control, draft)


def folds() -> None:
    draft, *others = drafts(state.settings())
    for title, members in controls.FOLDS.items():
        if offered := draft.applicable(members):
            with st.expander(title, key=f"fold {title}"):
                for control in offered:
                    draw(control, draft)
    with st.expander("Other models in the process", key="fold beside"):
        _beside(others)
    reset = {name: "" for name in about_the_job(state.settings()) if name not in KEPT_BY_RESET}
    widgets.action("Reset the settings", reset, type="tertiary", icon=":material/restart_alt:", disabled=not reset)


def draw(setting: Setting, draft: Draft, **looks: Any) -> None:
    """The widget for its kind. Any kind can be typed, so a new one needs nothing here."""
    name, label, shown, unset = draft.prefix + setting.name, setting.label, draft.shown(setting.name), setting.unset
    looks = {"help": setting.help, **looks}
    text = setting.write(shown)
    blank = (
        {controls.UNSET_AS.get(setting.name, ""): unset[0].upper() + unset[1:]}
        if unset and unset not in setting.choices
        else {}
    )
    match setting.kind:
        case Count(least) if not isinstance(setting.kind, Memory):
            # The box takes more than the field, so that too large a number gets the field's own sentence.
            widgets.count(name, label, shown, least, LARGEST_EXTENT, bool(unset), placeholder=unset, **looks)
        case Choice():
            widgets.choice(name, label, blank | draft.choices(setting), text or unset or "", **looks)
        case Switch(on, off) if setting.default is None:
            widgets.choice(name, label, blank | {"on": on, "off": off}, text, **looks)
        case Switch():
            widgets.switch(name, label, setting.default, **looks)
        case CardName():
            options = {card.id: card_label(card) for card in by_size(cards())}
            options |= {HOST: "CPU: this machine's memory", controls.NO_CARD: "No card"}
            widgets.choice(name, label, options, text or controls.NO_CARD, **looks | {"help": None})
        case LayerName(besides):
            layers = {each: printable(each) for each in _places(shown) if each not in besides}
            widgets.choice(name, label, {**blank, **besides, **layers}, text, **looks)
        case Shapes():
            looks["help"] += " One on each line."
            widgets.lines(name, label, placeholder="name=1x3x224x224", height=68, **looks)
            _inputs(draft)
        case ImageSize():
            widgets.text(name, label, format_shape(shown) if shown else "", **looks)
        case _:
            widgets.text(name, label, "" if shown == setting.default else text, placeholder=unset, **looks)


def card_label(card: Card) -> str:
    size = "" if card.name.endswith("GB") else f" · {card.total_bytes / GIB:.0f} GiB"
    return printable(card.name) + size + (f" · calibrated {card.calibrated}" if card.calibrated else "")


def _take_upload() -> None:
    st.session_state.pop("refusal", None)
    if file := st.session_state["upload"]:
        try:
            switching.take_upload(models.upload(file.name, file.getvalue()))
        except Exception as problem:
            st.session_state["refusal"] = faults.explanation(problem)


def _choose_model(key: str) -> None:
    st.session_state.pop("refusal", None)
    switching.choose(key.strip())


def _model_picker(draft: Draft) -> None:
    key, titles = draft.key, models.titles()
    if key not in titles:  # a link may spell a model's name in its own way, or name one that isn't here
        key = next((each for each, title in titles.items() if draft.model and title == draft.model.name), key)
        titles = titles if key in titles else {key: "(not here)" if models.is_upload(key) else printable(key)} | titles
    help = "Type to search the list, or type a language model's Hub id, like Qwen/Qwen3-8B."
    widgets.choice("model", "Model", titles, key, save=_choose_model, accept_new_options=True, help=help)
    if key == models.WIDTHS:
        _widths()


def _widths() -> None:
    help = "Inputs, hidden layers, outputs: fully connected, with a ReLU between each two."
    widgets.text(models.WIDTHS, "Layer widths", models.USUAL_WIDTHS, help=help)


def _export_help() -> None:
    st.markdown("**Capture** a PyTorch module where its code runs, and upload that file. It needs no GPU.")
    for language, code in _CAPTURES.items():
        st.code(code, language)
    st.markdown("Or **export** it, which leaves more to guess. Weights aren't read, so leave out any `.data` file.")
    for framework, code in _EXPORTS.items():
        st.caption(framework)
        st.code(code)
    st.markdown("Or choose a similar model from the list, or **Type layer widths…** at its end.")


def _in_pairs(draft: Draft, among: Sequence[Setting]) -> None:
    offered = draft.applicable(among)
    for pair in (offered[start : start + 2] for start in range(0, len(offered), 2)):
        for column, control in zip(st.columns(len(pair), gap="xsmall"), pair, strict=True):
            with column:
                draw(control, draft)


def _places(current: str | None) -> list[str]:
    names = []
    with faults.attempt():
        names = answers.places(query_from(state.changed(state.settings(), {"cut": "", "freeze": ""})))
    return [current, *names] if current and current not in names else names


def _inputs(draft: Draft) -> None:
    if draft.model is None:
        return
    chosen = {}
    with faults.attempt():
        tensors = at_sizes(draft.model, draft.scenario()).tensors
        chosen = {each.name: format_shape(tensors[each.name].shape) for each in draft.model.inputs}
    listed = [
        f"{printable(each.name)}={chosen.get(each.name) or '×'.join(map(str, each.axes))}"
        for each in draft.model.inputs
    ]
    more = f"\n… and {len(listed) - _MOST_INPUTS:,} more" * (len(listed) > _MOST_INPUTS)
    st.caption("The inputs now")
    st.code("\n".join(listed[:_MOST_INPUTS]) + more, language=None, wrap_lines=True)


def _beside(others: Sequence[Draft]) -> None:
    titles = models.titles() | {models.WIDTHS: "Typed layer widths"}
    help = "They take turns with the chosen model, as in a pipeline. Files that you uploaded earlier are listed too."
    widgets.several(BESIDE, "Also loaded", titles, keys_beside(state.settings()), help=help, placeholder="None",
                    max_selections=models.MOST_UPLOADS, save=switching.load_beside)  # fmt: skip
    for draft in others:
        if draft.key in titles:
            st.text(titles[draft.key])
            if draft.key == models.WIDTHS != models.chosen(state.settings()):
                _widths()
            _in_pairs(draft, [each for each in controls.OF_A_MODEL_BESIDE if each is not controls.SHAPES])
            draw(controls.SHAPES, draft)
