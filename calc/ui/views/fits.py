"""What the card can run: each of the gallery's language models, run and fine-tuned."""

import streamlit as st

from calc import advice
from calc.advice.fits import HOW_IT_IS_RUN
from calc.core.units import format_bytes, format_count
from calc.devices import HOST, find_card
from calc.engine.result import Verdict
from calc.scenario import Scenario
from calc.ui import answers, display, state, widgets
from calc.ui.display import plain
from calc.ui.query import OF_THE_PLACE, Query, about_the_job, changes_between, place_of

_WIDTHS = (5, 5, 5, 5)


def show(query: Query | None) -> None:
    place = place_of(state.settings())
    if place.gpu == HOST or not (place.gpu or place.budget):
        display.alert("Choose a card or a budget to see what it can run.")
        return
    found = answers.fits(place)
    display.heading(plain(found.sentence), plain(f"{_name(place)}. Click a way to open it as a job."))
    with st.container(key="ways", gap=None):
        for column, title in zip(st.columns(_WIDTHS), ("Model", *found.columns.values()), strict=True):
            column.markdown(f"**{title}**")
        for row in found.rows:
            name, *columns = st.columns(_WIDTHS, vertical_alignment="center")
            name.markdown(f"{plain(row.title)} &nbsp;:gray[:small[{format_count(row.parameters)}]]")
            for column, task in zip(columns, found.columns, strict=True):
                with column:
                    _way(row.name, getattr(row, task), f"{task} {row.name}", place)
    st.caption(plain(HOW_IT_IS_RUN))


def _name(place: Scenario) -> str:
    card = [find_card(place.gpu, place.calibration).name] if place.gpu else []
    return ", ".join(card + ([f"{format_bytes(place.budget)} budget"] if place.budget else []))


def _way(model: str, way: advice.Way | None, key: str, place: Scenario) -> None:
    if way is None:
        st.markdown(":gray[:small[does not fit]]")
        return
    earlier = dict.fromkeys(about_the_job(state.settings()).keys() - OF_THE_PLACE, "")
    job = {"model": model, "mode": way.scenario.mode, **changes_between(place, way.scenario)}
    badge = display.badge(way.verdict) * (way.verdict == Verdict.TIGHT)
    label = f":blue[**{way.label}**], up to {way.longest:,} tokens {badge}"
    widgets.action(label, earlier | job | {"view": "overview"}, key=key, type="tertiary", wrap=True)
