"""Memory or throughput against one size."""

import json
from collections.abc import Sequence
from typing import Any

import altair as alt
import streamlit as st

from calc import advice
from calc.core.notes import Note
from calc.core.text import printable
from calc.core.units import format_bytes, format_seconds
from calc.devices import cards
from calc.engine.result import Estimate
from calc.runtimes.registry import RUNTIMES, at_sizes
from calc.ui import answers, charts, display, widgets
from calc.ui.display import Unit
from calc.ui.query import Query

AXIS_TITLES = {"batch": "Batch", "image": "Image", "sequence": "Sequence, in tokens", "context": "Context, in tokens"}

_LANDMARKS = ("rtx-4090", "a100-40gb", "a100-80gb", "t4", "rtx-4060", "h200", "rtx-3060", "l40s", "gtx-1060", "b200")
_APART = 0.1  # of the axis: lines any nearer would cover each other's labels
_CLOSE_UP = 24  # batches
_OF_A_SERVER = " These count only the cache that the requests need, though the server may fill its share of the card."
_WHY_STEPS = Note(
    "The allocator takes memory from the driver in whole segments, and reuses a freed block only for a tensor that "
    "fits in it. So the process grows in steps, and can even fall, while its tensors grow evenly."
)


def show(query: Query) -> None:
    sizes = advice.adjustable_sizes(query.model, query.scenario)
    if not sizes:
        display.alert(f"This job has no batch, image or sequence size to vary. {query.how_to_resize}")
        return
    estimate = answers.estimate(query)
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        setting = widgets.segments("over", "Size to vary", {size: size.capitalize() for size in sizes})
        close = setting == "batch" and widgets.switch("close", "Close up, one sample at a time")
        speed = setting == "batch" and estimate.timing and widgets.switch("speed", "Plot throughput")
    query = answers.with_its_context(query) if setting == "context" else query
    own = getattr(at_sizes(query.model, query.scenario).sizes, setting)
    sweep = answers.sweep(query, setting=setting, values=_batches_around(own) if close else None)
    if sum(bool(point.estimate) for point in sweep.points) == 1:
        display.alert(" ".join(note.text for note in sweep.notes) or "It runs at only one of these sizes.")
        _table(sweep)
        return
    if speed:
        _throughput(sweep, own, close)
        st.caption("The band is the likely range, and the ring your setting. A hollow point does not fit.")
    else:
        _chart(sweep, estimate, own, close)
        st.caption(
            "The thick line is the whole process, the band its likely range, and the thin line the live tensors. "
            "The ring is your setting." + _OF_A_SERVER * bool(estimate.server)
        )
    problems = [Note(f"{point.label}: {point.problem}") for point in sweep.points if point.problem]
    display.notes([*(sweep.notes or [_WHY_STEPS] * close), *problems[:1]])
    _table(sweep)


def size_axis(setting: str, sizes: Sequence[advice.Size] = (), zero: bool = True) -> alt.X:
    """Images lie along it by their pixels, and are labelled with their `sizes`."""
    labels: dict[str, Any] = {"format": ",d", "tickMinStep": 1}
    if setting == "image":
        names = {advice.amount_of(size): advice.format_size(size) for size in sizes}
        crowded = {"labelOverlap": "greedy", "labelSeparation": 8}
        labels = {"values": [*names], "labelExpr": f"{json.dumps(names, ensure_ascii=False)}[datum.value]", **crowded}
    scale = {"zero": zero, "nice": False, "padding": 0 if zero else 10}
    return alt.X("size:Q", title=AXIS_TITLES[setting], axis={"grid": False, "tickCount": 8, **labels}, scale=scale)


def card_lines(unit: Unit, most: int, least: int = 0, own: Estimate | None = None) -> list[alt.Chart]:
    """The job's own card and a few well-known ones, as many as are in view and clear of each other."""
    lines: dict[int, tuple[str, str]] = {}  # label and colour, by bytes
    if own and own.server:  # the other cards' lines would not be the server's share of them
        share = own.server.allowed_bytes
        label = f"{RUNTIMES[own.scenario.runtime].title}'s share: {format_bytes(share)}"
        return charts.level(label, share, unit, charts.CAPACITY, True) * (share <= most)
    if own and own.capacity_bytes is not None:
        lines[own.capacity_bytes] = charts.capacity_label(own), charts.CAPACITY
    known = {card.id: card for card in cards()}
    for card in (known[name] for name in _LANDMARKS if name in known):
        if all(abs(card.usable_bytes - level) > _APART * most for level in (0, *lines)):
            lines[card.usable_bytes] = f"{printable(card.name)}: {format_bytes(card.usable_bytes)}", charts.QUIET
    return [
        layer
        for size, (label, colour) in lines.items()
        if least <= size <= most
        for layer in charts.level(label, size, unit, colour, right=size < (least + most) / 2)  # away from the curve
    ]


def _batches_around(batch: int) -> tuple[int, ...]:
    first = max(1, batch - _CLOSE_UP // 2)
    return tuple(range(first, first + _CLOSE_UP))


def _chart(sweep: advice.Sweep, now: Estimate, own: advice.Size | None, close: bool) -> None:
    points = [(point, answers.as_needed(point.estimate)) for point in sweep.points if point.estimate]
    capacity = now.capacity_bytes
    most = max(1, *(each.high_bytes for _, each in points))
    if capacity and not close and not all(charts.dwarfed(each) for _, each in points):
        most = max(most, capacity)
    least = min(each.allocated_bytes for _, each in points) if close else 0
    unit = Unit.suiting(most)
    rows = [
        {
            "size": advice.amount_of(point.value),
            "amount": unit.of(each.process_bytes),
            "low": unit.of(each.low_bytes),
            "high": unit.of(each.high_bytes),
            "tensors": unit.of(each.allocated_bytes),
            "At": point.label,
            "Process": format_bytes(each.process_bytes),
            "Verdict": each.verdict or "",
        }
        for point, each in points
    ]
    axis = charts.memory_axis(unit, most)
    axis["scale"]["domain"][0] = unit.of(least)
    base = charts.of(rows).encode(x=size_axis(sweep.setting, [point.value for point, _ in points], zero=not close))
    line = base.encode(y=alt.Y("amount", **axis), tooltip=charts.tips("At", "Process", "Verdict"))
    layers = [
        line.mark_line(color=charts.ACCENT, strokeWidth=2.5),
        base.mark_area(color=charts.ACCENT, opacity=0.13, clip=True).encode(y=alt.Y("low:Q"), y2=alt.Y2("high:Q")),
        base.mark_line(color=charts.ACCENT, strokeWidth=1, opacity=0.7).encode(y=alt.Y("tensors:Q")),
        line.mark_point(color=charts.ACCENT, filled=True, size=45, opacity=1),
    ]
    if own is not None:
        layers.append(
            line.mark_point(color=charts.ACCENT, size=260).transform_filter(f"datum.size == {advice.amount_of(own)}")
        )
    layers += card_lines(unit, most, least, now)
    charts.show(layers, 380, f"Memory against {sweep.setting}")


def _throughput(sweep: advice.Sweep, own: advice.Size | None, close: bool) -> None:
    rows = [
        {
            "size": point.value,
            "amount": timing.samples / timing.seconds,
            "low": timing.samples / timing.high_seconds,
            "high": timing.samples / timing.low_seconds,
            "fits": point.estimate.fits is not False,
            "At": point.label,
            "Step": format_seconds(timing.seconds),
            "Bound by": timing.bound,
        }
        for point in sweep.points
        if point.estimate and (timing := point.estimate.timing) and timing.samples
    ]
    base = charts.of(rows).encode(x=size_axis(sweep.setting, zero=not close))
    line = base.encode(y=alt.Y("amount:Q", title="Samples a second"), tooltip=charts.tips("At", "Step", "Bound by"))
    layers = [
        line.mark_line(color=charts.ACCENT, strokeWidth=2.5),
        base.mark_area(color=charts.ACCENT, opacity=0.13).encode(y=alt.Y("low:Q"), y2=alt.Y2("high:Q")),
        line.mark_point(color=charts.ACCENT, size=45, opacity=1),
        line.mark_point(color=charts.ACCENT, filled=True, size=45, opacity=1).transform_filter("datum.fits"),
        line.mark_point(color=charts.ACCENT, size=260).transform_filter(f"datum.size == {own or 0}"),
    ]
    charts.show(layers, 380, "Throughput against batch")


def _table(sweep: advice.Sweep) -> None:
    estimates = [point.estimate and answers.as_needed(point.estimate) for point in sweep.points]
    unit = Unit.suiting(max(each.process_bytes for each in estimates if each))
    figures = {"Allocated": "allocated", "Reserved": "reserved", "Process": "process", "At most": "high"}
    columns: dict[str, list[Any]] = {
        sweep.setting.capitalize(): [point.label for point in sweep.points],
        **{
            heading: [each and unit.of(getattr(each, f"{figure}_bytes")) for each in estimates]
            for heading, figure in figures.items()
        },
        "Verdict": [(each.verdict or "") if each else "can't run" for each in estimates],
    }
    if any(times := [each and each.step_seconds and 1000 * each.step_seconds for each in estimates]):
        columns["Step"] = times
    looks = dict.fromkeys(figures, display.amounts(unit))
    display.table(columns, looks, "The same figures as a table")
