"""Segments cut into blocks, the smallest that fits first: what PyTorch's, ONNX Runtime's and TensorFlow's share."""

from bisect import bisect_left, insort
from typing import TypeAlias

from calc.allocators.allocator import Allocator

# Plain tuples, since this is the hot path. They sort by size and then by address, which is the order of best fit.
Block: TypeAlias = tuple[int, int, "Pool"]  # size, address, and where it returns to
Pool: TypeAlias = list[Block]  # free blocks, sorted


class BestFit(Allocator[Block]):
    """A subclass rounds a request, chooses its pool and block, and says how to grow."""

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.segments: dict[int, int] = {}  # address: size
        self.free_from: dict[int, Block] = {}  # free blocks by their start,
        self.free_until: dict[int, Block] = {}  # and by their end
        self.next_address = 0

    def take(self, pool: Pool, index: int, size: int, least_remainder: int) -> Block:
        """Hand out the front of a free block, or all of it where too little would remain."""
        block = pool.pop(index)
        found, address, _ = block
        del self.free_from[address]
        if found - size < least_remainder:
            del self.free_until[address + found]
            return block
        remainder = self.free_from[address + size] = self.free_until[address + found] = (
            found - size, address + size, pool,
        )  # fmt: skip
        insort(pool, remainder, 0, index)
        return size, address, pool

    def free(self, block: Block) -> None:
        size, start, pool = block
        end = start + size
        free_from, free_until = self.free_from, self.free_until
        if start in free_until and free_until[start][2] is pool:
            before = free_until.pop(start)
            del pool[bisect_left(pool, before)]
            start = before[1]
        if end in free_from and free_from[end][2] is pool:
            after = free_from.pop(end)
            del pool[bisect_left(pool, after)]
            end += after[0]
        free_from[start] = free_until[end] = merged = (end - start, start, pool)
        insort(pool, merged)

    def add_free(self, block: Block) -> None:
        """Make newly reserved memory available."""
        self.reserved += block[0]
        BestFit.free(self, block)

    def remove_free(self, block: Block) -> None:
        """Return a free block to the device."""
        size, address, pool = block
        del pool[bisect_left(pool, block)], self.free_from[address], self.free_until[address + size]
        self.reserved -= size

    def add_segment(self, size: int, pool: Pool) -> None:
        """Addresses rise, so the oldest segment wins a tie. A gap keeps blocks from merging across segments."""
        address = self.next_address
        self.segments[address] = size
        self.free_from[address] = self.free_until[address + size] = block = size, address, pool
        insort(pool, block)
        self.reserved += size
        self.next_address += size + 1

    def free_segments(self) -> list[Block]:
        return [block for address, block in self.free_from.items() if self.segments.get(address) == block[0]]

    def release(self) -> None:
        """Return every wholly free segment to the device."""
        for block in self.free_segments():
            self.remove_free(block)
            del self.segments[block[1]]
