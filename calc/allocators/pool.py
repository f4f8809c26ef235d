"""Segments cut into blocks, the smallest that fits first: what PyTorch's, ONNX Runtime's and TensorFlow's share."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

by_start = attrgetter("start")


class Block:
    """A piece of a segment, linked to its neighbours there."""

    __slots__ = ("next", "peers", "pool", "prev", "size", "start")

    start: int
    size: int
    prev: "Block"
    next: "Block"
    pool: "Pool"  # where it returns to
    peers: list["Block"] | None  # the free blocks of its size, while it is one of them


class Pool:
    """Free blocks by size and then by address, which is the order of best fit. Thousands share a few sizes."""

    __slots__ = ("edge", "free", "made", "sizes", "spare")

    def __init__(self) -> None:
        self.sizes: list[int] = []  # each distinct one, sorted
        self.free: defaultdict[int, list[Block]] = defaultdict(list)  # by size, sorted by start
        self.spare: list[Block] = []  # left over from merging, since making one takes as long as a whole event
        self.made: list[Block] = []
        self.edge = self.new_block()  # never free: the neighbour at both ends of every segment

    def new_block(self) -> Block:
        self.made.append(block := Block())
        block.pool, block.peers = self, None
        return block

    def best(self, size: int) -> Block | None:
        """The first block that is large enough."""
        index = bisect_left(self.sizes, size)
        return self.free[self.sizes[index]][0] if index < len(self.sizes) else None

    def fitting(self, size: int) -> Iterator[Block]:
        """Every such block, in order."""
        for index in range(bisect_left(self.sizes, size), len(self.sizes)):
            yield from self.free[self.sizes[index]]

    def add_segment(self, start: int, size: int) -> Block:
        block = self.new_block()
        block.start, block.size, block.prev, block.next = start, size, self.edge, self.edge
        return self.add(block)

    def add(self, block: Block) -> Block:
        """It absorbs the neighbours that are free in this pool."""
        before, after = block.prev, block.next
        if before.peers and before.pool is self:
            self.spare.append(self.remove(before))
            block.start, block.size = before.start, block.size + before.size
            block.prev, before.prev.next = before.prev, block
        if after.peers and after.pool is self:
            self.spare.append(self.remove(after))
            block.size += after.size
            block.next, after.next.prev = after.next, block
        block.pool, block.peers = self, self.free[block.size]
        if not block.peers:
            insort(self.sizes, block.size)
        insort(block.peers, block, key=by_start)
        return block

    def remove(self, block: Block) -> Block:
        peers, block.peers = self.free[block.size], None
        del peers[bisect_left(peers, block.start, key=by_start)]
        if not peers:
            del self.sizes[bisect_left(self.sizes, block.size)]
        return block

    def take(self, block: Block, size: int, least_remainder: int = 1) -> Block:
        """Hand out the front of a free block, or all of it where too little would remain."""
        self.remove(block)
        if block.size - size < least_remainder:
            return block
        front = self.spare.pop() if self.spare else self.new_block()
        front.start, front.size, front.peers, front.prev, front.next = block.start, size, None, block.prev, block
        block.prev.next = block.prev = front
        block.start, block.size = block.start + size, block.size - size
        self.add(block)
        return front
