"""The chart of memory over one step."""

from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import altair as alt

from calc.allocators.history import TimelinePoint
from calc.core.text import printable
from calc.core.units import format_bytes
from calc.engine.result import Estimate
from calc.ui import charts
from calc.ui.display import Unit

MOST_POINTS = 400
_SHORTEST_PHASE = 0.07  # of the width, so that the loss and the optimizer's step can be seen
_LEFT = 0.3  # of the width
_ALONG = alt.X("at:Q", axis=None, scale={"domain": [0, 1], "nice": False})


class _Span(NamedTuple):
    point: TimelinePoint
    start: float  # from 0 to 1
    end: float


def show(estimate: Estimate, with_capacity: bool) -> None:
    spans = _spans(estimate.timeline)
    if not spans:
        return
    process, capacity = estimate.process_bytes, estimate.capacity_bytes if with_capacity else None
    most = max(process, capacity or 1)
    unit, context = Unit.suiting(most), estimate.parts["context"]
    parts = [part for part in charts.PART_COLOURS if any(span.point.parts.get(part) for span in spans)]
    rows: list[dict[str, Any]] = [
        {
            "at": start,
            "end": end,
            "top": unit.of(context + _allocated(point)),
            "Phase": str(point.moment.phase),
            "Layer": printable(point.moment.layer),
            "Allocated": format_bytes(_allocated(point)),
            "context": unit.of(context),
            **{part: unit.of(point.parts[part]) for part in parts},
        }
        for point, start, end in spans
    ]
    steps = charts.of([*rows, rows[-1] | {"at": 1}]).encode(x=_ALONG)
    stack = steps.transform_fold(["context", *parts], as_=["key", "amount"])
    stack = stack.transform_calculate(place=f"indexof({list(charts.PART_COLOURS)}, datum.key)")
    y = alt.Y("amount", **charts.memory_axis(unit, most))
    peak = max(rows, key=itemgetter("top"))
    early = peak["at"] < _LEFT  # then its marker would cross a label on the left
    levels = [charts.level(f"Process: {format_bytes(process)}", process, unit, charts.QUIET, right=early)]
    if capacity is not None:
        levels += [charts.level(charts.capacity_label(estimate), capacity, unit, charts.CAPACITY, right=not early)]
    layers = [
        stack.mark_area(interpolate="step-after", opacity=1).encode(
            y=y, color=charts.by_part(), order=alt.Order("place:Q")
        ),
        *_phases(spans),
        *chain.from_iterable(zip(*levels, strict=True)),  # both lines go under both labels
        *_peak(peak),
        steps.mark_rect(opacity=0).encode(x2=alt.X2("end:Q"), tooltip=charts.tips("Phase", "Layer", "Allocated")),
    ]
    charts.show(layers, 280, "Memory over one step, stacked by kind")


def _allocated(point: TimelinePoint) -> int:
    return sum(point.parts.values())


def _spans(points: Sequence[TimelinePoint]) -> list[_Span]:
    """Of a crowd of points the fullest stands for all."""
    crowd = -(-len(points) // MOST_POINTS)
    weighed = []
    for _, run in groupby(points, key=lambda point: point.moment.phase):
        phase = list(run)
        kept = [max(phase[start : start + crowd], key=_allocated) for start in range(0, len(phase), crowd)]
        weighed += [(point, max(len(phase), _SHORTEST_PHASE * len(points)) / len(kept)) for point in kept]
    whole, position, spans = sum(width for _, width in weighed), 0.0, []
    for point, width in weighed:
        spans.append(_Span(point, position / whole, (position := position + width) / whole))
    return spans


def _phases(spans: Sequence[_Span]) -> list[alt.Chart]:
    runs = [(str(phase), list(run)) for phase, run in groupby(spans, key=lambda span: span.point.moment.phase)]
    starts = charts.of({"at": run[0].start} for _, run in runs)
    names = charts.of(
        {"at": (run[0].start + run[-1].end) / 2, "phase": phase, "row": place % 2}
        for place, (phase, run) in enumerate(runs)
    )
    staggered = alt.ExprRef("width < 700 && datum.row ? 25 : 12")  # on a narrow chart neighbours would collide
    return [
        starts.mark_rule(color=charts.QUIET, opacity=0.3).encode(x=_ALONG),
        names.mark_text(y="height", dy=staggered, color=charts.QUIET, fontSize=12).encode(
            x=_ALONG, text=alt.Text("phase:N")
        ),
    ]


def _peak(row: Mapping[str, Any]) -> list[alt.Chart]:
    middle = (row["at"] + row["end"]) / 2
    label = f"Peak: {row['Layer'] or row['Phase']}"
    marker = charts.of([{"at": middle, "top": row["top"], "label": label}]).encode(x=_ALONG)
    align: Any = "left" if middle < _LEFT else "right" if middle > 1 - _LEFT else "center"
    return [
        marker.mark_rule(color=charts.QUIET, y2=-2).encode(y=alt.Y("top:Q")),
        marker.mark_point(color=charts.QUIET, filled=True, size=50, opacity=1).encode(y=alt.Y("top:Q")),
        marker.mark_text(
            color=charts.QUIET, align=align, y=-10, limit=alt.ExprRef("0.6 * width"), **charts.LABEL
        ).encode(text=alt.Text("label:N")),
    ]
