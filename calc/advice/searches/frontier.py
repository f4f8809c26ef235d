"""Where a card's memory ends, over the batch and one other size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from calc.advice.estimator import Beside, Estimator, Progress, capacity_of, no_progress, with_progress
from calc.advice.searches.limits import fitting, safely
from calc.advice.searches.search import Search, Trial
from calc.advice.searches.sizes import amount_of, grid_for, require_size
from calc.engine.result import Estimate, Verdict
from calc.network.grid import Grid, Size, with_setting
from calc.network.model import Model
from calc.network.shapes import CannotRun
from calc.runtimes.registry import at_sizes
from calc.scenario import LARGEST_EXTENT, Scenario

TOLERANCE = 0.05  # of a batch: a few pixels on the map, and half of a search's time

_SURELY_ROOMY = 0.5  # of the capacity: an arena that doubles takes no more than twice this at any smaller batch
_SIZES = 7  # each with about twice the tokens or pixels of the one before


@dataclass(frozen=True)
class Edge:
    """Both batches were tried, and are within about TOLERANCE of where their verdict ends. Either may be 0."""

    size: Size | None  # None where only the batch is varied
    roomy_batch: int  # it fits at the top of its range too
    largest_batch: int  # it fits, though it may be tight
    # Memory does not always grow with the batch. Of the powers of two and the job's own, those that break the order.
    exceptions: Mapping[int, Verdict]

    def verdict_at(self, batch: int) -> Verdict:
        return self.exceptions.get(batch) or Verdict.of(batch <= self.largest_batch, batch <= self.roomy_batch)


def frontier(
    model: Model, scenario: Scenario, setting: str | None, beside: Beside = (), progress: Progress = no_progress
) -> tuple[Edge, ...]:
    """For sizes around the scenario's own, the smallest first. Those that the model can't run at are left out."""
    require_size(model, "batch")
    estimator, own = Estimator(model, beside), at_sizes(model, scenario).sizes
    sizes: list[Size | None] = [getattr(own, setting) if setting else None]
    if setting and (grid := grid_for(model, scenario, setting)):
        sizes = [*_around(grid, getattr(own, setting))]
    edges: list[Edge] = []
    for size in with_progress(sizes, progress):
        job = with_setting(scenario, setting, size) if setting else scenario
        if edge := _edge(estimator, job, size, _expected(edges, size) if edges else own.batch or 1):
            edges.append(edge)
    return tuple(edges)


def _around(grid: Grid, own: Size) -> list[Size]:
    """As many on each side, unless the grid ends."""
    middle = max(1, grid.index_of(grid.base)) if own else 1024  # a cache may start empty
    steps = grid.rounder(middle)
    indices = (middle * grid.stride / steps.stride * 2 ** (n / grid.power) for n in range(-_SIZES, _SIZES) if n)
    others = (steps.size_at(max(1, min(round(index), grid.top * grid.stride // steps.stride))) for index in indices)
    sizes = sorted({own, *others}, key=amount_of)
    first = max(0, min(sizes.index(own) - _SIZES // 2, len(sizes) - _SIZES))
    return sizes[first : first + _SIZES]


def _expected(edges: list[Edge], size: Size | None) -> int:
    """The batch falls about as the samples grow."""
    last = edges[-1]
    return max(1, last.largest_batch * max(1, amount_of(last.size or 1)) // max(1, amount_of(size or 1)))


def _edge(estimator: Estimator, job: Scenario, size: Size | None, guess: int) -> Edge | None:
    @cache
    def estimate(batch: int) -> Estimate | None:
        try:
            return estimator.for_verdict(with_setting(job, "batch", batch))
        except CannotRun:
            return None

    def fits(batch: int) -> Trial | None:
        return fitting(result) if (result := estimate(batch)) else None

    def is_roomy(batch: int) -> Trial | None:
        return safely(result) if (result := estimate(batch)) else None

    if not estimate(guess):
        return None
    largest = Search(fits, guess, LARGEST_EXTENT, tolerance=TOLERANCE).run()
    roomy = largest and Search(is_roomy, largest, largest, tolerance=TOLERANCE).run()

    def doubtful() -> Iterator[int]:
        """Down from just beyond the edge, while the card is well filled."""
        yield from [job.batch] if job.batch and job.batch <= 2 * largest else []
        for power in reversed(range(min(2 * largest, LARGEST_EXTENT).bit_length())):
            yield 1 << power
            if (result := estimate(1 << power)) and result.high_bytes <= _SURELY_ROOMY * capacity_of(result):
                break

    in_order = Edge(size, roomy, largest, {})
    found = {batch: result.verdict for batch in doubtful() if (result := estimate(batch)) and result.verdict}
    return replace(in_order, exceptions={at: its for at, its in found.items() if its != in_order.verdict_at(at)})
