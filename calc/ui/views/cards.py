"""The job on every card."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from calc import advice
from calc.advice.searches.cards import TOLERANCE
from calc.core.text import printable
from calc.core.units import GIB
from calc.devices import HOST, Card
from calc.engine.result import Verdict
from calc.ui import answers, display, widgets
from calc.ui.display import Unit, plain
from calc.ui.query import Query

USABLE = "Usable memory is what the driver leaves; ~ marks a card where that is a guess from similar ones."

_SHOWN = 20  # rows: the headings stay in view as the rest scroll


def show(query: Query) -> None:
    """The verdicts come first, since the search for each card's largest batch takes several times as long."""
    verdicts, own = answers.cards(query, batches=False), answers.estimate(query).card
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader(plain(verdicts.sentence), anchor=False, width="content")
        if card := verdicts.smallest:
            widgets.action("Use it", {"gpu": card.id, "budget": "", "occupied": ""})
    about = st.container()
    frees = " On a nearly full one PyTorch frees its cache, and so needs less." * (query.scenario.runtime == "pytorch")
    about.caption(f"Each card is taken whole.{frees} {USABLE} Click a heading to sort.")
    place = st.empty()
    for batches in (False, True) if "batch" in advice.adjustable_sizes(query.model, query.scenario) else (False,):
        with about:
            rows = answers.cards(query, batches=batches).rows
            if own and own.id != HOST and all(row.card != own for row in rows):  # it is known only by its size
                rows += answers.cards(query, batches=batches, among=(own,)).rows
        with place:
            table(rows, own)


def table(every_row: Sequence[advice.CardRow], chosen: Card | None = None) -> None:
    """Of a hundred cards few are in view. So the one asked about leads, and those that are too small come last."""
    asked = [row for row in every_row if row.card in (None, chosen)]
    rows = sorted(every_row, key=lambda row: (row not in asked, row.verdict in (None, Verdict.DOES_NOT_FIT)))
    unit = Unit("GiB", GIB)
    columns: dict[str, list[Any]] = {
        "Card": [_name(row) + " (chosen)" * bool(row.card and row in asked) for row in rows],
        "Verdict": [row.verdict or printable(row.problem or "") for row in rows],
        "Usable": [unit.of(row.capacity_bytes) for row in rows],
        "At least": [unit.of(row.least_bytes) for row in rows],
        "Needs": [unit.of(row.process_bytes) for row in rows],
        "Largest batch": [row.largest_batch for row in rows],
        "Step": [row.step_seconds and 1000 * row.step_seconds for row in rows],
        "Tokens a second": [row.tokens_per_second and round(row.tokens_per_second) for row in rows],
        "Calibrated": [row.card and row.card.calibrated and str(row.card.calibrated) for row in rows],
    }
    looks = {
        "Usable": display.amounts(unit),
        "At least": display.amounts(unit, "If all of the cache is released."),
        "Needs": display.amounts(unit, "The whole process. The context and the workspaces differ from card to card."),
        "Largest batch": display.counts(f"It fits, and was searched to within {TOLERANCE:.0%}. It leaves no margin."),
        "Tokens a second": display.counts("Written for one short request."),
    }
    filled = {heading: cells for heading, cells in columns.items() if any(cell is not None for cell in cells)}
    display.table(filled, looks, "The verdict on each card", most_rows=_SHOWN, marked_row=0 if asked else None)


def _name(row: advice.CardRow) -> str:
    return printable(row.card.name) + " ~" * ("usable_bytes" in row.card.guessed) if row.card else "A card of that size"
