"""Host memory, for jobs on the CPU: nothing is rounded and nothing is cached."""

from typing import NamedTuple

from calc.allocators.allocator import Allocator


class Bytes(NamedTuple):
    size: int


class HostAllocator(Allocator[Bytes]):
    def allocate(self, size: int, stream: int) -> Bytes | None:
        if self.reserved + size > self.capacity:
            return None
        self.reserved += size
        return Bytes(size)

    def free(self, block: Bytes) -> None:
        self.reserved -= block.size
