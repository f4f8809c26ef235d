"""ONNX Runtime's arena (onnxruntime/core/framework/bfc_arena.cc). It never releases a region to make room."""

from numpy import float32

from calc.allocators.allocator import round_up
from calc.allocators.arena import GRANULE, MOST_DEAD_BYTES, Arena, doubled
from calc.allocators.pool import Block
from calc.core.units import GIB, MIB

LARGEST_DOUBLED = GIB
BACKPEDAL = float32(0.9)
SMALLEST_RETRY = 8192


class StreamArena(Arena):
    """A block that a run has used is tagged with its stream, and merges with no untagged one until the run ends.

    Stream 0 is none, as for weights. A run ends when it has freed all that it took.
    """

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.tagged = self.pools["tagged"]
        self.held_by_run = 0

    def allocate(self, size: int, stream: int) -> Block | None:
        if not stream:
            return super().allocate(size, stream)
        size += -size % GRANULE
        tagged, untagged = self.tagged.best(size), self.pool.best(size)
        if tagged and (not untagged or (tagged.size, tagged.start) < (untagged.size, untagged.start)):
            block: Block | None = self.tagged.take(tagged, size, min(size, MOST_DEAD_BYTES))
        else:
            block = super().allocate(size, stream)
        if block is None:
            return None
        self.held_by_run += 1
        block.pool = self.tagged
        return block

    def free(self, block: Block) -> None:
        super().free(block)
        if block.pool is self.tagged:
            self.held_by_run -= 1
            if not self.held_by_run:
                for each in [*self.tagged.fitting(0)]:
                    self.pool.add(self.tagged.remove(each))


class ExactArena(StreamArena):
    """`arena_extend_strategy=kSameAsRequested`."""

    def region_for(self, size: int) -> int | None:
        return size if self.reserved + size <= self.capacity else None


class DoublingArena(StreamArena):
    """`arena_extend_strategy=kNextPowerOfTwo`, the default."""

    next_region = MIB

    def region_for(self, size: int) -> int | None:
        region, self.next_region = doubled(self.next_region, size)
        if self.next_region > region:
            self.next_region = min(self.next_region, LARGEST_DOUBLED)
        if self.reserved + size > self.capacity:
            return None
        while self.reserved + region > self.capacity:
            region = round_up(int(float32(region) * BACKPEDAL), GRANULE)
            if region < max(size, SMALLEST_RETRY):
                return None
        return region
