"""PyTorch's allocator with `expandable_segments:True`: one address range for each pool, mapped page by page."""

from calc.allocators.allocator import round_up
from calc.allocators.pool import Block, Pool, by_start
from calc.allocators.pytorch import GRANULE, LARGE_SEGMENT, LARGEST_SMALL, SMALL_SEGMENT, CachingAllocator

RANGE_BYTES = LARGE_SEGMENT << 256  # never exhausted. PyTorch's is 9/8 of the card, after which it opens another.


class ExpandableAllocator(CachingAllocator):
    """What is not mapped of a pool's range is the free blocks of a second pool: its gaps."""

    least_large_remainder = GRANULE

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self._ranges: dict[Pool, tuple[Pool, int]] = {}  # each pool's gaps, and the size of its pages

    def choose(self, size: int, pool: Pool) -> Block | None:
        """A block counts the gap after it as its own, so the one that could grow is kept for last."""
        chosen, least = None, None
        for block in pool.fitting(size):
            reach = block.size + (block.next.size if block.next.peers else 0)
            if least is not None and reach >= least:
                break
            chosen, least = block, reach
        return chosen

    def grow(self, size: int, pool: Pool) -> Block | None:
        """Map what is missing of the lowest stretch of gaps and free blocks that is long enough."""
        if pool not in self._ranges:
            self._ranges[pool] = self.pools[pool], SMALL_SEGMENT if size <= LARGEST_SMALL else LARGE_SEGMENT
            self.pools[pool].add_segment(0, RANGE_BYTES)
        gaps, page = self._ranges[pool]
        firsts = (gap.prev if gap.prev.peers else gap for gap in sorted(gaps.fitting(0), key=by_start))
        block = next(first for first in firsts if _is_unused(first, size))
        while block.pool is gaps or block.size < size:
            gap = block if block.pool is gaps else block.next
            mapped = min(gap.size, round_up(block.start + size - gap.start, page))
            if not self.has_room(mapped):
                return None
            block = pool.add(gaps.take(gap, mapped))
            self.reserved += mapped
        return block

    def release(self) -> None:
        """Unmap every wholly free page."""
        for pool, (gaps, page) in self._ranges.items():
            for block in [*pool.fitting(page)]:
                head = -block.start % page
                if unmapped := (block.size - head) // page * page:
                    kept = pool.take(block, head) if head else None
                    gaps.add(pool.take(block, unmapped))
                    self.reserved -= unmapped
                    if kept:
                        pool.add(kept)


def _is_unused(block: Block, size: int) -> bool:
    """Whether so many bytes from its start are all free or unmapped."""
    while block.peers and block.size < size:
        block, size = block.next, size - block.size
    return bool(block.peers)
