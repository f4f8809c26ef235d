"""What every allocator does alike: it holds segments in pools, and runs events."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import repeat
from math import inf
from typing import Any

from calc.allocators.pool import Block, Pool
from calc.traces.requests import Requests


class Ledger:
    """A replay in progress."""

    def __init__(self, requests: Requests) -> None:
        columns, count = requests.buffers, len(requests.sizes)
        self.sizes, self.copies = requests.sizes, requests.copies
        self.streams = [*map(columns.streams.get, range(count), repeat(0))]
        self.optional, self._workspaces = columns.optional, columns.workspaces
        self.given_up: set[int] = set()  # of those
        self.live: list[Any] = [None] * (count * self.copies)
        self.block_sizes: list[int] = []  # what each event so far took or freed
        self.levels = {0: 0}  # the reserved bytes, by the events that changed them

    def give_up(self, row: int) -> None:
        """PyTorch moves on to cuDNN's next plan, and keeps that for every call of this shape.

        The next plan that is much smaller needs almost nothing for most shapes, and some plan always does.
        """
        call = self._workspaces.get(row)
        self.given_up |= {row, *(each for each in self.optional if call and self._workspaces.get(each) == call)}


class Allocator(ABC):
    """A subclass rounds a request, chooses its pool and block, and says how to grow."""

    def __init__(self, capacity: int | None) -> None:
        self.capacity = inf if capacity is None else capacity
        self.reserved = 0  # taken from the device
        self.alike = self.capacity, self.capacity  # the least and the most capacity that would have changed nothing
        self.pools: defaultdict[Hashable, Pool] = defaultdict(Pool)
        self.next_address = 0

    @abstractmethod
    def allocate(self, size: int, stream: int) -> Block | None:
        """None where it is out of memory."""

    def free(self, block: Block) -> None:
        block.pool.add(block)

    def add_segment(self, size: int, pool: Pool) -> Block:
        """Addresses rise, so the oldest wins a tie."""
        self.reserved += size
        self.next_address += size
        return pool.add_segment(self.next_address - size, size)

    def free_segments(self) -> list[Block]:
        return [block for pool in self.pools.values() for block in pool.fitting(0) if block.prev is block.next]

    def release(self) -> None:
        """Return every wholly free segment to the device."""
        for block in self.free_segments():
            self.reserved -= block.pool.remove(block).size

    def close(self) -> None:
        """Break its reference cycles: a search replays hundreds of times while the garbage collector is paused."""
        for pool in self.pools.values():
            for block in pool.made:
                block.prev = block.next = block.pool = block.peers = None  # type: ignore[assignment]

    def give_up(self, row: int, ledger: Ledger) -> None:
        """An optional buffer did not fit."""
        ledger.give_up(row)

    def run(self, events: Sequence[int], ledger: Ledger) -> bool:
        """False where it runs out of memory."""
        live, block_sizes = ledger.live, ledger.block_sizes
        for event in events:
            reserved = self.reserved
            if event >= 0:
                row = event % len(ledger.sizes)
                wanted = row not in ledger.given_up
                block = live[event] = self.allocate(ledger.sizes[row], ledger.streams[row]) if wanted else None
                if wanted and not block:
                    if row not in ledger.optional:
                        return False
                    self.give_up(row, ledger)
                block_sizes.append(block.size if block else 0)
            elif block := live[~event]:
                block_sizes.append(block.size)
                self.free(block)
            else:
                block_sizes.append(0)
            if self.reserved != reserved:
                ledger.levels[len(block_sizes) - 1] = self.reserved
        return True


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
