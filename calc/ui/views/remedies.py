"""What to change: each remedy applies with one click."""

import streamlit as st

from calc import advice
from calc.advice.searches.limits import BOUNDS
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.ui import answers, applying, display, faults
from calc.ui.display import plain
from calc.ui.query import Query


def show(query: Query) -> None:
    with st.container():
        applying.last_applied()
        _limits(query)
    found = answers.remedies(query)
    largest = advice.largest_tensor_sentence(answers.detailed(query))
    display.heading("What to change", plain(f"{largest} {found.sentence}"))
    with st.container(gap="xsmall"):
        for place, remedy in enumerate(found.ranked):
            _remedy(query, remedy, place)
    display.notes([*map(Note, found.hints)])
    if found.code:
        with st.expander("The job as it stands, in code"):
            st.code(found.code, wrap_lines=True)


def _remedy(query: Query, remedy: advice.Remedy, place: int) -> None:
    with st.container(border=True, gap="xsmall"):
        with st.container(horizontal=True, wrap=False):
            saved, needed = map(format_bytes, (remedy.saved_bytes, remedy.process_bytes))
            saving = f"Saves **{saved}**, down to {needed}." if remedy.saved_bytes > 0 else f"It then needs {needed}."
            title = f"**{plain(remedy.title)}** &nbsp;{display.badge(remedy.verdict)}"
            st.markdown(f"{title}  \n{saving} :gray[{plain(remedy.cost)}]", width="stretch")
            applying.remedy_button(query, remedy, place)
        st.code(remedy.code, wrap_lines=True)


def _limits(query: Query) -> None:
    if answers.estimate(query).capacity_bytes is None:
        st.caption("Choose a card or a budget to see the largest sizes that fit.")
        return
    settings = advice.adjustable_sizes(query.model, query.scenario)
    columns = st.columns(len(settings), gap="xsmall", border=True) if settings else ()
    for column, setting in zip(columns, settings, strict=True):
        with column, st.container(horizontal=True, vertical_alignment="center"), faults.explained():
            _limit(answers.limit(query, setting))


def _limit(limit: advice.Limit) -> None:
    largest = advice.format_size(limit.largest) if limit.largest else "None fits"
    st.metric(limit.title, largest, help="With the other settings as they are.", delta_description=_remark(limit))
    if limit.recommended:
        applying.size_button(limit.setting, limit.recommended)


def _remark(limit: advice.Limit) -> str:
    if limit.bound_by in BOUNDS:
        return BOUNDS[limit.bound_by] if limit.largest else "the model runs at only one"
    return "with no margin left" if limit.largest else "however small"
