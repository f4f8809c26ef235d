"""Host memory, for jobs on the CPU: nothing is rounded and nothing is cached."""

from calc.allocators.allocator import Allocator


class HostAllocator(Allocator[int]):
    def allocate(self, size: int, stream: int) -> int | None:
        if self.allocated + size > self.capacity:
            return None
        self.allocated = self.reserved = self.allocated + size
        return size

    def free(self, block: int) -> None:
        self.allocated = self.reserved = self.allocated - block
