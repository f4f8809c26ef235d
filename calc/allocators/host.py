"""Host memory, for jobs on the CPU: nothing is rounded and nothing is cached."""

from calc.allocators.allocator import Allocator


class HostAllocator(Allocator[tuple[int, int]]):
    def allocate(self, size: int, stream: int) -> tuple[int, int] | None:
        if self.reserved + size > self.capacity:
            return None
        self.reserved += size
        return 0, size

    def free(self, block: tuple[int, int]) -> None:
        self.reserved -= block[1]
