"""Sums and means, with the scratch that their kernel takes (ATen/native/cuda/Reduce.cuh)."""

from collections.abc import Collection
from functools import lru_cache
from math import gcd, prod

from calc.dtypes import DType, Shape
from calc.simulate.pytorch.runtime import Hardware
from calc.simulate.pytorch.tensor import Tensor

_THREADS_PER_BLOCK, _WARP = 512, 32
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_ACCUMULATOR_BYTES = 4
_INDEXABLE_BYTES = 2**31


def reduce(x: Tensor, axes: Collection[int], shape: Shape, dtype: DType | None = None) -> Tensor:
    output = x.new(shape, dtype)
    runtime = x.runtime
    if runtime.hardware.is_gpu and x.elements:
        sizes = _scratch(x.shape, x.strides, x.dtype.bits // 8 or 1, frozenset(axes), runtime.hardware)
        runtime.scratch(*sizes, gpu=x.storage.gpu)
    return output


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting."""
    added = x.rank - len(shape)
    axes = [axis for axis in range(x.rank) if axis < added or shape[axis - added] != x.shape[axis]]
    total = reduce(x, axes, shape)
    return total.view(shape, total.strides) if added > 0 else total


@lru_cache(maxsize=4096)
def _scratch(shape: Shape, strides: Shape, width: int, axes: frozenset[int], hardware: Hardware) -> tuple[int, ...]:
    """A buffer and its semaphores, where too few outputs would leave the card idle and each is split across blocks."""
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
    wanted = hardware.multiprocessors * (hardware.threads_per_multiprocessor // (breadth * height))
    if per_thread < _MOST_PER_THREAD or blocks > wanted:
        return ()
    splits = max(
        min(_ceiling(wanted, blocks), _ceiling(per_thread, _LEAST_PER_THREAD)), _ceiling(per_thread, _MOST_PER_THREAD)
    )
    size = _ACCUMULATOR_BYTES * outputs * splits * (1 if along_fastest else breadth * vector)
    return (size, 4 * blocks) if splits > 1 else ()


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
