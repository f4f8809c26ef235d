"""PyTorch's allocator with `expandable_segments:True`: one address range for each pool, mapped page by page."""

from bisect import bisect_left

from calc.allocators.allocator import round_up
from calc.allocators.best_fit import BestFit, Block, Pool
from calc.allocators.pytorch import GRANULE, LARGE_SEGMENT, LARGEST_SMALL, SMALL_SEGMENT

RANGE_PAGES = 1 << 256  # never exhausted. PyTorch's is 9/8 of the card, after which it opens another.


class Range:
    def __init__(self, start: int, page: int) -> None:
        self.page = page
        self.pool: Pool = []
        self.gaps = {start: page * RANGE_PAGES}  # what is not mapped, as start: size


class ExpandableAllocator(BestFit):
    def __init__(self, capacity: int | None) -> None:
        super().__init__(capacity)
        self.ranges: dict[tuple[int, bool], Range] = {}

    def allocate(self, size: int, stream: int) -> Block | None:
        size += -size % GRANULE
        small = size <= LARGEST_SMALL
        space = self.ranges.get((stream, small)) or self._open_range(stream, small)
        pool, gaps = space.pool, space.gaps
        index = bisect_left(pool, (size,))
        if index == len(pool):
            if not self._map(space, size):
                self.release()
                if not self._map(space, size):
                    return None
            index = len(pool) - 1
        elif pool[index][0] + pool[index][1] in gaps:
            # A block counts the gap after it as its own, so the one that could grow is kept for last.
            while index + 1 < len(pool) and _reach(pool[index + 1], gaps) < _reach(pool[index], gaps):
                index += 1
        return self.take(pool, index, size, GRANULE)

    def release(self) -> None:
        """Unmap every wholly free page."""
        for space in self.ranges.values():
            for block in list(space.pool):
                size, start, pool = block
                end = start + size
                first, last = round_up(start, space.page), end - end % space.page
                if first < last:
                    self.remove_free(block)
                    space.gaps[first] = last - first
                    for edge_start, edge_end in ((start, first), (last, end)):
                        if edge_start < edge_end:
                            self.add_free((edge_end - edge_start, edge_start, pool))
            space.gaps = _joined(space.gaps)

    def _open_range(self, stream: int, small: bool) -> Range:
        start = len(self.ranges) * 2 * LARGE_SEGMENT * RANGE_PAGES
        space = self.ranges[stream, small] = Range(start, SMALL_SEGMENT if small else LARGE_SEGMENT)
        return space

    def _map(self, space: Range, size: int) -> bool:
        """Map what is missing of the lowest stretch of gaps and free blocks that is long enough."""
        starts = (self.free_until[gap][1] if gap in self.free_until else gap for gap in sorted(space.gaps))
        address = next(start for start in starts if self._is_unused(space, start, size))
        end = address + size
        while address < end:
            if address in space.gaps:
                gap = space.gaps[address]
                mapped = min(gap, round_up(end - address, space.page))
                if self.reserved + mapped > self.capacity:
                    return False
                del space.gaps[address]
                if mapped < gap:
                    space.gaps[address + mapped] = gap - mapped
                start = self.free_until[address][1] if address in self.free_until else address
                self.add_free((mapped, address, space.pool))
                address = start
            address += self.free_from[address][0]
        return True

    def _is_unused(self, space: Range, address: int, size: int) -> bool:
        end = address + size
        while address < end:
            if address in space.gaps:
                address += space.gaps[address]
            elif address in self.free_from:
                address += self.free_from[address][0]
            else:
                return False
        return True


def _reach(block: Block, gaps: dict[int, int]) -> int:
    size, address, _ = block
    return size + gaps.get(address + size, 0)


def _joined(gaps: dict[int, int]) -> dict[int, int]:
    start_by_end: dict[int, int] = {}
    for start, size in sorted(gaps.items()):
        start_by_end[start + size] = start_by_end.pop(start, start)
    return {start: end - start for end, start in start_by_end.items()}
