"""The controls: the model, the job and the card in view, and everything else folded away."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

from calc.advice.searches.cards import by_size
from calc.core.text import printable
from calc.core.units import GIB, format_shape
from calc.devices import HOST, Card, cards, find_card
from calc.runtimes.registry import at_sizes
from calc.scenario import SETTINGS, Setting
from calc.scenario.kinds import CardName, Choice, Count, ImageSize, LayerName, Memory, Shapes, Switch
from calc.sources.recordings.model import RecordedModel
from calc.ui import answers, controls, faults, models, state, switching, tasks, typed, widgets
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
    draft = own_draft(state.settings())
    # A group whose length varies has a container, or the controls below would move and show twice during a run.
    with st.container():
        _model_picker(draft)
    with st.container():
        _uploader()
    with st.container():
        if "config" in draft.traits:
            tasks.picker(draft)
        elif isinstance(draft.model, RecordedModel):
            st.caption("It is counted as it ran. For another mode, precision or optimizer, record it again.")
        elif len(modes := dict(reversed(draft.choices(controls.MODE).items()))) > 1:  # the page starts in training
            widgets.segments("mode", "Mode", modes, draft.values["mode"], **tasks.LOOKS)
    _row(draft, (controls.CARD, controls.BUDGET), widths=(3, 2))
    with st.container():
        _in_pairs(draft, controls.SIZES)
        _in_pairs(draft, _also_in_view(draft))


def folds() -> None:
    settings = state.settings()
    draft, *others = drafts(settings)
    for title, members in controls.FOLDS.items():
        if offered := [each for each in draft.applicable(members) if each not in _also_in_view(draft)]:
            with _fold(title, sum(controls.is_changed(each, settings.get(each.name)) for each in offered), "changed"):
                for control in offered:
                    _row(draft, [control])
    with _fold("Other models in the process", len(others), "more"):
        _beside(others)
    reset = {name: "" for name in about_the_job(settings) if name not in (*KEPT_BY_RESET, "gpu", "budget")}
    looks: dict[str, Any] = {"type": "tertiary", "icon": ":material/restart_alt:", "disabled": not reset}
    widgets.action("Reset the settings", reset, help="The model, the card and the budget stay.", **looks)


def draw(setting: Setting, draft: Draft, **looks: Any) -> None:
    """The widget for its kind. Any kind can be typed, so a new one needs nothing here."""
    name, label, shown, unset = draft.prefix + setting.name, setting.label, draft.shown(setting.name), setting.unset
    looks = {"help": setting.help, **looks}
    checked = looks | {"save": partial(typed.save, setting, draft)}
    text = setting.write(shown)
    blank = (
        {controls.UNSET_AS.get(setting.name, ""): unset[0].upper() + unset[1:]}
        if unset and unset not in setting.choices and not (setting.name == "loop" and draft.model and draft.model.loops)
        else {}
    )
    match setting.kind:
        case Count() if not isinstance(setting.kind, Memory):
            widgets.count(name, label, shown, placeholder=unset or "automatic", **checked)
        case Choice():
            widgets.choice(name, label, blank | draft.choices(setting), text or unset or "", **looks)
        case Switch(on, off) if setting.default is None:
            widgets.choice(name, label, blank | {"on": on, "off": off}, text, **looks)
        case Switch():
            widgets.switch(name, label, setting.default, **looks)
        case CardName():
            checked["help"] = "Type to search the list. For a card that is not in it, type its size, like 12GB."
            widgets.choice(name, label, _cards(text), text or controls.NO_CARD, accept_new_options=True, **checked)
        case LayerName(besides):
            layers = {each: printable(each) for each in _places(shown, draft) if each not in besides}
            widgets.choice(name, label, {**blank, **besides, **layers}, text, **looks)
        case Shapes():
            checked["help"] = f"{setting.help} One on each line."
            widgets.lines(name, label, placeholder="name=1x3x224x224", height=68, **checked)
            _inputs(draft)
        case ImageSize():
            widgets.text(name, label, format_shape(shown) if shown else "", **checked)
        case _:
            widgets.text(name, label, "" if shown == setting.default else text, placeholder=unset, **checked)


def card_label(card: Card) -> str:
    size = "" if card.name.endswith("GB") else f" · {card.total_bytes / GIB:.0f} GiB"
    return printable(card.name) + size + (f" · calibrated {card.calibrated}" if card.calibrated else "")


def _cards(chosen: str) -> dict[str, str]:
    """With the chosen one, which may be known only by its size."""
    options = {card.id: card_label(card) for card in by_size(cards())}
    options |= {HOST: "CPU: this machine's memory", controls.NO_CARD: "No card"}
    return {chosen: find_card(chosen).name} | options if chosen and chosen not in options else options


def _fold(title: str, count: int, what: str) -> Any:
    return st.expander(title + f" :blue-badge[{count} {what}]" * bool(count), key=f"fold {title}")


def _also_in_view(draft: Draft) -> Sequence[Setting]:
    if draft.model and draft.model.loops:
        return controls.OF_A_GGUF
    return controls.OF_A_LANGUAGE_MODEL if "config" in draft.traits else ()


def _uploader() -> None:
    """Each file gets a new box. A used one would show the file's name beside another model."""
    key = f"upload {st.session_state.setdefault('files taken', 0)}"
    with st.container(gap=None, key="uploading"):
        st.file_uploader("Or an ONNX, GGUF, config or recording", key=key, on_change=_take_upload, args=(key,))
        with st.popover("No file?", type="tertiary"):
            _export_help()


def _take_upload(key: str) -> None:
    state.forgive()
    if file := st.session_state[key]:
        st.session_state["files taken"] += 1
        if run := get_script_run_ctx():  # Streamlit would keep every file's bytes until the visitor leaves
            run.uploaded_file_mgr.remove_session_files(run.session_id)
        try:
            with st.spinner("Reading the file…", show_time=True):
                switching.take_upload(models.upload(file.name, file.getvalue()))
        except Exception as problem:
            state.refuse(state.UPLOAD, file.name, faults.explanation(problem))


def _model_picker(draft: Draft) -> None:
    key, titles = draft.key, models.titles()
    if key not in titles:  # a link may spell a model's name in its own way, or name one that isn't here
        key = next((each for each, title in titles.items() if draft.model and title == draft.model.name), key)
        titles = titles if key in titles else {key: models.title_of_missing(key)} | titles
    help = "Type to search the list, or type a Hub id, like Qwen/Qwen3-8B or Qwen/Qwen3-8B-GGUF:Q4_K_M."
    widgets.choice("model", "Model", titles, key, save=switching.choose_by_name, accept_new_options=True, help=help)
    widgets.complaint("model")
    if key == models.WIDTHS:
        _widths()


def _widths() -> None:
    help = "Inputs, hidden layers, outputs: fully connected, with a ReLU between each two."
    widgets.text(models.WIDTHS, "Layer widths", models.USUAL_WIDTHS, help=help, save=typed.save_widths)
    widgets.complaint(models.WIDTHS)


def _export_help() -> None:
    st.markdown("Of a **GGUF**, type its Hub name as the model, or upload its first megabytes, which hold its header:")
    st.code("head -c 64M model.gguf > header.gguf", "sh")
    st.markdown("**Record** your training script, unchanged, and upload that file. This page never runs code.")
    st.code("vramplan run -o run.vramplan -- python train.py", "sh")
    st.markdown("Or **capture** a PyTorch module where its code runs, and upload that file. It needs no GPU.")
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
        _row(draft, pair)


def _row(draft: Draft, row: Sequence[Setting], widths: Sequence[int] = ()) -> None:
    with st.container():
        for column, control in zip(st.columns(widths or len(row), gap="xsmall"), row, strict=True):
            with column:
                draw(control, draft)
        widgets.complaint(*(draft.prefix + control.name for control in row))


def _places(current: str | None, draft: Draft) -> list[str]:
    names = []
    if not draft.prefix:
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
    titles |= {each.key: models.title_of_missing(each.key) for each in others if models.is_missing(each.key)}
    help = "They take turns with the chosen model, as in a pipeline. Files that you uploaded earlier are listed too."
    widgets.several(BESIDE, "Also loaded", titles, keys_beside(state.settings()), help=help, placeholder="None",
                    max_selections=models.MOST_UPLOADS, save=switching.load_beside)  # fmt: skip
    for draft in others:
        if draft.key in titles and not models.is_missing(draft.key):
            st.text(titles[draft.key])
            if draft.key == models.WIDTHS != models.chosen(state.settings()):
                _widths()
            brought = (each for each in controls.OF_A_MODEL_BESIDE if each.name in draft.values)
            shown = dict.fromkeys(each.name for each in (*controls.IN_VIEW_BESIDE, *brought))
            _in_pairs(draft, [SETTINGS[name] for name in shown if name != controls.SHAPES.name])
            _in_pairs(draft, [controls.SHAPES])
