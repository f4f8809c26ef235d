"""Streamlit's widgets, each tied to one of the page's settings."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import streamlit as st

from calc.core.errors import Error
from calc.scenario.kinds import Switch
from calc.ui import state

_SWITCH = Switch()
_ONE_CLICK = """<script>
window.oneClick ??= event => event.detail > 1
    && event.target.closest('[data-testid="stButton"], [data-testid="stVegaLiteChart"]') && event.stopPropagation();
window.addEventListener("click", window.oneClick, true);
</script>"""


class _Labels(dict[str, str]):
    def __missing__(self, typed: str) -> str:
        return typed


def choice(name: str, label: str, options: Mapping[str, str], shown: str | None = None, **looks: Any) -> str:
    """`options` holds each text's label. One that isn't among them shows as the first."""
    picked = _among(options, name, shown)
    st.selectbox(label, list(options), format_func=_Labels(options).__getitem__, **_tied(name, picked, looks))
    return picked


def segments(name: str, label: str, options: Mapping[str, str], shown: str | None = None, **looks: Any) -> str:
    picked = _among(options, name, shown)
    tied = _tied(name, picked, looks)
    st.segmented_control(label, list(options), format_func=options.__getitem__, required=True, **tied)
    return picked


def several(name: str, label: str, options: Mapping[str, str], shown: Sequence[str], **looks: Any) -> list[str]:
    """`looks` must say how to `save` a list."""
    picked = [each for each in shown if each in options]
    st.multiselect(
        label, list(options), format_func=options.__getitem__, select_all=False, **_tied(name, picked, looks)
    )
    return picked


def count(name: str, label: str, shown: int | None, **looks: Any) -> None:
    """It takes any number and none, so that `save` can refuse them. Streamlit would make 1 of them, or show an icon."""
    save = looks.pop("save")
    looks["save"] = lambda new: save(_as_text(new).removesuffix(".0"))
    tied = _tied(name, None if shown is None else float(shown), looks)
    st.number_input(label, value=None, step=1.0, format="%.0f", **tied)


def text(name: str, label: str, default: str = "", **looks: Any) -> str:
    typed = state.settings().get(name, default)
    st.text_input(label, autocomplete="off", **_tied(name, typed, looks))
    return typed


def lines(name: str, label: str, **looks: Any) -> None:
    """What was refused stays in the box, since it took long to type."""
    refusal = state.refusal(name)
    st.text_area(label, **_tied(name, refusal.typed if refusal else state.settings().get(name, ""), looks))


def complaint(*names: str) -> None:
    if refusal := state.refusal(*names):
        st.container(key="complaint").error(refusal.explanation)


def switch(name: str, label: str, default: bool = False, **looks: Any) -> bool:
    on = default
    with suppress(Error):
        on = _SWITCH.read(name, state.settings().get(name, default))
    st.toggle(label, **_tied(name, on, looks))
    return on


def tabs(name: str, options: Mapping[str, str]) -> tuple[str, Any]:
    """The open tab's text, and its container."""
    picked, texts = _among(options, name, None), {label: each for each, label in options.items()}
    tied = _tied(name, options[picked], {"save": lambda label: state.update({name: texts[label]})})
    return picked, st.tabs(list(texts), **tied)[list(options).index(picked)]


def action(label: str, changes: state.Settings, **looks: Any) -> None:
    """A button that changes settings. Even with no changes it rewrites the URL, which a click may carry back stale."""
    st.button(label, on_click=state.update, args=(changes,), **looks)


def ignore_double_clicks() -> None:
    """A button may have moved by the second click, which would then press whichever took its place."""
    st.html(_ONE_CLICK, unsafe_allow_javascript=True)


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return _SWITCH.write(value)
    return "" if value is None else str(value)


def _among(options: Mapping[str, str], name: str, shown: str | None) -> str:
    wanted = state.settings().get(name, "") if shown is None else shown
    return wanted if wanted in options else next(iter(options))


def _tied(name: str, value: object, looks: Mapping[str, Any]) -> dict[str, Any]:
    """A widget's arguments. `looks` may give it another `key`, or its own way to `save` a value."""
    arguments = {"key": name, **looks}
    key = arguments["key"]
    save: Callable[[Any], None] = arguments.pop("save", lambda new: state.update({name: _as_text(new).strip()}))
    if key not in st.session_state or st.session_state[key] != value:  # setting it always would wipe what is half typed
        st.session_state[key] = value
    return arguments | {"on_change": lambda: save(st.session_state[key])}
