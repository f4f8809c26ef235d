"""The best-fit-with-coalescing arena that ONNX Runtime took from TensorFlow. They differ in how it grows."""

from abc import abstractmethod

from calc.allocators.allocator import Allocator
from calc.allocators.pool import Block
from calc.core.units import MIB

GRANULE = 256
MOST_DEAD_BYTES = 128 * MIB  # in one block


class Arena(Allocator):
    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.pool = self.pools["untagged"]

    def allocate(self, size: int, stream: int) -> Block | None:
        size += -size % GRANULE
        if not (block := self.pool.best(size)):
            if (region := self.region_for(size)) is None:
                return None
            block = self.add_segment(region, self.pool)
        return self.pool.take(block, size, min(size, MOST_DEAD_BYTES))

    @abstractmethod
    def region_for(self, size: int) -> int | None:
        """The size of the region to add for a request that no block fits; None where the device has no room."""


def doubled(next_region: int, size: int) -> tuple[int, int]:
    """The region for a request, and the one after it: twice as large, unless this one had to double."""
    region = next_region
    while region < size:
        region *= 2
    return region, (2 * region if region == next_region else region)
