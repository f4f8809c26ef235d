"""Replay allocation histories from real cards, and check every address and segment. Exits 1 where one differs.

    python -m tests.tools.replay_traces FOLDER

A history is gzipped JSON, cut from a PyTorch memory snapshot. `events` are [action, size, address, stream], with
`actions` as the legend. `initial_segments` are [address, size, stream, small, [[address, size, requested], ...]].

The eight that CI replays are not in this repository. Their snapshots were published on GitHub, in ZidongLiu/DeComFL,
silmont2000/assignment2-systems, kkaitlyn111/cs336-a2-systems, cranberrii/ftcourse, JasperSolt/EoR_NN,
HugePandaCoder/octree-nca-groupeq, Maphsge4/select_n and Constructor-Sun/code_location.
"""

import argparse
import gzip
import json
import sys
from itertools import pairwise
from pathlib import Path

from calc.allocators.pytorch import CachingAllocator, segment_size
from calc.allocators.pytorch_expandable import ExpandableAllocator


class Differs(Exception):
    pass


def expect(what, modelled, recorded):
    if modelled != recorded:
        raise Differs(f"{what}: the model has {modelled}, the card had {recorded}")


class Ordinary(CachingAllocator):
    """Segments go where the card put them, since the versions that made these histories break ties by address."""

    def __init__(self, initial_segments):
        super().__init__(None)
        self.live, self.announced = {}, []
        for start, size, stream, small, blocks in initial_segments:
            pool = self.pools[stream, bool(small)]
            segment = self.place(start, size, pool)
            edges = sorted({start, start + size, *(edge for at, length, _ in blocks for edge in (at, at + length))})
            self.live |= {at: pool.take(segment, end - at) for at, end in pairwise(edges)}
            for at in {*edges[:-1]} - {at for at, _, _ in blocks}:
                self.free(self.live.pop(at))

    def place(self, start, size, pool):
        self.next_address = start
        return self.add_segment(size, pool)

    def grow(self, size, pool):
        expect("new segments", [segment_size(size)], [length for _, length in self.announced])
        return self.place(*self.announced.pop(), pool)

    def follow(self, action, size, address, stream):
        if action == "segment_alloc":
            self.announced.append((address, size))
        elif action == "alloc":
            block = self.live[address] = self.allocate(size, stream)
            expect("new segments", [], self.announced)
            expect("address", block.start, address)
        elif action == "free_completed":
            self.free(self.live.pop(address))
        elif action == "segment_free":
            found = [block for block in self.free_segments() if block.start == address]
            expect("free bytes in a released segment", sum(block.size for block in found), size)
            self.reserved -= found[0].pool.remove(found[0]).size


class Expandable(ExpandableAllocator):
    def __init__(self, initial_segments):
        super().__init__(None)
        expect("segments at the start", [], initial_segments)
        self.live, self.shifts, self.mapped = {}, {}, 0

    def follow(self, action, size, address, stream):
        if action == "segment_map":
            self.mapped += size
        elif action == "segment_unmap":
            self.mapped -= size
            self.release()
        elif action == "alloc":
            block = self.live[address] = self.allocate(size, stream)
            expect("address", block.start + self.shifts.setdefault(block.pool, address - block.start), address)
            expect("mapped bytes", self.reserved, self.mapped)
        elif action == "free_completed":
            self.free(self.live.pop(address))


def check(history):
    """Raise Differs, or say what agreed."""
    allocator = (Expandable if history["expandable_segments"] else Ordinary)(history["initial_segments"])
    peak, allocations = allocator.reserved, 0
    for number, (code, *event) in enumerate(history["events"]):
        action = history["actions"][code]
        try:
            allocator.follow(action, *event)
        except Differs as difference:
            raise Differs(f"event {number}, {difference}") from None
        peak, allocations = max(peak, allocator.reserved), allocations + (action == "alloc")
    expect("peak reserved", peak, history["peak_reserved"])
    return f"{allocations:,} addresses, peak reserved {peak:,} bytes"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.json.gz"))
    if not paths:
        parser.error("that folder holds no *.json.gz")
    differing = 0
    for path in paths:
        try:
            print(f"same    {path.name}: {check(json.loads(gzip.decompress(path.read_bytes())))}")
        except Differs as difference:
            print(f"DIFFERS {path.name}: {difference}")
            differing += 1
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
