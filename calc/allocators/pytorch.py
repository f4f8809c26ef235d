"""PyTorch's native caching allocator (c10/cuda/CUDACachingAllocator.cpp; constants from c10/core/AllocatorConfig.h)."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import cache
from math import inf
from typing import TypeAlias

from calc.allocators.allocator import Allocator, Ledger, round_up
from calc.allocators.pool import Block, Pool, by_start
from calc.core.units import MIB

GRANULE = 512
LARGEST_SMALL = MIB
SMALL_SEGMENT = 2 * MIB
LARGE_SEGMENT = 20 * MIB
LEAST_WITH_OWN_SEGMENT = 10 * MIB
OWN_SEGMENT_GRANULE = 2 * MIB

# The rounded size, its pool, the least remainder that is split off, and the pool's free blocks of just that size.
Request: TypeAlias = tuple[int, Pool, int, list[Block]]


def segment_size(size: int) -> int:
    if size <= LARGEST_SMALL:
        return SMALL_SEGMENT
    return LARGE_SEGMENT if size < LEAST_WITH_OWN_SEGMENT else round_up(size, OWN_SEGMENT_GRANULE)


class CachingAllocator(Allocator):
    """Each stream has a pool for small blocks and one for large. Nothing returns to the device until it is full."""

    least_large_remainder = LARGEST_SMALL + 1  # that is split off a block

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.alike = 0, inf
        self._requests: list[Request] = []  # by buffer

    def allocate(self, size: int, stream: int) -> Block | None:
        size, pool, least_remainder, _ = self._request(size, stream)
        if not (block := self.choose(size, pool) or self.grow(size, pool)):
            self.release()
            block = self.grow(size, pool)
        return block and pool.take(block, size, least_remainder)

    def _request(self, size: int, stream: int) -> Request:
        size += -size % GRANULE
        small = size <= LARGEST_SMALL
        pool = self.pools[stream, small]
        return size, pool, GRANULE if small else self.least_large_remainder, pool.free[size]

    def choose(self, size: int, pool: Pool) -> Block | None:
        """The free block to use."""
        return pool.best(size)

    def grow(self, size: int, pool: Pool) -> Block | None:
        """A free block for this request; None where the device has no room."""
        return self.add_segment(whole, pool) if self.has_room(whole := segment_size(size)) else None

    def has_room(self, size: int) -> bool:
        """The only place that reads the capacity."""
        (least, most), wanted = self.alike, self.reserved + size
        self.alike = (max(least, wanted), most) if wanted <= self.capacity else (least, min(most, wanted - 1))
        return wanted <= self.capacity

    def run(self, events: Sequence[int], ledger: Ledger) -> bool:
        """`Pool`'s methods written out in one loop, since most of a search is spent here."""
        if not self._requests:
            self._requests = [*map(cache(self._request), ledger.sizes, ledger.streams)] * ledger.copies
        requests, live, block_sizes = self._requests, ledger.live, ledger.block_sizes
        for event in events:
            if event >= 0:
                size, pool, least_remainder, peers = requests[event]
                if not peers:
                    sizes = pool.sizes
                    if (sizes and sizes[-1] > size) or self._grows(size, pool, ledger):
                        peers = pool.free[sizes[bisect_left(sizes, size)]]
                if not peers or (block := peers[0]).next.peers:  # the card is full, or this block could expand
                    if super().run((event,), ledger):
                        continue
                    return False
                del peers[0]
                found = block.size
                if not peers:
                    del pool.sizes[bisect_left(pool.sizes, found)]
                if found - size < least_remainder:
                    live[event], block.peers = block, None
                    block_sizes.append(found)
                    continue
                live[event] = front = pool.spare.pop() if pool.spare else pool.new_block()
                front.start, front.size, front.peers = block.start, size, None
                front.prev, front.next = block.prev, block
                block.prev.next = block.prev = front
                block.start += size
                found -= size
                block_sizes.append(size)
            elif block := live[~event]:
                found, pool = block.size, block.pool
                block_sizes.append(found)
                if (peers := (before := block.prev).peers) and before.pool is pool:
                    if len(peers) > 1:
                        del peers[bisect_left(peers, before.start, key=by_start)]
                    else:
                        del peers[0], pool.sizes[bisect_left(pool.sizes, before.size)]
                    block.start, block.prev, before.prev.next = before.start, before.prev, block
                    found += before.size
                    pool.spare.append(before)
                if (peers := (after := block.next).peers) and after.pool is pool:
                    if len(peers) > 1:
                        del peers[bisect_left(peers, after.start, key=by_start)]
                    else:
                        del peers[0], pool.sizes[bisect_left(pool.sizes, after.size)]
                    block.next, after.next.prev = after.next, block
                    found += after.size
                    pool.spare.append(after)
            else:
                block_sizes.append(0)
                continue
            # What is left of the block, or what was freed with its neighbours, joins the pool.
            block.size = found
            block.peers = peers = pool.free[found]
            if not peers:
                peers.append(block)
                insort(pool.sizes, found)
            elif block.start < peers[0].start:  # as most are: the lowest was handed out last
                peers.insert(0, block)
            else:
                insort(peers, block, key=by_start)
        return True

    def _grows(self, size: int, pool: Pool, ledger: Ledger) -> bool:
        reserved, block = self.reserved, self.grow(size, pool)
        if self.reserved > reserved:
            ledger.levels[len(ledger.block_sizes)] = self.reserved
        return bool(block)

    def give_up(self, row: int, ledger: Ledger) -> None:
        """From now on these ask an empty pool for more than the card has, so `run` leaves them to the plain loop."""
        super().give_up(row, ledger)
        never, rows = self._request(2 * int(self.capacity) + 1, stream=-1), len(ledger.sizes)
        for each in ledger.given_up:
            self._requests[each::rows] = [never] * ledger.copies
