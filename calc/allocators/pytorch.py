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

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.alike = 0, inf
        self.small: defaultdict[int, Pool] = defaultdict(list)
        self.large: defaultdict[int, Pool] = defaultdict(list)
        self._requests: list[tuple[int, Pool, int, tuple[int]]] = []  # by buffer

    def allocate(self, size: int, stream: int) -> Block | None:
        size, pool, least_remainder, key = self._request(size, stream)
        index = bisect_left(pool, key)
        if index == len(pool):
            if not self.grow(segment_size(size), pool):
                return None
            index = len(pool) - 1
        return self.take(pool, index, size, least_remainder)

    def _request(self, size: int, stream: int) -> tuple[int, Pool, int, tuple[int]]:
        """The rounded size, its pool, the least remainder that is split off, and what to look for in the pool."""
        size += -size % GRANULE
        if size <= LARGEST_SMALL:
            return size, self.small[stream], GRANULE, (size,)
        return size, self.large[stream], LARGEST_SMALL + 1, (size,)

    def run(self, events: Sequence[int], ledger: Ledger) -> bool:
        """`allocate` and `free` written out in one loop, since most of a search is spent here."""
        if not self._requests:
            self._requests = [*map(cache(self._request), ledger.sizes, ledger.streams)] * ledger.copies
        requests, live, changes = self._requests, ledger.live, ledger.changes
        free_from, free_until = self.free_from, self.free_until
        for event in events:
            if event >= 0:
                size, pool, least_remainder, key = requests[event]
                if pool and pool[-1][0] >= size:
                    index = bisect_left(pool, key)
                elif self._has_room(whole := segment_size(size)):
                    self.add_segment(whole, pool)
                    index, ledger.levels[len(changes)] = len(pool) - 1, self.reserved
                elif super().run((event,), ledger):
                    continue
                else:
                    return False
                block = pool.pop(index)
                found, start, _ = block
                del free_from[start]
                if found - size < least_remainder:
                    del free_until[start + found]
                    live[event] = block
                    changes.append(found)
                else:
                    free_from[start + size] = free_until[start + found] = block = found - size, start + size, pool
                    insort(pool, block, 0, index)
                    live[event] = size, start, pool
                    changes.append(size)
            elif block := live[~event]:
                size, start, pool = block
                changes.append(-size)
                end = start + size
                if start in free_until:
                    block = free_until.pop(start)
                    del pool[bisect_left(pool, block)]
                    start = block[1]
                if end in free_from:
                    block = free_from.pop(end)
                    del pool[bisect_left(pool, block)]
                    end += block[0]
                free_from[start] = free_until[end] = block = end - start, start, pool
                insort(pool, block)
            else:
                changes.append(0)
        return True

    def give_up(self, row: int, ledger: Ledger) -> None:
        """No block and no card is large enough for these from now on, so `run` leaves them to the plain loop."""
        super().give_up(row, ledger)
        never, rows = self._request(2 * int(self.capacity) + 1, 0), len(ledger.sizes)
        for each in ledger.given_up:
            self._requests[each::rows] = [never] * ledger.copies

    def grow(self, size: int, pool: Pool) -> bool:
        if not self._has_room(size):
            self.release()
            if not self._has_room(size):
                return False
        self.add_segment(size, pool)
        return True

    def _has_room(self, size: int) -> bool:
        """The only place that reads the capacity."""
        (least, most), wanted = self.alike, self.reserved + size
        self.alike = (max(least, wanted), most) if wanted <= self.capacity else (least, min(most, wanted - 1))
        return wanted <= self.capacity
