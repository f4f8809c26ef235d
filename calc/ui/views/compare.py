"""Two scenarios side by side: one that is pinned, and the one in the sidebar."""

from urllib.parse import urlencode

import streamlit as st

from calc import advice
from calc.advice.reports.wording import part_names
from calc.core.errors import Error
from calc.core.text import counted
from calc.core.units import format_apart, format_bytes
from calc.engine.result import Estimate
from calc.ui import answers, charts, display, faults, models, state, widgets
from calc.ui.query import PINNED, Query, about_the_job, pinned, query_from

_STAYS = "The pinned scenario stays as you change the other."
_OF_A_SERVER = "A server counts with just the cache that its requests need, and with all that it would put on the card."
_SAME_SPEED = 0.02
_FIGURES = {"allocated_bytes": "Allocated", "reserved_bytes": "Reserved", "process_bytes": "**Process**, which is:"}


def pinning(settings: state.Settings) -> state.Settings:
    job = urlencode({"model": models.chosen(settings), **about_the_job(settings)})
    return {PINNED: job, "pinned_price": state.settings().get("price", "")}


def show(query: Query) -> None:
    now = state.settings()
    if PINNED not in now:
        state.stage(pinning(now))
    held = pinned(state.settings())
    try:
        other = query_from(held)
        first, second = (answers.as_needed(answers.estimate(each)) for each in (other, query))
    except Error as error:
        display.alert(f"The pinned scenario can't be estimated. {error}")
        widgets.action("Pin this one instead", pinning(now), icon=":material/keep:")
        return
    changes = advice.difference(first, second)
    if other == query:
        display.heading("This scenario is pinned", "Change any setting, or the model, to see the two side by side.")
    else:
        remarks = _on_the_gpus(first, second), _OF_A_SERVER * bool(first.server or second.server)
        display.heading(_headline(first, second), " ".join(filter(None, remarks)) or _STAYS)
    left, right = st.container(key="pair").columns(2, border=True)
    with left:
        back = {**dict.fromkeys(about_the_job(now), ""), **held, "price": state.settings().get("pinned_price", "")}
        _side("Pinned", other, first, second, ("Go back to it", back) if other != query else None)
        _time(other, first, "pinned_price")
    with right:
        _side("Now", query, second, first, ("Pin it", pinning(now)) if other != query else None)
        _time(query, second, "price")
    if answers.has_epoch(other, first) or answers.has_epoch(query, second):
        widgets.text("samples", "Samples in the data set", placeholder="1 million", width=220)
    _table(first, second, changes)


def _headline(first: Estimate, second: Estimate) -> str:
    change = second.needed_bytes - first.needed_bytes
    each = " per GPU" * (max(first.scenario.gpus, second.scenario.gpus) > 1)
    memory = f"{format_bytes(abs(change))} {'more' if change > 0 else 'less'}" if change else "the same"
    before, after = _speed(first), _speed(second)
    if not (before and after) or before[1] != after[1] or abs((times := after[0] / before[0]) - 1) < _SAME_SPEED:
        return f"It now needs {memory}{each}" if change else f"Both need the same{each}"
    speed = (
        f"{times:.1f} times as fast" if times >= 2 else f"{abs(times - 1):.0%} {'faster' if times > 1 else 'slower'}"
    )
    return f"It now needs {memory}{each}, and is {speed}"


def _speed(estimate: Estimate) -> tuple[float, str] | None:
    """How many of what it gets through in a second."""
    if estimate.server and estimate.server.tokens_per_second:
        return estimate.server.tokens_per_second, "tokens written"
    if (timing := estimate.timing) and (rate := timing.tokens_per_second or timing.samples_per_second):
        return rate, "tokens" if timing.tokens else "samples"
    return None


def _time(query: Query, estimate: Estimate, price_setting: str) -> None:
    """Each side has a price of its own, since each may have its own card."""
    st.markdown(display.plain(advice.time_sentence(estimate)))
    if answers.has_epoch(query, estimate):
        price = widgets.text(price_setting, "Price of one GPU for an hour", placeholder="like 2.50", width=220)
        with faults.explained():
            if epoch := advice.epoch(estimate, state.settings().get("samples"), price or None):
                st.markdown(display.plain(epoch.sentence))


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
        (f":color[■]{{foreground='{colour[:7]}'}} {part_names(second)[part]}", *sizes, changes[part])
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
