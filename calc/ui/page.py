"""The page's frame: the controls, the verdict, and the one view that is open."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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
    is_the_example,
    own_draft,
    query_from,
)
from calc.ui.views import calibration, cards, compare, diagnose, fit_map, fits, layers, overview, remedies, scaling

_HERE = Path(__file__).parent
_SIDEBAR_PIXELS = 320
_MOST_TRIALS = 8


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
    with banner, faults.explained():
        query = _banner()
    name, tab = widgets.tabs("view", {name: view.title for name, view in VIEWS.items()})
    with st.sidebar, faults.explained():
        sidebar.folds()
    with tab, faults.explained():
        if query or not VIEWS[name].needs_job:
            VIEWS[name].show(query)
        else:
            st.caption("This view comes back when the settings make a job that runs.")
    with banner:
        faults.tell_the_rest()


def _start_on_own_card() -> None:
    if not st.session_state.get("started") and not state.settings():
        for card in local_cards()[:1]:
            state.update(own_card.settings_for(card))
    st.session_state["started"] = True


def _banner() -> Query | None:
    """The job, if the settings make one that runs."""
    settings = state.settings()
    if refusal := state.refusal(state.UPLOAD):
        title = "That file was not loaded"
        st.container(key="refusal").error(refusal.explanation, icon=":material/upload_file:", title=title)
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
    view = VIEWS.get(settings.get("view", ""))
    if is_the_example(settings) and view and not view.needs_job:  # a verdict on it would pass for the user's answer
        st.container(key="subject").caption("The model in the sidebar is only an example, so its verdict is not shown.")
    else:
        _verdict(query, estimate, is_the_example(settings))
    return query


def _verdict(query: Query, estimate: Estimate, example: bool) -> None:
    with st.container(horizontal=True, wrap=False, vertical_alignment="center", key="subject"):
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
