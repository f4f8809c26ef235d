"""What the charts share: the parts' colours, an axis of memory, a card's line, and the bar of a peak's parts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt
import streamlit as st
from altair.utils.schemapi import disable_debug_mode

from calc.advice.reports.wording import limiting_card, part_names
from calc.core.text import printable
from calc.core.units import format_bytes
from calc.engine.result import Estimate
from calc.ui.display import Unit

# From the bottom of a stack to its top. Each reads on a light and on a dark page.
PART_COLOURS = {
    "context": "#7d8594",
    "weights": "#3f73cf",
    "optimizer": "#9a77d6",
    "gradients": "#3fb6cc",
    "kv_cache": "#dc6fae",
    "activations": "#f2a33c",
    "temporaries": "#52ad74",
    "slack": "#9aa1ad66",
}
CAPACITY, ACCENT, QUIET = "#e5484d", "#3f73cf", "#868d9a"
HEADROOM = 1.08  # of an axis, beyond its largest value

LABEL: Mapping[str, Any] = {"fontSize": 13, "fontWeight": 600}

_DWARFING = 7  # times the job's memory
_TO_THE_RIGHT = {"align": "left", "dx": 6}
_BAR_TOP, _BAR_BOTTOM = 20, 58  # pixels

Rows = Iterable[Mapping[str, Any]]

# Altair's use of Vega-Lite's schema would take ten times as long as the estimate. So the tests check the charts
# against it instead, and channels are objects (`alt.X(...)`), since a plain string is looked up in it.
disable_debug_mode()


def show(layers: Sequence[Any], height: int, alt_text: str, **more: Any) -> None:
    chart = alt.layer(*layers, config={"padding": {"top": 2, "bottom": 4}, "mark": {"tooltip": None}})
    spec = chart.to_dict(validate=False)
    spec["datasets"] = {name: json.loads(rows) for name, rows in spec["datasets"].items()}
    st.vega_lite_chart(spec=spec, width="stretch", height=height, alt=alt_text, **more)


def of(rows: Rows) -> alt.Chart:
    """The rows pass through Altair as one string, since it copies a list at every step."""
    return alt.Chart(alt.InlineData(values=json.dumps([*rows])))


def tips(*fields: str) -> list[alt.Tooltip]:
    return [alt.Tooltip(f"{field}:N") for field in fields]


def memory_axis(unit: Unit, most: float, title: str | None = None, **axis: Any) -> dict[str, Any]:
    """An X's or a Y's arguments, for amounts in `unit` up to `most` bytes."""
    labels = f"datum.value ? format(datum.value, ',~g') + ' {unit.name}' : '0'"
    return {
        "type": "quantitative",
        "title": title,
        "scale": {"domain": [0, most * HEADROOM / unit.size], "nice": False},
        "axis": {"labelExpr": labels, "tickCount": 5, **axis},
    }


def by_part() -> alt.Color:
    return alt.Color("key:N", scale={"domain": list(PART_COLOURS), "range": list(PART_COLOURS.values())}, legend=None)


def capacity_label(estimate: Estimate) -> str:
    card = limiting_card(estimate)
    owner = printable(card.name) if card else "Budget"
    return f"{owner}: {format_bytes(estimate.capacity_bytes or 0)}{' free' * bool(estimate.scenario.occupied)}"


def dwarfed(estimate: Estimate) -> bool:
    """Whether the card is so much larger than the job that its line would flatten a chart."""
    return (estimate.capacity_bytes or 0) > _DWARFING * estimate.process_bytes


def level(label: str, size: int, unit: Unit, colour: str, right: bool) -> list[alt.Chart]:
    """A dashed line across a chart, with its label at the left or the right."""
    base = of([{"amount": unit.of(size), "label": label}]).encode(y=alt.Y("amount:Q"))
    place: dict[str, Any] = {"x": "width", "align": "right", "dx": -2} if right else {"x": 0, **_TO_THE_RIGHT}
    line = base.mark_rule(color=colour, strokeDash=[5, 4], strokeWidth=1.5)
    return [line, *outlined(base.encode(text=alt.Text("label:N")), color=colour, dy=-9, **place)]


def outlined(base: alt.Chart, **looks: Any) -> list[alt.Chart]:
    """A label with a rim in the page's colour, so that it reads on any fill."""
    rim: dict[str, Any] = {"stroke": alt.ExprRef("background"), "strokeWidth": 4, "strokeJoin": "round", "aria": False}
    return [base.mark_text(**LABEL, **looks, **rim), base.mark_text(**LABEL, **looks)]


def breakdown(estimate: Estimate, beside: Sequence[Estimate] = ()) -> None:
    """The peak's parts end to end, its range, and the card's capacity. The scale suits those `beside` it too."""
    most = max(max(each.high_bytes, each.capacity_bytes or 0, 1) for each in (estimate, *beside))
    unit, names = Unit.suiting(most), part_names(estimate)
    parts = of(
        {"key": part, "Part": names[part], "Memory": format_bytes(size), "amount": unit.of(size)}
        for part in PART_COLOURS
        if (size := estimate.parts.get(part))
    ).transform_stack(stack="amount", groupby=[], as_=["from", "to"])
    across: dict[str, Any] = {"x": alt.X("from", **memory_axis(unit, most, grid=False)), "x2": alt.X2("to:Q")}
    band: dict[str, Any] = {"y": _BAR_TOP, "y2": _BAR_BOTTOM}
    layers = [parts.mark_rect(**band).encode(**across, color=by_part(), tooltip=tips("Part", "Memory"))]
    if estimate.capacity_bytes is not None:
        card = of([{"from": 0, "to": unit.of(estimate.capacity_bytes), "label": capacity_label(estimate)}])
        side: dict[str, Any] = {"align": "right", "dx": -6} if estimate.capacity_bytes > most / 2 else _TO_THE_RIGHT
        layers = [
            card.mark_rect(color=QUIET, opacity=0.1, **band).encode(**across),
            *layers,
            card.mark_rule(color=CAPACITY, strokeWidth=2, y=0, y2=_BAR_BOTTOM).encode(x=alt.X("to:Q")),
            card.mark_text(color=CAPACITY, y=9, **LABEL, **side).encode(x=alt.X("to:Q"), text=alt.Text("label:N")),
        ]
    if estimate.high_bytes > estimate.process_bytes:
        likely = f"{format_bytes(estimate.low_bytes)} to {format_bytes(estimate.high_bytes)}"
        span = of([{"from": unit.of(estimate.process_bytes), "to": unit.of(estimate.high_bytes), "Likely": likely}])
        whisker, middle = span.encode(tooltip=tips("Likely")), (_BAR_TOP + _BAR_BOTTOM) / 2
        layers += [
            whisker.mark_rule(color=QUIET, strokeWidth=1.5, y=middle).encode(**across),
            whisker.mark_rule(color=QUIET, strokeWidth=1.5, y=middle - 7, y2=middle + 7).encode(x=alt.X("to:Q")),
        ]
    show(layers, 96, "The parts of the peak, against the card's capacity")


def legend(estimate: Estimate) -> None:
    """As text, which wraps on a narrow page where a chart's own legend is cut off. It serves the timeline too."""
    names = part_names(estimate)
    entries = (
        f'<span><i style="background: {colour}"></i>{names[part]} <b>{format_bytes(size)}</b></span>'
        for part, colour in PART_COLOURS.items()
        if (size := estimate.parts.get(part, 0)) or any(point.parts.get(part) for point in estimate.timeline)
    )
    st.html(f'<div class="legend">{" ".join(entries)}</div>')
