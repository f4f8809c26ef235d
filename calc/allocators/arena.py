"""The best-fit-with-coalescing arena that ONNX Runtime took from TensorFlow. They differ in how it grows."""

from abc import abstractmethod
from bisect import bisect_left

from calc.allocators.best_fit import BestFit, Block, Pool
from calc.core.units import MIB

GRANULE = 256
MOST_DEAD_BYTES = 128 * MIB  # in one block


class Arena(BestFit):
    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.pool: Pool = []

    def allocate(self, size: int, stream: int) -> Block | None:
        size += -size % GRANULE
        index = bisect_left(self.pool, (size,))
        if index == len(self.pool):
            region = self.region_for(size)
            if region is None:
                return None
            self.add_segment(region, self.pool)
            index = len(self.pool) - 1
        return self.take(self.pool, index, size, min(size, MOST_DEAD_BYTES))

    @abstractmethod
    def region_for(self, size: int) -> int | None:
        """The size of the region to add for a request that no block fits; None where the device has no room."""


def doubled(next_region: int, size: int) -> tuple[int, int]:
    """The region for a request, and the one after it: twice as large, unless this one had to double."""
    region = next_region
    while region < size:
        region *= 2
    return region, (2 * region if region == next_region else region)
