"""Two scenarios side by side: one that is pinned, and the one in the sidebar."""

from urllib.parse import urlencode

import streamlit as st

from calc import advice
from calc.core.errors import Error
from calc.core.text import counted
from calc.core.units import format_apart, format_bytes
from calc.engine.result import Estimate
from calc.ui import answers, charts, display, models, state, widgets
from calc.ui.query import PINNED, Query, about_the_job, pinned, query_from

_STAYS = "The pinned scenario stays as you change the other."
_FIGURES = {"allocated_bytes": "Allocated", "reserved_bytes": "Reserved", "process_bytes": "**Process**, which is:"}


def pinning(settings: state.Settings) -> state.Settings:
    return {PINNED: urlencode({"model": models.chosen(settings), **about_the_job(settings)})}


def show(query: Query) -> None:
    now = state.settings()
    if PINNED not in now:
        state.stage(pinning(now))
    held = pinned(state.settings())
    try:
        other = query_from(held)
        first, second = answers.estimate(other), answers.estimate(query)
    except Error as error:
        display.alert(f"The pinned scenario can't be estimated. {error}")
        widgets.action("Pin this one instead", pinning(now), icon=":material/keep:")
        return
    changes = advice.difference(first, second)
    if other == query:
        display.heading("This scenario is pinned", "Change any setting, or the model, to see the two side by side.")
    else:
        display.heading(_headline(first, second), _on_the_gpus(first, second) or _STAYS)
    left, right = st.container(key="pair").columns(2, border=True)
    with left:
        back = {**dict.fromkeys(about_the_job(now), ""), **held}
        _side("Pinned", other, first, second, ("Go back to it", back) if other != query else None)
    with right:
        _side("Now", query, second, first, ("Pin it", pinning(now)) if other != query else None)
    _table(first, second, changes)


def _headline(first: Estimate, second: Estimate) -> str:
    change = second.needed_bytes - first.needed_bytes
    each = " per GPU" * (max(first.scenario.gpus, second.scenario.gpus) > 1)
    if not change:
        return f"Both need the same{each}"
    return f"It now needs {format_bytes(abs(change))} {'more' if change > 0 else 'less'}{each}"


def _on_the_gpus(first: Estimate, second: Estimate) -> str:
    if first.scenario.gpus == second.scenario.gpus == 1:
        return ""
    before, after = format_apart(*map(_on_all_gpus, (first, second)))
    total = (
        f"In all it needs {after} on {counted(second.scenario.gpus, 'GPU')}, against {before} on {first.scenario.gpus}."
    )
    jobs = first.scenario, second.scenario
    if not any(job.strategy not in (None, "split") for job in jobs):
        return f"The GPUs share one batch. {total}"
    samples = [job.effective_batch or 0 for job in jobs]
    step = f": a step now takes {counted(samples[1], 'sample')}, against {samples[0]:,}" * all(samples)
    return f"The batch is per GPU{step}. {total}"


def _on_all_gpus(estimate: Estimate) -> int:
    """The last that is listed stands for the rest."""
    listed = (estimate.needed_bytes,) if estimate.server else estimate.gpu_bytes
    return sum(listed) + listed[-1] * (estimate.scenario.gpus - len(listed))


def _side(
    title: str, query: Query, estimate: Estimate, other: Estimate, action: tuple[str, state.Settings] | None
) -> None:
    with st.container(gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            size, _ = format_apart(estimate.needed_bytes, other.needed_bytes)
            figure = f"**{title}: {size}** &nbsp;{display.badge(estimate.verdict)}"
            st.markdown(figure, width="stretch")
            if action:
                widgets.action(*action)
        charts.breakdown(estimate, beside=[other])
        st.caption(display.subject(query.in_words()))


def _table(first: Estimate, second: Estimate, changes: dict[str, int]) -> None:
    rows = [
        (f":color[■]{{foreground='{colour[:7]}'}} {charts.part_name(part, second)}", *sizes, changes[part])
        for part, colour in charts.PART_COLOURS.items()
        if any(sizes := (first.parts.get(part, 0), second.parts.get(part, 0)))
    ]
    rows[:0] = [(name, getattr(first, key), getattr(second, key), changes[key]) for key, name in _FIGURES.items()]
    lines = [
        f"| {name} | {' | '.join(format_apart(before, after))} | {_signed(change)} |"
        for name, before, after, change in rows
    ]
    with st.container(key="differences"):
        st.markdown(
            "\n".join(["| At the peak | Pinned | Now | Change |", "|---|--:|--:|--:|", *lines]), width="stretch"
        )


def _signed(change: int) -> str:
    return f":red[+{format_bytes(change)}]" if change > 0 else f":green[–{format_bytes(-change)}]" if change else ""
