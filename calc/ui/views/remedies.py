"""What to change: each remedy applies with one click."""

import streamlit as st

from calc import advice
from calc.advice.searches.limits import BOUNDS, MARGIN
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.scenario import SETTINGS
from calc.ui import answers, display, faults, state, widgets
from calc.ui.display import plain
from calc.ui.query import Query, about_the_job, changes_between
from calc.ui.views import compare


def show(query: Query) -> None:
    with st.container():
        _last_applied()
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
            saving = f"Saves **{format_bytes(remedy.saved_bytes)}**, down to {format_bytes(remedy.process_bytes)}."
            title = f"**{plain(remedy.title)}** &nbsp;{display.badge(remedy.verdict)}"
            st.markdown(f"{title}  \n{saving} :gray[{plain(remedy.cost)}]", width="stretch")
            st.button(
                "Apply",
                f"apply {place} {remedy.title}",  # a click on a list that has since changed finds no button
                on_click=_apply,
                args=(remedy.title, changes_between(query.scenario, remedy.scenario)),
                type="primary" if place == 0 and remedy.fits else "secondary",
            )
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
        size = advice.format_size(limit.recommended)
        st.button(
            f"Use {size}",
            f"use {limit.setting}",
            f"Recommended: it leaves {MARGIN:.0%} free, and fits at the top of its range.",
            on_click=_apply,
            args=(f"Use {limit.setting} {size}", {limit.setting: SETTINGS[limit.setting].write(limit.recommended)}),
        )


def _remark(limit: advice.Limit) -> str:
    if limit.bound_by in BOUNDS:
        return BOUNDS[limit.bound_by] if limit.largest else "the model runs at only one"
    return "with no margin left" if limit.largest else "however small"


def _apply(title: str, changes: state.Settings) -> None:
    before = about_the_job(state.settings())
    state.update(changes)
    st.session_state["applied"] = title, before, about_the_job(state.settings())


def _last_applied() -> None:
    """Shown until the job changes in some other way."""
    title, before, after = st.session_state.get("applied", ("", None, None))
    if after != about_the_job(state.settings()):
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f":material/check: Applied: **{plain(title)}**", width="content")
        widgets.action("Undo", dict.fromkeys(after, "") | before, icon=":material/undo:")
        widgets.action("Compare with before", {**compare.pinning(before), "view": "compare"})
