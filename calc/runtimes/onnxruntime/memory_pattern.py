"""The one block in which later runs keep every intermediate tensor (core/framework/mem_pattern_planner.h)."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

from calc.allocators.allocator import round_up
from calc.allocators.arena import GRANULE


def pattern_size(first_run: Iterable[int], sizes: Sequence[int]) -> int:
    """Each buffer goes into the tightest gap below the high-water mark, or else after the last one."""
    spans: dict[int, tuple[int, int]] = {}
    live: list[tuple[int, int]] = []
    high_water = 0
    for event in first_run:
        if event < 0:
            del live[bisect_left(live, spans.pop(~event))]
            continue
        size = round_up(sizes[event], GRANULE)
        top, tightest, offset = 0, high_water + 1, None
        for start, end in live:
            if size <= start - top < tightest:
                tightest, offset = start - top, top
            top = end
        if offset is None or size <= high_water - top < tightest:
            offset = top
        span = spans[event] = (offset, offset + size)
        insort(live, span)
        high_water = max(high_water, offset + size)
    return high_water
