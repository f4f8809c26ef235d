"""Segments cut into blocks, the smallest that fits first: what PyTorch's, ONNX Runtime's and TensorFlow's share."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from calc.allocators.allocator import Allocator

Block: TypeAlias = tuple[int, int, "Pool"]  # its start, its end, and where it returns to


class Pool:
    """Free blocks by size and then by address, which is the order of best fit. Thousands share a few sizes."""

    __slots__ = ("edges", "sizes", "starts")

    def __init__(self) -> None:
        self.sizes: list[int] = []  # each distinct one, sorted
        self.starts: defaultdict[int, list[int]] = defaultdict(list)  # by size, sorted
        self.edges: dict[int, int] = {}  # from a start to its end, and back. Free blocks never touch

    def best(self, size: int) -> tuple[int, int] | None:
        """The size and the start of the first block that is large enough."""
        index = bisect_left(self.sizes, size)
        return (found := self.sizes[index], self.starts[found][0]) if index < len(self.sizes) else None

    def fitting(self, size: int) -> Iterator[tuple[int, int]]:
        """The same of every such block, in order."""
        for index in range(bisect_left(self.sizes, size), len(self.sizes)):
            for start in self.starts[found := self.sizes[index]]:
                yield found, start

    def add(self, start: int, end: int) -> None:
        """It merges with its free neighbours."""
        if start in self.edges:
            self.remove(start := self.edges[start])
        if end in self.edges:
            end = self.remove(end)
        self.edges[start], self.edges[end] = end, start
        if not (alike := self.starts[end - start]):
            insort(self.sizes, end - start)
        insort(alike, start)

    def remove(self, start: int) -> int:
        """The block's end."""
        end = self.edges.pop(start)
        alike = self.starts[end - start]
        del self.edges[end], alike[bisect_left(alike, start)]
        if not alike:
            del self.sizes[bisect_left(self.sizes, end - start)]
        return end

    def take(self, start: int, size: int, least_remainder: int) -> Block:
        """Hand out the front of a free block, or all of it where too little would remain."""
        end = self.remove(start)
        if end - start - size < least_remainder:
            return start, end, self
        self.add(start + size, end)
        return start, start + size, self


class BestFit(Allocator[Block]):
    """A subclass rounds a request, chooses its pool and block, and says how to grow."""

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.segments: dict[int, Block] = {}  # by start
        self.next_address = 0

    def free(self, block: Block) -> None:
        start, end, pool = block
        pool.add(start, end)

    def add_segment(self, size: int, pool: Pool) -> int:
        """Its start. Addresses rise, so the oldest wins a tie. A gap keeps blocks from merging across segments."""
        start = self.next_address
        self.segments[start] = start, start + size, pool
        pool.add(start, start + size)
        self.reserved += size
        self.next_address += size + 1
        return start

    def free_segments(self) -> list[Block]:
        return [(start, end, pool) for start, end, pool in self.segments.values() if pool.edges.get(start) == end]

    def release(self) -> None:
        """Return every wholly free segment to the device."""
        for start, _, pool in self.free_segments():
            self.reserved -= pool.remove(start) - start
            del self.segments[start]
