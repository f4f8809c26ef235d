"""The page's frame: the controls, the verdict, and the one view that is open."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import streamlit as st

from calc import advice
from calc.devices import local_cards
from calc.engine.result import Estimate
from calc.scenario import SETTINGS
from calc.ui import answers, display, downloads, faults, own_card, sidebar, state, switching, widgets
from calc.ui.query import (
    BESIDE,
    KEPT_BY_RESET,
    Query,
    about_the_job,
    drafts,
    has_chosen_a_model,
    is_the_example,
    own_draft,
    query_from,
)
from calc.ui.views import calibration, cards, compare, diagnose, fit_map, fits, layers, overview, remedies, scaling

_HERE = Path(__file__).parent
_SIDEBAR_PIXELS = 320
_MOST_TRIALS = 8

# Each run has a new thread, and allocators keep freed memory for each thread. The system's can be told to give it back.
_HEAP = pa.system_memory_pool()
pa.set_memory_pool(_HEAP)


class View(NamedTuple):
    title: str
    show: Callable[..., None]
    needs_job: bool = True  # otherwise it is given None where the settings make none


VIEWS: Mapping[str, View] = {
    "overview": View("Overview", overview.show),
    "layers": View("Layers", layers.show),
    "remedies": View("Remedies", remedies.show),
    "map": View("Map", fit_map.show),
    "scaling": View("Scaling", scaling.show),
    "cards": View("Cards", cards.show),
    "fits": View("What can this card run?", fits.show, needs_job=False),
    "compare": View("Compare", compare.show),
    "diagnose": View("Diagnose", diagnose.show, needs_job=False),
    "calibration": View("Calibration", calibration.show, needs_job=False),
}


def show() -> None:
    st.set_page_config("vramplan", _HERE / "icon.svg", "wide", _SIDEBAR_PIXELS)
    st.html(_HERE / "style.css")
    state.read_url()
    _start_on_own_card()
    with st.spinner("Reading the model…", show_time=True):
        own_draft(state.settings())  # slow only the first time
        switching.remember()
    with st.container(key="hidden"):
        downloads.prepare()
        widgets.ignore_double_clicks()
    with st.sidebar, faults.explained():
        sidebar.essentials()
    query = None
    banner = st.container(gap="xsmall")
    name, tab = widgets.tabs("view", {name: view.title for name, view in VIEWS.items()})
    with banner, faults.explained():
        _refused_upload()
        if name == "diagnose":  # a verdict above the user's own answer would pass for it
            st.container(key="subject").caption("Start from what you have seen. No model is needed.")
    with st.container(gap="xsmall") if name == "diagnose" else banner, faults.explained():
        query = _banner(name)
    with st.sidebar, faults.explained():
        sidebar.folds()
    with tab, faults.explained():
        if query or not VIEWS[name].needs_job:
            VIEWS[name].show(query)
        else:
            st.caption("This view comes back when the settings make a job that runs.")
    with banner:
        faults.tell_the_rest()
    _HEAP.release_unused()


def _start_on_own_card() -> None:
    if not st.session_state.get("started") and not state.settings():
        for card in local_cards()[:1]:
            state.update(own_card.settings_for(card))
    st.session_state["started"] = True


def _refused_upload() -> None:
    if refusal := state.refusal(state.UPLOAD):
        title = "That file was not loaded"
        st.container(key="refusal").error(refusal.explanation, icon=":material/upload_file:", title=title)


def _banner(view: str) -> Query | None:
    """The job, if the settings make one that runs."""
    settings = state.settings()
    try:
        query = query_from(settings)
        estimate = answers.estimate(query)
    except Exception as problem:
        st.container(key="problem").error(faults.explanation(problem), icon=":material/error:")
        with st.container(horizontal=True):
            for label, changes in list(islice(_ways_out(), 3)):
                widgets.action(label, changes, icon=":material/undo:")
        return None
    st.session_state["last that ran"] = about_the_job(settings)
    if view == "diagnose":
        if has_chosen_a_model(settings):
            st.divider()
            display.heading("The job in the sidebar")
            _verdict(query, estimate, key="job")
    elif is_the_example(settings) and not VIEWS[view].needs_job:  # a verdict on it would pass for the user's answer
        st.container(key="subject").caption("The model in the sidebar is only an example, so its verdict is not shown.")
    else:
        _verdict(query, estimate, is_the_example(settings))
    return query


def _verdict(query: Query, estimate: Estimate, example: bool = False, key: str = "subject") -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall", key=key):
        st.markdown(":gray-badge[example] " * example + display.subject(query.in_words()), width="stretch")
        if example:
            widgets.action("Have an error?", {"view": "diagnose"}, type="tertiary", icon=":material/stethoscope:")
        with st.popover("Report", type="tertiary", icon=":material/share:"):
            _share(query, estimate)
    with st.container(key="verdict"):
        display.alert(advice.verdict_sentence(estimate), estimate.verdict)
    st.caption(display.plain(advice.time_sentence(estimate)))


def _ways_out() -> Iterator[tuple[str, state.Settings]]:
    """Buttons that lead from settings that make no job to ones that do, the latest change first."""
    settings = state.settings()
    labels = {name: each.label for name, each in SETTINGS.items()} | {BESIDE: "Other models"}
    earlier = st.session_state.get("last that ran", about_the_job(settings))
    if can_undo := earlier != about_the_job(settings):
        yield "Undo", dict.fromkeys(about_the_job(settings), "") | earlier
    unreadable = [name for draft in drafts(settings) for name in draft.problems]
    if unreadable and can_undo:
        return
    if unreadable:
        yield ("Reset it" if len(unreadable) == 1 else "Reset what can't be read"), dict.fromkeys(unreadable, "")
        return
    suspects = [name for name in reversed(list(about_the_job(settings))) if name not in (*KEPT_BY_RESET, "mode")]
    trials = [(f"Reset “{labels[name.rpartition('.')[2]]}”", {name: ""}) for name in suspects[:_MOST_TRIALS]]
    found = can_undo
    for label, changes in (*trials, ("Switch to inference", {"mode": "infer"})):
        if about_the_job(state.changed(settings, changes)) == earlier:
            continue
        with faults.attempt():
            answers.estimate(query_from(state.changed(settings, changes)))
            found = True
            yield label, changes
    if suspects and not found:
        yield "Reset the settings", dict.fromkeys(suspects, "")


def _share(query: Query, estimate: Estimate) -> None:
    def report(with_plan: bool) -> str:
        plan = advice.plan(query.model, query.scenario, query.beside) if with_plan else None
        return advice.report(query.words, estimate, plan, query.beside)

    st.markdown("The page's address holds every setting. This command gives the same answer:")
    with st.container(key="command"):
        st.code(advice.command(query.words, query.scenario, beside=query.beside), language="bash", wrap_lines=True)
        if any("/" in word for word in query.words):
            st.caption("Two of the models have the same name. Put each upload's real folder in place of `upload-N`.")
    with st.container(horizontal=True):
        downloads.button("Report", lambda: report(with_plan=False), "vramplan-report.md")
        downloads.button("Report with remedies", lambda: report(with_plan=True), "vramplan-plan.md")
