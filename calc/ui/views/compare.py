"""Two scenarios side by side: one that is pinned, and the one in the sidebar."""

from urllib.parse import parse_qsl, urlencode

import streamlit as st

from calc import advice
from calc.errors import Error
from calc.result import Estimate
from calc.ui import answers, charts, display, models, state, widgets
from calc.ui.query import Query, about_the_job, query_from
from calc.units import format_bytes

_PINNED = "pinned"
_FIGURES = {"allocated_bytes": "Allocated", "reserved_bytes": "Reserved", "process_bytes": "**Process**, which is:"}


def pinning(settings: state.Settings) -> state.Settings:
    return {_PINNED: urlencode({"model": models.chosen(settings), **about_the_job(settings)})}


def show(query: Query) -> None:
    now = state.settings()
    if _PINNED not in now:
        state.stage(pinning(now))
    pinned = about_the_job(dict(parse_qsl(state.settings()[_PINNED])))
    try:
        other = query_from(pinned)
        first, second = answers.estimate(other), answers.estimate(query)
    except Error as error:
        display.alert(f"The pinned scenario can't be estimated. {error}")
        widgets.action("Pin this one instead", pinning(now), icon=":material/keep:")
        return
    changes = advice.difference(first, second)
    if other == query:
        display.heading("This scenario is pinned", "Change any setting, or the model, to see the two side by side.")
    else:
        display.heading(_headline(changes["process_bytes"]), "The pinned scenario stays as you change the other.")
    left, right = st.container(key="pair").columns(2, border=True)
    with left:
        back = {**dict.fromkeys(about_the_job(now), ""), **pinned}
        _side("Pinned", other, first, second, ("Go back to it", back) if other != query else None)
    with right:
        _side("Now", query, second, first, ("Pin it", pinning(now)) if other != query else None)
    _table(first, second, changes)


def _headline(change: int) -> str:
    if not change:
        return "Both need the same"
    return f"It now needs {format_bytes(abs(change))} {'more' if change > 0 else 'less'}"


def _side(
    title: str, query: Query, estimate: Estimate, other: Estimate, action: tuple[str, state.Settings] | None
) -> None:
    with st.container(gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            figure = f"**{title}: {format_bytes(estimate.process_bytes)}** &nbsp;{display.badge(estimate.verdict)}"
            st.markdown(figure, width="stretch")
            if action:
                widgets.action(*action)
        charts.breakdown(estimate, beside=[other])
        st.caption(display.subject(query.in_words()))


def _table(first: Estimate, second: Estimate, changes: dict[str, int]) -> None:
    rows = [
        (f":color[■]{{foreground='{colour[:7]}'}} {charts.part_name(part, second)}", *sizes, changes[part])
        for part, colour in charts.PART_COLOURS.items()
        if any(sizes := (first.parts.get(part, 0), second.parts.get(part, 0)))
    ]
    rows[:0] = [(name, getattr(first, key), getattr(second, key), changes[key]) for key, name in _FIGURES.items()]
    lines = [
        f"| {name} | {format_bytes(before)} | {format_bytes(after)} | {_signed(change)} |"
        for name, before, after, change in rows
    ]
    with st.container(key="differences"):
        st.markdown(
            "\n".join(["| At the peak | Pinned | Now | Change |", "|---|--:|--:|--:|", *lines]), width="stretch"
        )


def _signed(change: int) -> str:
    return f":red[+{format_bytes(change)}]" if change > 0 else f":green[–{format_bytes(-change)}]" if change else ""
