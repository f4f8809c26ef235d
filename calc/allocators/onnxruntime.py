"""ONNX Runtime's arena (onnxruntime/core/framework/bfc_arena.cc). It never releases a region to make room."""

from numpy import float32

from calc.allocators.allocator import round_up
from calc.allocators.arena import GRANULE, Arena, doubled
from calc.units import GIB, MIB

LARGEST_DOUBLED = GIB
BACKPEDAL = float32(0.9)
SMALLEST_RETRY = 8192


class ExactArena(Arena):
    """`arena_extend_strategy=kSameAsRequested`."""

    def region_for(self, size: int) -> int | None:
        return size if self.reserved + size <= self.capacity else None


class DoublingArena(Arena):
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
