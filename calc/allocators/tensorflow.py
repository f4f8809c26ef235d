"""TensorFlow's arena with memory growth on (xla/tsl/framework/bfc_allocator.cc). No measurement backs this one."""

from calc.allocators.arena import GRANULE, Arena, doubled
from calc.core.notes import Note
from calc.core.units import GIB, MIB, format_bytes

# What it leaves to the driver and its libraries (tensorflow/core/common_runtime/gpu/gpu_device.cc)
LEFT_ON_A_SMALL_CARD = 225 * MIB
LEFT_BY_CAPABILITY = {6: 500 * MIB, 7: 1050 * MIB, 8: 1536 * MIB, 9: 1800 * MIB}


class GrowingArena(Arena):
    next_region = 2 * MIB

    def region_for(self, size: int) -> int | None:
        if self.reserved + size > self.capacity:
            if self.reserved - sum(block.size for block in self.free_segments()) + size > self.capacity:
                return None
            self.release()
        region, self.next_region = doubled(self.next_region, size)
        return int(min(region, self.capacity - self.reserved)) // GRANULE * GRANULE


def memory_limit(free_bytes: int, capability_major: int) -> int:
    """The most that TensorFlow reserves on a card with so much free. By default it takes all of that at once."""
    left = LEFT_ON_A_SMALL_CARD if free_bytes < 2 * GIB else LEFT_BY_CAPABILITY[min(max(capability_major, 6), 9)]
    return free_bytes - left if free_bytes > left else free_bytes


def notes(limit: int | None) -> tuple[Note, ...]:
    """What a result says about this allocator. `limit` is `memory_limit`, where the card is known."""
    taken = "nearly the whole card" if limit is None else f"{format_bytes(limit)} of this card"
    return (
        Note("This is TensorFlow's allocator over PyTorch's allocations, so it is approximate.", guess=True),
        Note(
            f"By default TensorFlow takes {taken} at its first allocation, whatever the job needs. These figures are "
            "with memory growth on (TF_FORCE_GPU_ALLOW_GROWTH=true), where it grows in powers of two."
        ),
    )
