"""The job on every card."""

from typing import Any

import streamlit as st

from calc import advice
from calc.advice.searches.cards import TOLERANCE
from calc.core.text import printable
from calc.core.units import GIB
from calc.ui import answers, display, widgets
from calc.ui.display import Unit, plain
from calc.ui.query import Query

USABLE = "Usable memory is what the driver leaves; ~ marks a card where that is a guess from similar ones."


def show(query: Query) -> None:
    """The verdicts come first, since the search for each card's largest batch takes several times as long."""
    verdicts = answers.cards(query, batches=False)
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader(plain(verdicts.sentence), anchor=False)
        if card := verdicts.smallest:
            widgets.action("Use it", {"gpu": card.id, "budget": "", "occupied": ""})
    about = st.container()
    about.caption(
        f"Each card is taken whole. On a nearly full one PyTorch frees its cache, and so needs less. {USABLE}"
    )
    place = st.empty()
    with place:
        table(verdicts)
    if "batch" in advice.adjustable_sizes(query.model, query.scenario):
        with about:
            searched = answers.cards(query, batches=True)
        with place:
            table(searched)


def table(comparison: advice.CardComparison) -> None:
    rows, unit = comparison.rows, Unit("GiB", GIB)
    columns: dict[str, list[Any]] = {
        "Card": [_name(row) for row in rows],
        "Usable": [unit.of(row.capacity_bytes) for row in rows],
        "At least": [unit.of(row.least_bytes) for row in rows],
        "Needs": [unit.of(row.process_bytes) for row in rows],
        "Verdict": [row.verdict or printable(row.problem or "") for row in rows],
        "Largest batch": [row.largest_batch for row in rows],
        "Step": [row.step_seconds and 1000 * row.step_seconds for row in rows],
        "Calibrated": [row.card and row.card.calibrated and str(row.card.calibrated) for row in rows],
    }
    looks = {
        "Usable": display.amounts(unit),
        "At least": display.amounts(unit, "If all of the cache is released."),
        "Needs": display.amounts(unit, "The whole process. The context and the workspaces differ from card to card."),
        "Largest batch": display.counts(f"It fits, and was searched to within {TOLERANCE:.0%}. It leaves no margin."),
        "Step": display.milliseconds("Where the job fits. Data loading is not counted."),
    }
    filled = {heading: cells for heading, cells in columns.items() if any(cell is not None for cell in cells)}
    display.table(filled, looks, "The verdict on each card", most_rows=len(rows))


def _name(row: advice.CardRow) -> str:
    return printable(row.card.name) + " ~" * ("usable_bytes" in row.card.guessed) if row.card else "Your budget"
