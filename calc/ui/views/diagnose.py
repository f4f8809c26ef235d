"""Answers from what the user has seen: an error message, PyTorch's figures, readings, or a data set's size."""

import altair as alt
import streamlit as st

from calc import advice
from calc.advice.searches.cards import by_size
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.devices import cards
from calc.engine.result import Verdict
from calc.ui import charts, display, state, widgets
from calc.ui.display import Unit, plain
from calc.ui.query import Query, has_chosen_a_model
from calc.ui.sidebar import card_label
from calc.ui.views import cards as cards_view
from calc.ui.views import scaling

_MOST_READINGS = 8
_EXAMPLE_SIZES = {"image": ("270x480", "2160x3840"), "batch": ("8", "64"), "sequence": ("512", "8192")}


def show(query: Query | None) -> None:
    tools = {
        "error": ("An error", _error),
        "figures": ("PyTorch's figures", _figures),
        "readings": ("My readings", _readings),
        "dataset": ("A data set", _dataset),
    }
    tool = widgets.segments("tool", "What do you have?", {name: title for name, (title, _) in tools.items()})
    tools[tool][1](query)


def _error(query: Query | None) -> None:
    # A log is long and may be private, so it stays out of the URL.
    pasted = st.text_area(
        "Paste the error",
        key="pasted",
        height=130,
        placeholder="CUDA out of memory. Tried to allocate …\n\nFrom any framework or server, or “Killed”.",
        persist_state="session",
    )
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        widgets.action("Explain", {}, type="primary")  # a click leaves the text area, which sends its text
        own = has_chosen_a_model(state.settings())  # the opening example has nothing to do with their error
        checked = query is not None and widgets.switch("check", f"Check it against {_names(query)}", own)
    if not pasted.strip():
        return
    with st.spinner("Reading…", show_time=True):
        found = (
            advice.explain(pasted, query.model, query.scenario, query.beside)
            if query and checked
            else advice.explain(pasted)
        )
    st.subheader(plain(found.headline), anchor=False)
    display.notes(found.notes)
    display.heading("What to do")
    display.notes(map(Note, found.advice))
    if found.figures:
        figures = {advice.FIGURE_NAMES[name]: format_bytes(size) for name, size in found.figures.items()}
        display.heading("From the message")
        st.table(figures, border="horizontal", width="content", alt="The figures in the message")


def _names(query: Query) -> str:
    return plain(" and ".join(model.name for model in (query.model, *(other for other, _ in query.beside))))


def _figures(query: Query | None) -> None:
    with st.container(horizontal=True):
        allocated = widgets.text("allocated", "Allocated", placeholder="like 1.9 GB", help="`max_memory_allocated()`")
        reserved = widgets.text("reserved", "Reserved (cached)", placeholder="like 2.5 GB",
                                help="`max_memory_reserved()`")  # fmt: skip
        sources = {"": "Some card"} | {card.id: card_label(card) for card in by_size(cards())}
        source = widgets.choice("measured_on", "Measured on", sources)
        budget = widgets.text("enough", "Is a card this large enough?", placeholder="like 4 GB")
    if not (allocated and reserved):
        st.caption("Give the two peaks that PyTorch reported, to see what they mean and which cards are enough.")
        return
    carried = advice.carry_over(allocated, reserved, source or None, budget or None)
    display.alert(carried.sentence, carried.rows[0].verdict if budget else None)
    display.notes(carried.notes)
    display.heading("On each card", cards_view.USABLE)
    cards_view.table(carried.rows)


def _readings(query: Query | None) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        setting = widgets.choice(
            "varied", "What you varied", {each: each.capitalize() for each in _EXAMPLE_SIZES}, width=170
        )
        small, large = _EXAMPLE_SIZES[setting]
        target = widgets.text("target", "The size to ask about", placeholder=f"like {large}", width=170)
        usable = query is not None and setting in advice.adjustable_sizes(query.model, query.scenario)
        shaped = (
            query is not None and usable and widgets.switch("shaped", f"Follow the curve of {plain(query.model.name)}")
        )
    readings = _typed_readings(small)
    if not (readings and target):
        st.caption("Give what nvidia-smi showed, in any framework, at one size or better two, and a size to ask about.")
        return
    with st.spinner("Drawing the curve…", show_time=True):
        curve = advice.anchor(
            readings, setting, *((query.model, query.scenario, query.beside) if query and shaped else ())
        )
        answer, points = curve.at(target), curve.towards(target)
    display.alert(answer.sentence, Verdict.TIGHT if answer.far else None)
    display.notes(answer.notes)
    _curve(curve, answer, points)
    st.caption("The dots are your readings, less what the card held before. The ring is the size that you asked about.")


def _typed_readings(example: str) -> list[advice.Reading]:
    """There is always an empty row for one more."""
    fields = {"size": ("Size", example), "peak": ("Peak", "4.5 GB"), "before": ("Held before the start", "1.3 GB")}
    rows = range(1, _MOST_READINGS + 1)
    last = max((row for row in rows for name in fields if f"{name}{row}" in state.settings()), default=0)
    readings, incomplete = [], []
    with st.container(gap="xsmall"):
        for row in rows[: max(2, last + 1)]:
            with st.container(horizontal=True, wrap=False):
                size, peak, before = (
                    widgets.text(
                        f"{name}{row}",
                        label if row == 1 else f"{label}, reading {row}",
                        placeholder=f"like {like}" if row == 1 else None,
                        label_visibility="visible" if row == 1 else "collapsed",
                    )
                    for name, (label, like) in fields.items()
                )
            if size and peak:
                readings.append(advice.Reading(size, peak, before or 0))
            elif size or peak or before:
                missing = " and no ".join(["size"] * (not size) + ["peak"] * (not peak))
                incomplete.append(f"Reading {row} has no {missing}, so it is left out.")
    if incomplete:
        display.alert(" ".join(incomplete), Verdict.TIGHT)
    return readings


def _curve(curve: advice.Curve, answer: advice.Extrapolation, points: list[advice.Extrapolation]) -> None:
    most = max(1, *(point.high_bytes for point in points), *(held for _, held in curve.readings))
    unit, x = Unit.suiting(most), scaling.size_axis(curve.setting, [point.size for point in points])
    y = alt.Y("amount", **charts.memory_axis(unit, most))

    def dots(pairs: list[tuple[advice.Size, int]]) -> alt.Chart:
        return charts.of(
            {"size": advice.amount_of(size), "amount": unit.of(held), "At": advice.format_size(size),
             "Memory": format_bytes(held)}
            for size, held in pairs
        ).encode(x=x, y=y, tooltip=charts.tips("At", "Memory"))  # fmt: skip

    band = charts.of(
        {"size": advice.amount_of(point.size), "low": unit.of(point.low_bytes), "high": unit.of(point.high_bytes)}
        for point in points
    )
    layers = [
        dots([(point.size, point.process_bytes) for point in points]).mark_line(color=charts.ACCENT),
        band.mark_area(color=charts.ACCENT, opacity=0.13).encode(x=x, y=alt.Y("low:Q"), y2=alt.Y2("high:Q")),
        dots(list(curve.readings)).mark_point(color=charts.ACCENT, filled=True, size=80, opacity=1),
        dots([(answer.size, answer.process_bytes)]).mark_point(color=charts.ACCENT, size=260),
    ]
    layers += scaling.card_lines(unit, most)
    charts.show(layers, 320, "Your readings, and the curve through them")


def _dataset(query: Query | None) -> None:
    samples = widgets.text("samples", "Samples in the data set", placeholder="like 3 million", width=220)
    if query is None or not samples:
        st.caption("“Killed” or exit code 137 means that the host's memory ran out. See what the data set takes there.")
        return
    if query.is_recorded:
        display.alert("A recording does not tell what one sample is. Choose the model itself in the sidebar.")
        return
    found = advice.dataset_memory(query.model, query.scenario, samples)
    display.alert(found.sentence)
    st.caption(f"A sample is the input of {display.subject(query.in_words()[:1])}")
    with st.container(horizontal=True):
        st.metric("One sample", format_bytes(found.sample_bytes), width=190)
        st.metric("The data set, on the host", format_bytes(found.host_bytes), width=190)
    display.notes(found.notes)
