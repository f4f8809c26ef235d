"""Buttons that take a piece of advice, and the way back through those that were taken."""

from typing import NamedTuple

import streamlit as st

from calc import advice
from calc.advice.searches.limits import MARGIN
from calc.scenario import SETTINGS
from calc.ui import state, widgets
from calc.ui.display import plain
from calc.ui.query import Query, about_the_job, changes_between
from calc.ui.views import compare


class _Applied(NamedTuple):
    title: str
    before: state.Settings
    after: state.Settings


def remedy_button(query: Query, remedy: advice.Remedy, place: int) -> None:
    st.button(
        "Apply",
        f"apply {place} {remedy.title}",  # a click on a list that has since changed finds no button
        on_click=_apply,
        args=(remedy.title, changes_between(query.scenario, remedy.scenario)),
        type="primary" if place == 0 and remedy.fits else "secondary",
    )


def size_button(setting: str, size: advice.Size) -> None:
    label = advice.format_size(size)
    st.button(
        f"Use {label}",
        f"use {setting} {label}",
        f"Recommended: it leaves {MARGIN:.0%} free, and fits at the top of its range.",
        on_click=_apply,
        args=(f"Use {setting} {label}", {setting: SETTINGS[setting].write(size)}),
    )


def last_applied() -> None:
    """Shown until the job changes in some other way. Each Undo takes back one more."""
    if not (history := _history()):
        return
    title, before, after = history[-1]
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f":material/check: Applied: **{plain(title)}**", width="content")
        widgets.action("Undo", dict.fromkeys(after, "") | dict(before), icon=":material/undo:", key="undo applied")
        widgets.action("Compare with before", {**compare.pinning(before), "view": "compare"})


def _apply(title: str, changes: state.Settings) -> None:
    history, before = _history(), about_the_job(state.settings())
    state.update(changes)
    if (after := about_the_job(state.settings())) != before:
        st.session_state["applied"] = [*history, _Applied(title, before, after)]


def _history() -> list[_Applied]:
    """The steps that led to the job as it stands."""
    now, steps = about_the_job(state.settings()), list[_Applied](st.session_state.get("applied", ()))
    while steps and steps[-1].after != now:
        steps.pop()
    return steps
