"""PyTorch's stride arithmetic. It decides which calls copy and which only make a view."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from calc.core.dtypes import Shape

_remembered = lru_cache(maxsize=8192)


def in_order(shape: Shape, fastest_first: Sequence[int]) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in fastest_first:
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


@_remembered
def contiguous(shape: Shape) -> Shape:
    return in_order(shape, range(len(shape) - 1, -1, -1))


@_remembered
def channels_last(shape: Shape) -> Shape:
    return in_order(shape, (1, *range(len(shape) - 1, 1, -1), 0))


@_remembered
def equivalent(shape: Shape, strides: Shape, others: Shape) -> bool:
    """The stride of an axis of one element doesn't matter."""
    return 0 in shape or all(a == b for extent, a, b in zip(shape, strides, others, strict=True) if extent != 1)


@_remembered
def is_dense(shape: Shape, strides: Shape) -> bool:
    """No gaps and no overlaps, in any order of the axes."""
    return equivalent(shape, strides, in_order(shape, sorted(range(len(shape)), key=strides.__getitem__)))


@_remembered
def suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """c10's is_channels_last_strides: convolutions and norms keep such a layout."""
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


@_remembered
def broadcast(shape: Shape, strides: Shape, target: Shape) -> Shape:
    kept = (
        stride if extent == wide else 0
        for extent, stride, wide in zip(shape[::-1], strides[::-1], target[::-1], strict=False)
    )
    return (*kept, *[0] * (len(target) - len(shape)))[::-1]


@_remembered
def elementwise(layouts: tuple[tuple[Shape, Shape], ...]) -> tuple[Shape, Shape]:
    """The result's shape and strides. TensorIterator follows the layout of the first operand that has an opinion."""
    rank = max(len(shape) for shape, _ in layouts)
    padded = [(1,) * (rank - len(shape)) + shape for shape, _ in layouts]
    target = tuple(0 if 0 in extents else max(extents) for extents in zip(*padded, strict=True))
    if all(shape == target and equivalent(shape, strides, contiguous(shape)) for shape, strides in layouts):
        return target, contiguous(target)
    operands = [broadcast(shape, strides, target) for shape, strides in layouts]

    def slower(a: int, b: int) -> int:
        for strides in operands:
            if strides[a] and strides[b] and (strides[a] != strides[b] or target[a] > target[b]):
                return 1 if strides[a] >= strides[b] else -1
        return 0

    order = list(range(rank - 1, -1, -1))
    for start in range(1, rank):
        moving = start
        for other in range(start - 1, -1, -1):
            comparison = slower(order[other], order[moving])
            if comparison < 0:
                break
            if comparison > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return target, in_order(target, order)


@_remembered
def viewed(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides of the same memory under another shape; None where Reshape has to copy."""
    if prod(shape) != prod(target) or equivalent(shape, strides, contiguous(shape)):
        return contiguous(target)
    runs: list[tuple[int, int]] = []  # (elements, stride) of each stretch that is evenly spaced, fastest first
    for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
        if runs and (extent == 1 or stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0] * extent, runs[-1][1])
        elif extent != 1:
            runs.append((extent, stride))
    result: list[int] = []
    extents = list(target)
    for elements, stride in runs:
        covered = 1
        while extents and (covered < elements or extents[-1] == 1):
            result.append(covered * stride)
            covered *= extents.pop()
        if covered != elements:
            return None
    return tuple(result[::-1])


@_remembered
def preserved(shape: Shape, strides: Shape) -> Shape:
    """For a new tensor with the same order of axes in memory."""
    return strides if is_dense(shape, strides) else elementwise(((shape, strides),))[1]
