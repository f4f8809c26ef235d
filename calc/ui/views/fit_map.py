"""The map of what fits: the batch against one other size."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import altair as alt
import streamlit as st

from calc import advice
from calc.advice.searches.frontier import TOLERANCE
from calc.engine.result import Verdict
from calc.runtimes.registry import at_sizes
from calc.scenario import SETTINGS
from calc.ui import answers, charts, display, state, widgets
from calc.ui.query import Query

_FOOT = 0.7  # of the axis: the cell of batch 1 is about as tall as any other doubling
_PICK = "cell"
_OPACITIES = {Verdict.FITS: "66", Verdict.TIGHT: "aa", Verdict.DOES_NOT_FIT: "22"}
_FILLS = {verdict: colour + _OPACITIES[verdict] for verdict, colour in display.VERDICT_COLOURS.items()}


def show(query: Query) -> None:
    sizes = advice.adjustable_sizes(query.model, query.scenario)
    if "batch" not in sizes:
        display.alert(f"This job has no batch to vary. {query.how_to_resize}")
        return
    if answers.estimate(query).capacity_bytes is None:
        display.alert("Choose a card or a budget to see what fits in it.")
        return
    others = {size: size.capitalize() for size in sizes if size != "batch"}
    with st.container():
        setting = widgets.segments("against", "Batch against", others) if len(others) > 1 else next(iter(others), None)
    query = answers.with_its_context(query)
    edges = answers.frontier(query, setting=setting)
    own = at_sizes(query.model, query.scenario).sizes
    _chart(edges, setting, getattr(own, setting) if setting else None, own.batch or 1)
    _legend()
    if any(edge.exceptions for edge in edges):
        st.caption("Some cells break the order: the allocator grows in large steps, so a smaller batch can take more.")
    if setting and len(edges) == 1:
        st.caption(f"The model runs at only this {setting} size. For others, export it with those axes left free.")
    _table(edges, setting)


def _cells(edges: Sequence[advice.Edge], setting: str | None, batch: int) -> list[dict[str, Any]]:
    """A cell reaches up to its batch from the one below, and has the verdict at that batch, which a click takes."""
    top = 2 * max(batch, *(edge.largest_batch for edge in edges), 4)
    doublings = {1 << power for power in range(top.bit_length() + 1)}
    return [
        {
            "left": column,
            "right": column + 1,
            "below": _top_of(below),
            "top": _top_of(upto),
            "batch": upto,
            "size": SETTINGS[setting].write(edge.size) if setting else "",
            "At": f"batch {upto:,}" + (f", {setting} {advice.format_size(edge.size or 0)}" if setting else ""),
            "Verdict": edge.verdict_at(upto),
        }
        for column, edge in enumerate(edges)
        for below, upto in pairwise(sorted({0, *doublings, edge.roomy_batch, edge.largest_batch, *edge.exceptions}))
    ]


def _top_of(batch: int) -> float:
    """Halfway to the next, so that a job lies inside its cell and not on the border of two verdicts."""
    return batch + 0.5 if batch else _FOOT


def _chart(edges: Sequence[advice.Edge], setting: str | None, size: advice.Size | None, batch: int) -> None:
    cells = _cells(edges, setting, batch)
    top = max(cell["batch"] for cell in cells)
    labels = json.dumps([advice.format_size(edge.size or 0) if setting else "" for edge in edges])
    axis = {"values": [column + 0.5 for column in range(len(edges))], "labelExpr": f"{labels}[floor(datum.value)]"}
    x = alt.X(
        "left:Q", title=setting and setting.capitalize(), axis={**axis, "grid": False},
        scale={"domain": [0, len(edges)], "nice": False},
    )  # fmt: skip
    y = alt.Y(
        "top:Q", title="Batch", scale={"type": "log", "base": 2, "domain": [_FOOT, _top_of(top)], "nice": False},
        axis={"values": [1 << power for power in range(top.bit_length())], "format": ",d", "grid": False},
    )  # fmt: skip
    colours = {"domain": list(_FILLS), "range": list(_FILLS.values())}
    grid = charts.of(cells).mark_rect(cursor="pointer", stroke=charts.QUIET, strokeOpacity=0.25, strokeWidth=0.5)
    grid = grid.encode(
        x=x, x2=alt.X2("right:Q"), y=y, y2=alt.Y2("below:Q"), tooltip=charts.tips("At", "Verdict"),
        fill=alt.Fill("Verdict:N", scale=colours, legend=None),
    )  # fmt: skip
    corners = [{"left": column, "top": _top_of(edge.largest_batch)} for column, edge in enumerate(edges)]
    line = charts.of([*corners, corners[-1] | {"left": len(edges)}]).encode(x=x, y=y)
    yours = charts.of({"left": at + 0.5, "top": batch} for at, edge in enumerate(edges) if edge.size == size)
    yours = yours.encode(x=x, y=y)
    layers = [
        grid.add_params(alt.selection_point(_PICK, fields=["batch", "size"], toggle=False)),
        line.mark_line(interpolate="step-after", color=charts.CAPACITY, strokeWidth=2),
        yours.mark_point(color=charts.ACCENT, filled=True, size=130, opacity=1, stroke="white"),
        *charts.outlined(yours, color=charts.ACCENT, align="left", dx=11, text="Your job"),
    ]
    key = f"map {st.session_state.setdefault('points taken', 0)}"
    charts.show(layers, 380, "What fits, by batch and size", key=key, on_select=partial(_take, key, setting))


def _take(key: str, setting: str | None) -> None:
    """The chart then gets a new key. With its selection still set, a second click on that cell would do nothing."""
    for cell in st.session_state[key].selection.get(_PICK, ()):
        st.session_state["points taken"] += 1
        state.update({"batch": str(cell["batch"])} | ({setting: cell["size"]} if setting else {}))


def _legend() -> None:
    keys = " &nbsp; ".join(f":color[■]{{foreground='{hue}'}} {name}" for name, hue in display.VERDICT_COLOURS.items())
    st.caption(
        f"{keys} &nbsp; **Click a cell to take its batch and size.** The line is where the memory ends, "
        f"searched to within {TOLERANCE:.0%}."
    )


def _table(edges: Sequence[advice.Edge], setting: str | None) -> None:
    columns: dict[str, list[Any]] = {
        **({setting.capitalize(): [advice.format_size(edge.size or 0) for edge in edges]} if setting else {}),
        "Fits up to batch": [edge.roomy_batch for edge in edges],
        "Tight up to batch": [edge.largest_batch for edge in edges],
    }
    looks = dict.fromkeys(("Fits up to batch", "Tight up to batch"), display.counts())
    display.table(columns, looks, "The map's edges as a table")
