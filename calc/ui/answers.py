"""What the views ask of the calculator, with progress while it works and the last few answers kept."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import streamlit as st

from calc import advice
from calc.core.memo import Memo
from calc.devices import stored
from calc.engine.result import Estimate
from calc.scenario import LARGEST_EXTENT, Scenario
from calc.ui.query import Query, estimate_of

T = TypeVar("T")

_FIGURES = ("allocated", "reserved", "process", "low", "high")
_fits: Memo[advice.Fits] = Memo(16)
_limits: Memo[advice.Limit] = Memo(32)


@contextmanager
def _progress(label: str) -> Iterator[advice.Progress]:
    slot = st.empty()

    def draw(done: int, total: int) -> None:
        # Drawing is also where Streamlit abandons a run whose settings have changed.
        slot.progress(min(1.0, done / max(1, total)), label)

    try:
        yield draw
    finally:
        slot.empty()


def _with_progress(label: str, kept: int, search: Callable[..., T]) -> Callable[..., T]:
    memo: Memo[T] = Memo(kept)

    def answer(query: Query, **arguments: Hashable) -> T:
        def searched() -> T:
            bar(0, 1)  # the first step may be the slowest
            return search(query.model, query.scenario, beside=query.beside, progress=bar, **arguments)

        with _progress(label) as bar:
            return memo.get((query.key, *arguments.items()), searched)

    return answer


# A sweep holds a whole estimate for each point, so fewer are kept.
sweep = _with_progress("Simulating each size…", 2, advice.sweep)
remedies = _with_progress("Simulating each change…", 16, advice.remedies)
cards = _with_progress("Simulating each card…", 32, advice.compare_cards)
frontier = _with_progress("Finding the largest batch at each size…", 16, advice.frontier)


def fits(place: Scenario) -> advice.Fits:
    with _progress("Trying each model…") as bar:
        return _fits.get((place, stored()), lambda: advice.fits(place, bar))


def estimate(query: Query) -> Estimate:
    with st.spinner("Simulating…", show_time=True):
        return estimate_of(query)


def detailed(query: Query) -> Estimate:
    """With its tables and timeline worked out, which on a large graph takes as long again."""
    with st.spinner("Simulating…", show_time=True):
        result = estimate_of(query)
        _ = result.activations, result.weights, result.timeline
        return result


def as_needed(estimate: Estimate) -> Estimate:
    """Without the cache that a server takes only because there is room, and with what spills from the card."""
    spare = estimate.process_bytes - estimate.needed_bytes
    if not spare:
        return estimate
    figures: dict[str, Any] = {f"{each}_bytes": getattr(estimate, f"{each}_bytes") - spare for each in _FIGURES}
    if spare > 0:  # a shorter context also shrinks llama.cpp's buffers
        cache = min(spare, estimate.parts["kv_cache"])
        less = {"kv_cache": cache, "temporaries": spare - cache}
    else:
        less = {"weights": spare}
    return replace(estimate, **figures, parts={part: size - less.get(part, 0) for part, size in estimate.parts.items()})


def with_its_context(query: Query) -> Query:
    """With the context that a server picked for itself, which may be far less than the model's own."""
    result = estimate(query)
    if not (result.server and result.server.context) or result.scenario.context:
        return query
    context = min(result.server.context // (result.scenario.batch or 1), query.model.positions or LARGEST_EXTENT)
    return replace(query, scenario=replace(query.scenario, context=context))


def has_epoch(query: Query, estimate: Estimate) -> bool:
    """Whether a pass over a data set can be timed. A recording may not know how many samples its step takes."""
    return bool(estimate.timing and (estimate.timing.samples or not query.is_recorded))


def limit(query: Query, setting: str) -> advice.Limit:
    """The largest batch does not depend on the job's own, so a changed batch takes no new search."""
    key = (replace(query, scenario=replace(query.scenario, batch=None)) if setting == "batch" else query).key
    with st.spinner("Searching…", show_time=True):
        return _limits.get((key, setting), lambda: advice.limit(query.model, query.scenario, setting, query.beside))


def places(query: Query) -> list[str]:
    """Where the model can be frozen or cut, in the order that they end: modules, or layers that are in none."""
    names: dict[str, None] = {}
    for row in reversed(detailed(replace(query, beside=())).activations):
        path = row.module.split(".")
        names |= dict.fromkeys(".".join(path[: depth + 1]) or row.name for depth in range(len(path)))
    return list(reversed(names))
