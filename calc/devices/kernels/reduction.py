"""The scratch that the kernel of a sum or a mean takes (ATen/native/cuda/Reduce.cuh)."""

from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from calc.core.dtypes import Shape
from calc.devices.hardware import Hardware

_THREADS_PER_BLOCK, _WARP = 512, 32
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_ACCUMULATOR_BYTES = 4
_INDEXABLE_BYTES = 2**31


class Reduction(NamedTuple):
    """Where too few outputs would leave the card idle, each is split across blocks, with a buffer and semaphores."""

    blocks: int
    threads_per_block: int
    per_thread: int  # inputs
    bytes_per_split: int
    semaphores: bool = False  # which of the two this is

    def bytes_on(self, hardware: Hardware) -> int:
        wanted = hardware.multiprocessors * (hardware.threads_per_multiprocessor // self.threads_per_block)
        if self.blocks > wanted or not hardware.has("gpu"):
            return 0
        splits = min(_ceiling(wanted, self.blocks), _ceiling(self.per_thread, _LEAST_PER_THREAD))
        splits = max(splits, _ceiling(self.per_thread, _MOST_PER_THREAD))
        return 0 if splits == 1 else 4 * self.blocks if self.semaphores else splits * self.bytes_per_split


@lru_cache(maxsize=4096)
def reduction_scratch(shape: Shape, strides: Shape, width: int, axes: frozenset[int]) -> tuple[Reduction, ...]:
    """Nothing where no card would split it. `width` is an element's bytes."""
    reduced = _coalesced([(strides[axis], shape[axis]) for axis in axes])
    kept = _coalesced([(strides[axis], shape[axis]) for axis in range(len(shape)) if axis not in axes])
    if not reduced:
        return ()
    inputs, outputs = prod(extent for _, extent in reduced), prod(extent for _, extent in kept)
    along_fastest = not kept or reduced[0][0] < kept[0][0]
    # A tensor beyond 32-bit indexing is halved along its slowest axis until the pieces are within it.
    while inputs * outputs * width > _INDEXABLE_BYTES:
        if outputs > 1 and (inputs == 1 or kept[-1][0] > reduced[-1][0]):
            outputs = _ceiling(outputs, 2)
        else:
            inputs = _ceiling(inputs, 2)
    vector = 1
    if along_fastest:
        fast, slow = inputs, outputs
        if reduced[0][0] == 1 and inputs >= 128 and len(reduced) == 1:
            fast //= 16 // min(width, 4)
    else:
        if kept[0][0] == 1:
            vector = gcd(4, kept[0][1], *(stride for stride, _ in (*reduced, *kept[1:])))
        fast, slow = max(outputs // vector, 1), inputs
    threads = _THREADS_PER_BLOCK // vector
    fast, slow = (1 << min(extent, threads).bit_length() - 1 for extent in (fast, slow))
    height = min(slow, threads // min(fast, _WARP))
    breadth = min(fast, threads // height)
    per_thread = _ceiling(inputs, (breadth if along_fastest else 1) * height)
    blocks = _ceiling(outputs // vector or 1, 1 if along_fastest else breadth)
    if per_thread < _MOST_PER_THREAD:
        return ()
    bytes_per_split = _ACCUMULATOR_BYTES * outputs * (1 if along_fastest else breadth * vector)
    return tuple(Reduction(blocks, breadth * height, per_thread, bytes_per_split, each) for each in (False, True))


def _coalesced(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """(stride, extent) pairs, fastest first, with neighbours in memory merged."""
    merged: list[tuple[int, int]] = []
    for stride, extent in sorted(axis for axis in axes if axis[1] != 1):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0], merged[-1][1] * extent)
        else:
            merged.append((stride, extent))
    return merged


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
