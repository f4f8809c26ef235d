"""The scratch that the kernel of a sum or a mean takes (ATen/native/cuda/Reduce.cuh)."""

from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from calc.devices.hardware import Hardware
from calc.dtypes import Shape

_THREADS_PER_BLOCK, _WARP = 512, 32
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_ACCUMULATOR_BYTES = 4
_INDEXABLE_BYTES = 2**31

Axes = tuple[tuple[int, int], ...]  # a stride and an extent for each


class Reduction(NamedTuple):
    """Where too few outputs would leave the card idle, each is split across blocks, with a buffer and semaphores."""

    reduced: Axes
    kept: Axes
    width: int  # an element's bytes
    semaphores: bool  # which of the two this is

    def bytes_on(self, hardware: Hardware) -> int:
        if not (hardware.has("gpu") and (launch := _launch(self.reduced, self.kept, self.width))):
            return 0
        wanted = hardware.multiprocessors * (hardware.threads_per_multiprocessor // launch.threads_per_block)
        if launch.blocks > wanted:
            return 0
        splits = min(_ceiling(wanted, launch.blocks), _ceiling(launch.per_thread, _LEAST_PER_THREAD))
        splits = max(splits, _ceiling(launch.per_thread, _MOST_PER_THREAD))
        return 0 if splits == 1 else 4 * launch.blocks if self.semaphores else splits * launch.bytes_per_split


@lru_cache(maxsize=4096)
def reduction_scratch(shape: Shape, strides: Shape, width: int, axes: frozenset[int]) -> tuple[Reduction, Reduction]:
    """Most turn out empty. That is left to `bytes_on`, so that a trace has the same events at every size."""
    reduced = tuple((strides[axis], shape[axis]) for axis in axes)
    kept = tuple((strides[axis], shape[axis]) for axis in range(len(shape)) if axis not in axes)
    return Reduction(reduced, kept, width, semaphores=False), Reduction(reduced, kept, width, semaphores=True)


class _Launch(NamedTuple):
    blocks: int
    threads_per_block: int
    per_thread: int  # inputs
    bytes_per_split: int


@lru_cache(maxsize=4096)
def _launch(reduced: Axes, kept: Axes, width: int) -> _Launch | None:
    """None where no card would split it."""
    reduced, kept = _coalesced(reduced), _coalesced(kept)
    if not reduced:
        return None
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
        return None
    bytes_per_split = _ACCUMULATOR_BYTES * outputs * (1 if along_fastest else breadth * vector)
    return _Launch(blocks, breadth * height, per_thread, bytes_per_split)


def _coalesced(axes: Axes) -> Axes:
    """Fastest first, with neighbours in memory merged."""
    merged: list[tuple[int, int]] = []
    for stride, extent in sorted(axis for axis in axes if axis[1] != 1):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0], merged[-1][1] * extent)
        else:
            merged.append((stride, extent))
    return tuple(merged)


def _ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
