"""This machine's cards, and how well each stored calibration predicts what was measured."""

from typing import Any

import altair as alt
import streamlit as st

from calc.core.text import printable
from calc.core.units import GIB, format_bytes
from calc.devices import calibration_command, card_of, local_cards, profile_folder, stored
from calc.devices.profiles.profile import Profile
from calc.engine.result import Estimate, Verdict
from calc.ui import answers, charts, display, state, widgets
from calc.ui.display import Unit, plain
from calc.ui.query import Query

_PREDICTIONS = {"Before: shipped default": charts.QUIET, "After: calibrated": charts.ACCENT}


def show(query: Query | None) -> None:
    store, estimate = stored(), answers.estimate(query) if query else None
    for problem in store.problems:
        st.warning(plain(problem.text), icon=":material/warning:")
    if store.profiles:
        titles = {str(place): _title(profile, place) for place, profile in enumerate(store.profiles, 1)}
        nearest = max(titles, key=lambda place: _likeness(store.profiles[int(place) - 1], estimate))
        with st.container(horizontal=True, vertical_alignment="bottom"):
            place = widgets.choice("profile", "Calibration", titles, state.settings().get("profile", nearest))
            _plan_on(profile := store.profiles[int(place) - 1], estimate)
        _profile(profile)
    in_use = f" The job in the sidebar uses this correction: {plain(estimate.correction)}." if estimate else ""
    display.heading(
        "Calibrate another card" if store.profiles else "No card is calibrated yet",
        f"A calibration measures a card's context and workspaces, and narrows the range.{in_use}",
    )
    st.markdown("Run this where the card is. It needs PyTorch and takes about five minutes.")
    st.code(calibration_command(estimate.card if estimate else None), language="bash")
    st.markdown("For a card in another machine, run the first there, copy the file, and run the second here.")
    st.code("calibrate export cards.json\ncalibrate import cards.json", language="bash")
    st.caption(f"Profiles are kept in {plain(str(profile_folder()))}.")
    _local_cards()


def _likeness(profile: Profile, estimate: Estimate | None) -> tuple[bool, bool]:
    """Whether it is of the job's allocator, and of its card."""
    if estimate is None:
        return profile.allocator == "pytorch", False
    card = card_of(profile)
    return profile.allocator == estimate.scenario.allocator, bool(card and card.id == estimate.scenario.gpu)


def _plan_on(profile: Profile, estimate: Estimate | None) -> None:
    if not (profile.used and (card := card_of(profile))):
        return
    changes = {"gpu": card.id, "budget": "", "occupied": "", "calibration": "", "view": "overview"}
    if not _likeness(profile, estimate)[0]:
        changes["allocator"] = profile.allocator
    if estimate and estimate.scenario.mode not in profile.modes:
        changes["mode"] = next(iter(profile.modes), "")
    widgets.action("Plan on this card", changes, type="primary")


def _title(profile: Profile, place: int) -> str:
    return f"{place}. {printable(profile.device.name)} · {profile.allocator} · {profile.measured.date()}"


def _profile(profile: Profile) -> None:
    if not profile.used:
        display.alert(f"This calibration is not used, because {profile.why_unused}.", Verdict.TIGHT)
    with st.container(horizontal=True):
        st.metric("Error before", f"{profile.error_before:.1%}", delta_description="median, shipped default")
        st.metric("Error after", f"{profile.error_after:.1%}", delta_description="median, each model left out")
        for mode, terms in profile.modes.items():
            name = {"train": "training", "infer": "inference"}.get(mode, plain(mode))
            st.metric(
                f"Context, {name}", format_bytes(terms.context_bytes), delta_description=f"factor {terms.factor:.3f}"
            )
    display.heading("Predicted against measured", "A dot on the line is exact. One below it would promise too much.")
    _scatter(profile)
    software = ", ".join(f"{name} {version}" for name, version in profile.software.items() if version)
    st.caption(plain(f"{len(profile.runs)} runs of reference models, with {software}."))


def _scatter(profile: Profile) -> None:
    most = max(max(run.process_bytes, run.before_bytes, run.after_bytes) for run in profile.runs)
    unit = Unit.suiting(most)
    x = alt.X("measured", **charts.memory_axis(unit, most, "Measured"))
    y = alt.Y("predicted", **charts.memory_axis(unit, most, "Predicted"))
    runs = charts.of(
        {
            "Run": printable(f"{run.model}, {run.mode}, {run.precision}, batch {run.batch}"),
            "Prediction": prediction,
            "Measured": format_bytes(run.process_bytes),
            "Predicted": format_bytes(size),
            "measured": unit.of(run.process_bytes),
            "predicted": unit.of(size),
        }
        for run in profile.runs
        for prediction, size in zip(_PREDICTIONS, (run.before_bytes, run.after_bytes), strict=True)
    )
    scale = {"domain": list(_PREDICTIONS), "range": list(_PREDICTIONS.values())}
    colour = alt.Color("Prediction:N", scale=scale, legend={"orient": "top", "title": None, "labelLimit": 0})
    diagonal = charts.of({"measured": end, "predicted": end} for end in (0, unit.of(most)))
    layers = [
        diagonal.mark_line(color=charts.QUIET, strokeWidth=1).encode(x=x, y=y),
        runs.mark_point(filled=True, size=70, opacity=0.85).encode(
            x=x, y=y, color=colour, tooltip=charts.tips("Run", "Prediction", "Measured", "Predicted")
        ),
    ]
    charts.show(layers, 360, "Predicted against measured memory, before and after calibration")


def _local_cards() -> None:
    found, unit = local_cards(), Unit("GiB", GIB)
    display.heading(
        "Cards in this machine", None if found else "None was found: there is no NVIDIA driver, or no card."
    )
    if found:
        columns: dict[str, list[Any]] = {
            "Card": [printable(card.name) for card in found],
            "Memory": [unit.of(card.total_bytes) for card in found],
            "In use": [unit.of(card.used_bytes) for card in found],
            "Free": [unit.of(card.free_bytes) for card in found],
        }
        display.table(columns, dict.fromkeys(("Memory", "In use", "Free"), display.amounts(unit)), "The local cards")
