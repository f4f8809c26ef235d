"""PyTorch's native caching allocator (c10/cuda/CUDACachingAllocator.cpp; constants from c10/core/AllocatorConfig.h)."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from math import inf

from calc.allocators.allocator import Ledger, round_up
from calc.allocators.best_fit import BestFit, Block, Pool
from calc.core.units import MIB

GRANULE = 512
LARGEST_SMALL = MIB
SMALL_SEGMENT = 2 * MIB
LARGE_SEGMENT = 20 * MIB
LEAST_WITH_OWN_SEGMENT = 10 * MIB
OWN_SEGMENT_GRANULE = 2 * MIB


def segment_size(size: int) -> int:
    if size <= LARGEST_SMALL:
        return SMALL_SEGMENT
    return LARGE_SEGMENT if size < LEAST_WITH_OWN_SEGMENT else round_up(size, OWN_SEGMENT_GRANULE)


class CachingAllocator(BestFit):
    """Each stream has a pool for small blocks and one for large. Nothing returns to the device until it is full."""

    least_large_remainder = LARGEST_SMALL + 1  # that is split off a block

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.alike = 0, inf
        self.pools: defaultdict[tuple[int, bool], Pool] = defaultdict(Pool)  # by stream, and whether it is for small
        self.gaps: dict[int, int] = {}  # where an expandable segment could map more, as start: size
        self._requests: list[tuple[int, Pool, int]] = []  # by buffer

    def allocate(self, size: int, stream: int) -> Block | None:
        size, pool, least_remainder = self._request(size, stream)
        start = self.choose(size, pool)
        if start is None and (start := self.grow(size, pool)) is None:
            self.release()
            start = self.grow(size, pool)
        return None if start is None else pool.take(start, size, least_remainder)

    def _request(self, size: int, stream: int) -> tuple[int, Pool, int]:
        """The rounded size, its pool, and the least remainder that is split off."""
        size += -size % GRANULE
        small = size <= LARGEST_SMALL
        return size, self.pools[stream, small], GRANULE if small else self.least_large_remainder

    def choose(self, size: int, pool: Pool) -> int | None:
        """The start of the free block to use."""
        return best[1] if (best := pool.best(size)) else None

    def grow(self, size: int, pool: Pool) -> int | None:
        """The start of a free block for this request; None where the device has no room."""
        return self.add_segment(whole, pool) if self.has_room(whole := segment_size(size)) else None

    def has_room(self, size: int) -> bool:
        """The only place that reads the capacity."""
        (least, most), wanted = self.alike, self.reserved + size
        self.alike = (max(least, wanted), most) if wanted <= self.capacity else (least, min(most, wanted - 1))
        return wanted <= self.capacity

    def run(self, events: Sequence[int], ledger: Ledger) -> bool:
        """`Pool`'s methods written out in one loop, since most of a search is spent here."""
        if not self._requests:
            self._requests = [*map(cache(self._request), ledger.sizes, ledger.streams)] * ledger.copies
        requests, gaps, live, changes = self._requests, self.gaps, ledger.live, ledger.changes
        for event in events:
            if event >= 0:
                size, pool, least_remainder = requests[event]
                sizes, edges = pool.sizes, pool.edges
                found, alike = size, pool.starts[size]
                if not alike and sizes and sizes[-1] > size:
                    found = sizes[bisect_left(sizes, size)]
                    alike = pool.starts[found]
                if not alike or (gaps and alike[0] + found in gaps):
                    if super().run((event,), ledger):
                        continue
                    return False
                start = alike.pop(0)
                end = edges.pop(start)
                if not alike:
                    del sizes[bisect_left(sizes, found)]
                if found - size < least_remainder:
                    del edges[end]
                    live[event] = start, end, pool
                    changes.append(found)
                    continue
                middle = start + size
                live[event], start = (start, middle, pool), middle
                changes.append(size)
            elif block := live[~event]:
                start, end, pool = block
                sizes, edges = pool.sizes, pool.edges
                changes.append(start - end)
                if start in edges:
                    found = start - edges[start]
                    alike, start = pool.starts[found], edges.pop(start)
                    del alike[bisect_left(alike, start)]
                    if not alike:
                        del sizes[bisect_left(sizes, found)]
                if end in edges:
                    found = edges[end] - end
                    alike = pool.starts[found]
                    del alike[bisect_left(alike, end)]
                    if not alike:
                        del sizes[bisect_left(sizes, found)]
                    end = edges.pop(end)
            else:
                changes.append(0)
                continue
            # What is left of the block, or what was freed with its neighbours, joins the pool.
            edges[start], edges[end] = end, start
            if alike := pool.starts[end - start]:
                insort(alike, start)
            else:
                alike.append(start)
                insort(sizes, end - start)
        return True

    def give_up(self, row: int, ledger: Ledger) -> None:
        """No block and no card is large enough for these from now on, so `run` leaves them to the plain loop."""
        super().give_up(row, ledger)
        never, rows = self._request(2 * int(self.capacity) + 1, 0), len(ledger.sizes)
        for each in ledger.given_up:
            self._requests[each::rows] = [never] * ledger.copies
