"""From runs at a few batches, the run at any other: each extent and each size is a polynomial in the batch."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from math import prod

from calc.sources.recordings.recording import Call, Layout, Run

_MOST_RUNS = 3  # a contrastive loss grows with the batch's square, and nothing usual grows faster


def are_alike(first: Run, second: Run) -> bool:
    """Whether they make the same calls on the same storages. A loop over the samples makes more in one."""

    def outline(run: Run) -> list[object]:
        calls = [(each.operator, [x and len(x.shape) for x in (*each.inputs, *each.outputs)]) for each in run.calls]
        return [(None if each.call is None else calls[each.call], each.storages, each.free) for each in run.events]

    return len(first.storages) == len(second.storages) and outline(first) == outline(second)


def at_batch(runs: Sequence[Run], batch: int) -> Run:
    """`runs` are alike."""
    runs = sorted(runs, key=lambda run: abs((run.batch or 0) - batch))[:_MOST_RUNS]
    known = [run.batch or 0 for run in runs]
    weights = [prod(Fraction(batch - other, own - other) for other in known if other != own) for own in known]

    @cache
    def grown(*values: int) -> int:
        return max(round(sum(weight * value for weight, value in zip(weights, values, strict=True))), 0)

    def layout(*each: Layout | None) -> Layout | None:
        if not (given := [*filter(None, each)]):
            return None
        shape, strides = map(grown, *(x.shape for x in given)), map(grown, *(x.strides for x in given))
        return Layout(tuple(shape), tuple(strides), given[0].dtype)

    def call(*each: Call) -> Call:
        inputs, outputs = map(layout, *(x.inputs for x in each)), map(layout, *(x.outputs for x in each))
        return replace(each[0], inputs=tuple(inputs), outputs=tuple(outputs))

    numbers: dict[tuple[int, ...], int] = {}
    events = [
        same[0]
        if same[0].call is None
        else replace(same[0], call=numbers.setdefault(tuple(each.call or 0 for each in same), len(numbers)))
        for same in zip(*(run.events for run in runs), strict=True)
    ]
    calls = [call(*(run.calls[number] for run, number in zip(runs, key, strict=True))) for key in numbers]
    storages = [
        replace(same[0], bytes=grown(*(x.bytes for x in same)), most_bytes=grown(*(x.most_bytes for x in same)))
        for same in zip(*(run.storages for run in runs), strict=True)
    ]
    return replace(runs[0], batch=batch, calls=tuple(calls), storages=tuple(storages), events=tuple(events))
