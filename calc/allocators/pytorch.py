"""PyTorch's native caching allocator (c10/cuda/CUDACachingAllocator.cpp; constants from c10/core/AllocatorConfig.h)."""

from bisect import bisect_left
from collections import defaultdict

from calc.allocators.allocator import round_up
from calc.allocators.best_fit import BestFit, Block, Pool
from calc.units import MIB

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
        self.small: defaultdict[int, Pool] = defaultdict(list)
        self.large: defaultdict[int, Pool] = defaultdict(list)

    def allocate(self, size: int, stream: int) -> Block | None:
        size += -size % GRANULE
        if size <= LARGEST_SMALL:
            pool, least_remainder = self.small[stream], GRANULE
        else:
            pool, least_remainder = self.large[stream], LARGEST_SMALL + 1
        index = bisect_left(pool, (size,))
        if index == len(pool):
            if not self.grow(segment_size(size), pool):
                return None
            index = len(pool) - 1
        return self.take(pool, index, size, least_remainder)

    def grow(self, size: int, pool: Pool) -> bool:
        if self.reserved + size > self.capacity:
            self.release()
            if self.reserved + size > self.capacity:
                return False
        self.add_segment(size, pool)
        return True
