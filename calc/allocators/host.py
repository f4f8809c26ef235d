"""Host memory, for jobs on the CPU: nothing is rounded and nothing is cached."""

from calc.allocators.allocator import Allocator
from calc.allocators.pool import Block


class HostAllocator(Allocator):
    def allocate(self, size: int, stream: int) -> Block | None:
        if self.reserved + size > self.capacity:
            return None
        block = Block()  # of no pool
        block.size, self.reserved = size, self.reserved + size
        return block

    def free(self, block: Block) -> None:
        self.reserved -= block.size
