"""PyTorch's allocator with `expandable_segments:True`: one address range for each pool, mapped page by page."""

from calc.allocators.allocator import round_up
from calc.allocators.best_fit import Pool
from calc.allocators.pytorch import GRANULE, LARGE_SEGMENT, LARGEST_SMALL, SMALL_SEGMENT, CachingAllocator

RANGE_BYTES = LARGE_SEGMENT << 256  # never exhausted. PyTorch's is 9/8 of the card, after which it opens another.


class ExpandableAllocator(CachingAllocator):
    least_large_remainder = GRANULE

    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self._pages: dict[Pool, int] = {}  # the size of each pool's, in the order of their ranges

    def choose(self, size: int, pool: Pool) -> int | None:
        """A block counts the gap after it as its own, so the one that could grow is kept for last."""
        chosen, least = None, None
        for found, start in pool.fitting(size):
            reach = found + self.gaps.get(start + found, 0)
            if least is not None and reach >= least:
                break
            chosen, least = start, reach
        return chosen

    def grow(self, size: int, pool: Pool) -> int | None:
        """Map what is missing of the lowest stretch of gaps and free blocks that is long enough."""
        gaps, edges = self.gaps, pool.edges
        if pool not in self._pages:
            gaps[2 * RANGE_BYTES * len(self._pages)] = RANGE_BYTES
            self._pages[pool] = SMALL_SEGMENT if size <= LARGEST_SMALL else LARGE_SEGMENT
        number = [*self._pages].index(pool)
        starts = (edges.get(gap, gap) for gap in sorted(gaps) if gap // (2 * RANGE_BYTES) == number)
        start = next(start for start in starts if self._is_unused(pool, start, size))
        while (address := edges.get(start, start)) < start + size:
            mapped = min(gaps[address], round_up(start + size - address, self._pages[pool]))
            if not self.has_room(mapped):
                return None
            if rest := gaps.pop(address) - mapped:
                gaps[address + mapped] = rest
            pool.add(address, address + mapped)
            self.reserved += mapped
        return start

    def release(self) -> None:
        """Unmap every wholly free page."""
        for pool, page in self._pages.items():
            for size, start in [*pool.fitting(page)]:
                end = start + size
                first, last = round_up(start, page), end - end % page
                if first < last:
                    pool.remove(start)
                    self.gaps[first] = last - first
                    self.reserved -= last - first
                    for left in ((start, first), (last, end)):
                        if left[0] < left[1]:
                            pool.add(*left)
        for start in sorted(self.gaps, reverse=True):  # those that touch become one
            self.gaps[start] += self.gaps.pop(start + self.gaps[start], 0)

    def _is_unused(self, pool: Pool, address: int, size: int) -> bool:
        end = address + size
        while address < end:
            if address in self.gaps:
                address += self.gaps[address]
            elif pool.edges.get(address, 0) > address:
                address = pool.edges[address]
            else:
                return False
        return True
