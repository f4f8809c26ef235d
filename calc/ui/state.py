"""The page's settings: texts by name, which live in the URL.

A widget only shows a setting and changes it. So a setting outlasts its widget, a button can change several at once,
and a link may spell a value in any way that the command line takes.
"""

from collections.abc import Mapping

import streamlit as st

Settings = Mapping[str, str]


def read_url() -> None:
    st.session_state["settings"] = {name: text for name, text in st.query_params.items() if text}


def settings() -> Settings:
    """In the order that they were changed."""
    current: Settings = st.session_state.get("settings", {})
    return current


def update(changes: Settings) -> None:
    """The whole URL is written, since after two quick changes the browser's copy may still lack the first."""
    stage(changes)
    st.query_params.from_dict(settings())


def stage(changes: Settings) -> None:
    """These reach the URL with the next change. A history entry that nobody asked for would trap the Back button."""
    st.session_state["settings"] = changed(settings(), changes)


def changed(old: Settings, changes: Settings) -> Settings:
    """An empty text removes a setting."""
    kept = {name: text for name, text in old.items() if name not in changes}
    return kept | {name: text for name, text in changes.items() if text}
