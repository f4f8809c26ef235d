"""Where the memory goes, and what was assumed."""

from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from calc import advice
from calc.core.notes import Note
from calc.core.text import printable
from calc.core.units import MIB, format_apart, format_bytes, format_count
from calc.devices import HOST
from calc.engine.result import Estimate, Verdict
from calc.tables import activation_table, weight_table
from calc.ui import answers, applying, charts, controls, display, faults, sidebar, state, timeline, widgets
from calc.ui.query import Query, own_draft
from calc.ui.views import layers

_HEAVIEST = 5


def show(query: Query) -> None:
    """What to do comes first on the page and last in the run, so that its searches keep nothing else waiting."""
    estimate = answers.detailed(query)
    with st.container(gap="xsmall"):
        with st.container():
            applying.last_applied()
        steps = []
        serves_none = estimate.server and not estimate.server.requests  # its verdict has said why
        if estimate.verdict and not serves_none and "batch" in advice.adjustable_sizes(query.model, query.scenario):
            steps.append((_next_step("batch"), _batch))
        if estimate.verdict in (Verdict.TIGHT, Verdict.DOES_NOT_FIT):
            steps.append((_next_step("remedy"), _remedy))
    _details(query, estimate)
    for place, draw in steps:
        with place, faults.explained():
            draw(query, estimate)


def _next_step(name: str) -> DeltaGenerator:
    return st.container(key=f"next-{name}", horizontal=True, vertical_alignment="center")


def _batch(query: Query, estimate: Estimate) -> None:
    limit = answers.limit(query, "batch")
    st.markdown(f":material/stacks: &nbsp;{display.plain(limit.sentence)}", width="content")
    if limit.recommended and limit.recommended != estimate.scenario.batch:
        applying.size_button("batch", limit.recommended)


def _remedy(query: Query, estimate: Estimate) -> None:
    found = answers.remedies(query, most=1)
    best = next((each for each in found.ranked if each.fits), None)
    sentence = " ".join([found.sentence, *found.hints[: 0 if best else 1]])
    st.markdown(f":material/build: &nbsp;{display.plain(sentence)}", width="content")
    if best:
        applying.remedy_button(query, best, 0)


def _details(query: Query, estimate: Estimate) -> None:
    with st.container(gap="xsmall"):
        charts.breakdown(estimate)
        charts.legend(estimate)
    _figures(query, estimate)
    with st.container():
        _each_gpu(estimate)
    if query.is_recorded:
        _holders(estimate)
    _step(estimate)
    _epoch(query, estimate)
    _assumptions(query, estimate)
    if query.is_recorded:
        return
    for name, table in (("activations", activation_table(estimate)), ("weights", weight_table(estimate))):
        display.heading(f"Heaviest {name}", layers.weighed_by(table))
        layers.grid(table.heaviest(_HEAVIEST), f"The heaviest {name}", query.training)
    widgets.action("See every layer", {"view": "layers"}, icon=":material/table_rows:")


def _holders(estimate: Estimate) -> None:
    display.heading("What holds the peak", "By the line that allocated it.")
    rows, unit = estimate.holders, display.Unit("MiB", MIB)
    columns: dict[str, list[Any]] = {
        "Allocated by": [printable(each.name) for each in rows],
        "Part": [advice.PART_NAMES[each.part] for each in rows],
        "Memory": [unit.of(each.bytes) for each in rows],
    }
    display.table(columns, {"Memory": display.amounts(unit)}, "What holds the peak", most_rows=_HEAVIEST)


def _figures(query: Query, estimate: Estimate) -> None:
    shown_by = "The peak resident memory" if estimate.scenario.gpu == HOST else "What nvidia-smi shows"
    likely = f"likely {format_bytes(estimate.low_bytes)} to {format_bytes(estimate.high_bytes)}"
    figures = [
        ("Allocated", estimate.allocated_bytes, "live tensors", "torch.cuda.max_memory_allocated()"),
        ("Reserved", estimate.reserved_bytes, "with the allocator's cache", "torch.cuda.max_memory_reserved()"),
        ("Process", estimate.process_bytes, likely, f"{shown_by}. The whisker on the bar is the top of its range."),
    ]
    with st.container(horizontal=True, vertical_alignment="center"):
        if not query.knows_only_bytes:
            _parameters(estimate, query.training)
        sizes = format_apart(*(size for _, size, _, _ in figures))
        for (label, _, meaning, help), size in zip(figures, sizes, strict=True):
            st.metric(label, size, help=display.plain(help), delta_description=meaning)
        if estimate.verdict in (Verdict.TIGHT, Verdict.DOES_NOT_FIT):
            widgets.action("Every remedy", {"view": "remedies"}, icon=":material/build:")
        elif (headroom := advice.headroom_bytes(estimate)) is not None:
            st.metric("To spare", format_bytes(headroom), delta_description="at the peak")


def _parameters(estimate: Estimate, training: bool) -> None:
    every = sum(row.parameters for row in estimate.weights)
    trained = sum(row.parameters for row in estimate.weights if row.trainable)
    training &= trained > 0  # a recording doesn't tell
    share = "all trainable" if trained == every else f"{format_count(trained)} trainable"
    st.metric(
        "Parameters", format_count(every), help=f"{every:,}", delta_description=share if training else "in the model"
    )


def _step(estimate: Estimate) -> None:
    with st.container(horizontal=True, wrap=False):
        display.heading("Memory over one step", display.plain(advice.peak_sentence(estimate)))
        zoomed = estimate.verdict == Verdict.FITS and widgets.switch("zoom", "Zoom in", charts.dwarfed(estimate))
    timeline.show(estimate, with_capacity=not zoomed)


def _epoch(query: Query, estimate: Estimate) -> None:
    if not answers.has_epoch(query, estimate):
        return
    display.heading("Time and cost")
    with st.container(horizontal=True):
        samples = widgets.text("samples", "Samples in the data set", placeholder="1 million", width=220)
        price = widgets.text("price", "Price of one GPU for an hour", placeholder="like 2.50", width=220)
    with faults.explained():
        if epoch := advice.epoch(estimate, samples or None, price or None):
            st.markdown(display.plain(epoch.sentence))
    display.notes(estimate.time_notes)


def _each_gpu(estimate: Estimate) -> None:
    gpus, listed = estimate.scenario.gpus, estimate.gpu_bytes
    if gpus == 1:
        return
    display.heading("Each GPU", "Cards don't pool their memory: each must hold its own share, so the fullest decides.")
    with st.container(horizontal=True):
        for gpu, size in enumerate(listed):
            rest = f" to {gpus - 1}, each" if gpu == len(listed) - 1 < gpus - 1 else ""
            st.metric(f"GPU {gpu}{rest}", format_bytes(size), width=150)


def _assumptions(query: Query, estimate: Estimate) -> None:
    """Each that can be overruled has its control beside it."""
    display.heading("What was assumed", "No file shows all that a job does. Overrule what you know better.")
    draft = own_draft(state.settings())
    offered = [] if query.beside else draft.applicable(controls.ASSUMPTIONS)  # a note might be about another model
    overrulable = {control.name: control for control in offered}
    others = []
    for note in estimate.notes:
        if control := overrulable.pop(note.setting or "", None):
            with st.container(horizontal=True, wrap=False, vertical_alignment="center"):
                st.markdown(f"- {display.marked(note)}", width="stretch")
                sidebar.draw(control, draft, key=f"overrule {control.name}", label_visibility="collapsed", width=175)
        else:
            others.append(note)
    display.notes([*others, Note(f"Correction for the card: {estimate.correction}.")])
