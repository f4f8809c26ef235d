"""The page's settings: texts by name, which live in the URL.

A widget only shows a setting and changes it. So a setting outlasts its widget, a button can change several at once,
and a link may spell a value in any way that the command line takes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import streamlit as st

Settings = Mapping[str, str]
UPLOAD = "upload"  # refused as a setting would be


class Refusal(NamedTuple):
    """Of something that was typed or uploaded, and so changed nothing."""

    name: str
    typed: str
    explanation: str  # Markdown


def read_url() -> None:
    linked = {name: text for name, text in st.query_params.items() if text}
    if linked != settings():  # by Back or Forward
        _go_on(linked)
    st.session_state["settings"] = linked


def settings() -> Settings:
    """In the order that they were changed."""
    current: Settings = st.session_state.get("settings", {})
    return current


def update(changes: Settings) -> None:
    """The whole URL is written, since after two quick changes the browser's copy may still lack the first."""
    _go_on(changed(settings(), changes))
    stage(changes)
    st.query_params.from_dict(settings())


def stage(changes: Settings) -> None:
    """These reach the URL with the next change. A history entry that nobody asked for would trap the Back button."""
    st.session_state["settings"] = changed(settings(), changes)


def changed(old: Settings, changes: Settings) -> Settings:
    """An empty text removes a setting."""
    kept = {name: text for name, text in old.items() if name not in changes}
    return kept | {name: text for name, text in changes.items() if text}


def refuse(name: str, typed: str, explanation: str) -> None:
    st.session_state["refusal"] = Refusal(name, typed, explanation)


def refusal(*names: str) -> Refusal | None:
    found: Refusal | None = st.session_state.get("refusal")
    return found if found and found.name in names else None


def forgive() -> None:
    st.session_state.pop("refusal", None)


def _go_on(new: Settings) -> None:
    """A refusal stands until the next change. A field's outlasts a click on a tab, which may be what committed it."""
    moved = {name for name in {*settings(), *new} if settings().get(name) != new.get(name)}
    if moved - {"view"} or (moved and refusal(UPLOAD)):
        forgive()
