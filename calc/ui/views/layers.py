"""The activations and the weights, layer by layer or by module."""

import json
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import Any

import altair as alt
import streamlit as st

from calc.core.text import counted, printable
from calc.core.units import KIB, MIB, format_bytes, format_shape
from calc.tables import Table, activation_table, deepest, label_of, weight_table, worth_showing
from calc.ui import answers, charts, display, downloads, widgets
from calc.ui.display import Unit
from calc.ui.query import Query

_SHOWN = 8
_CHARTED = 8
_ROOM_FOR_LABELS = 1.35
_DEEPEST = 8
_SMALL = 100 * KIB  # a column with half of its sizes below this would be mostly zeros in MiB
_LAST_LETTERS = "truncate(datum.value, 40, 'left')"  # long names differ at their ends
_COLUMNS: Mapping[str, tuple[str, str | None]] = {  # column: (heading, help), in the order shown
    "name": ("Name", None),
    "module": ("Module", None),
    "bytes": ("Size", None),
    "output_bytes": ("Output", "Newly allocated: nothing for a view, or for a result written in place."),
    "saved_bytes": ("Kept", "Kept for the backward pass."),
    "live_bytes": ("Live", "All that is allocated while the layer runs, weights included."),
    "seconds": ("Time", "On the card, over a whole step."),
    "operations": ("Operations", "Of products, convolutions and attention, over a whole step."),
    "parameters": ("Parameters", None),
    "layers": ("Layers", None),
    "tensors": ("Tensors", None),
    "shape": ("Shape", "~ marks a guess: the size depends on the data, or on an unknown operator."),
    "kind": ("Kind", None),
    "dtype": ("Type", None),
    "trainable": ("Trainable", "Whether it gets a gradient where its model is trained."),
}
_OF_TENSORS = ("shape", "dtype", "kind", "parameters")
_WEIGHED = {
    "bytes": "size",
    "output_bytes": "the size of the output",
    "saved_bytes": "the memory kept for the backward pass",
}


def show(query: Query) -> None:
    estimate = answers.detailed(query)
    depths = {str(depth): f"Module, level {depth}" for depth in range(1, min(deepest(estimate), _DEEPEST) + 1)}
    left, middle, right = st.columns((3, 2, 2))
    with left:
        wanted = widgets.text("search", "Search", placeholder="Name, module or kind", icon=":material/search:")
    with middle:
        depth = int(widgets.choice("depth", "Group by", {"": "No grouping", **depths}) or 0) or None
    with right:
        heaviest_first = widgets.choice("order", "Order", {"": "As they run", "heaviest": "Heaviest first"})
    lines = "A recording's rows are its lines, each with its largest result. " * query.is_recorded
    st.caption(f"{lines}Downloads follow these three. A click on a column's heading sorts only the screen.")
    tables = {}
    for name, table_of in (("activations", activation_table), ("weights", weight_table)):
        table = table_of(estimate, depth, wanted)
        if query.knows_only_bytes:
            table = replace(table, columns=tuple(each for each in table.columns if each not in _OF_TENSORS))
        tables[name] = table.heaviest(len(table.rows)) if heaviest_first else table
        rows = len((table_of(estimate, depth) if wanted else table).rows)
        _section(name, tables[name], query.training, rows=min(max(rows, 1), _SHOWN))
    for column, (name, table) in zip(st.container(key="pair").columns(2), tables.items(), strict=True):
        with column:
            _heaviest(name, table)


def weighed_by(table: Table) -> str:
    return f"By {_WEIGHED[table.weighed_by]}."


def grid(table: Table, alt_text: str, training: bool, most_rows: int = 12, least_rows: int = 1) -> None:
    learns = training and any(row.get("trainable") for row in table.rows)
    shown = [name for name in worth_showing(table) if learns or name != "trainable"]
    cells, looks = {}, {}
    for name, (heading, help) in _COLUMNS.items():
        if name in shown:
            cells[heading], looks[heading] = _column(table, name, help)
    display.table(cells, looks, alt_text, most_rows, least_rows)


def _section(name: str, table: Table, training: bool, rows: int) -> None:
    """Its height ignores the search. Pressing a button below commits the search, and must not move that button."""
    with st.container(gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center", key=f"above-{name}"):
            parameters = sum(row["parameters"] for row in table.rows) if "parameters" in table.columns else 0
            extent = counted(len(table.rows), "row") + f", {parameters:,} parameters" * bool(parameters)
            st.subheader(f"{name.capitalize()} &nbsp;:gray[:small[{extent}]]", anchor=False)
            with st.container(horizontal=True, width="content"):
                downloads.button("CSV", table.to_csv, f"{name}.csv", type="tertiary")
                downloads.button("JSON", lambda: json.dumps(table.to_json(), indent=1), f"{name}.json", type="tertiary")
        if table.rows:
            grid(table, f"The {name}", training, most_rows=rows, least_rows=rows)
        else:
            st.container(height=display.table_height(rows)).caption("Nothing matches.")


def _column(table: Table, name: str, help: str | None) -> tuple[list[Any], Any]:
    """Its cells and its looks."""
    values: list[Any] = [label_of(row) if name == "name" else row[name] for row in table.rows]
    if name.endswith("bytes"):
        unit = Unit("MiB", MIB) if median([each for each in values if each] or [0]) > _SMALL else Unit("KiB", KIB)
        return [unit.of(each) for each in values], display.amounts(unit, help)
    if name == "seconds":
        return [1000 * each for each in values], display.amounts(Unit("ms", 1), help, decimals=3)
    if name == "operations":
        return [each / 1e9 for each in values], display.amounts(Unit("GFLOP", 10**9), help)
    if name in ("parameters", "layers", "tensors"):
        return values, display.counts(help)
    if name in ("shape", "module"):
        texts = map(format_shape if name == "shape" else printable, values)
        values = ["~" * (not row.get("exact", True)) + text for row, text in zip(table.rows, texts, strict=True)]
    elif name != "trainable":
        values = list(map(printable, values))
    return values, st.column_config.Column(help=help)


def _heaviest(part: str, table: Table) -> None:
    rows = [row for row in table.heaviest(_CHARTED).rows if row[table.weighed_by]]
    if not rows:
        return
    display.heading(f"Heaviest {part}", weighed_by(table))
    most = rows[0][table.weighed_by]
    unit = Unit.suiting(most)
    base = charts.of(
        {"Name": printable(label_of(row)), "Memory": format_bytes(size), "amount": unit.of(size)}
        for row in rows
        for size in [row[table.weighed_by]]
    ).encode(
        x=alt.X("amount:Q", axis=None, scale={"domain": [0, _ROOM_FOR_LABELS * most / unit.size], "nice": False}),
        y=alt.Y("Name:N", sort=None, title=None, axis={"labelLimit": 260, "labelExpr": _LAST_LETTERS}),
        tooltip=charts.tips("Name", "Memory"),
    )
    bars = base.mark_bar(color=charts.PART_COLOURS[part])
    labels = base.mark_text(align="left", dx=4, color=charts.QUIET, fontSize=12).encode(text=alt.Text("Memory:N"))
    charts.show([bars, labels], 24 * len(rows) + 24, f"The heaviest {part}")
