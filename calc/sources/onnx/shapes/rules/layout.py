"""Operators that make tensors or lay their elements out anew."""

from math import ceil, isfinite, prod

import numpy as np

from calc.core.dtypes import INT64
from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import element_type
from calc.sources.onnx.shapes.rules.call import Mismatch, NodeCall, Unknown, as_int, axis_in, broadcast, cannot, rule


@rule("Shape")
def shape_of(call: NodeCall) -> TensorInfo:
    shape = call[0].shape
    extents = shape[call.int_attribute("start", 0) : call.int_attribute("end", len(shape))]
    return TensorInfo((len(extents),), INT64, value=np.array(extents, np.int64))


@rule("Size")
def size_of(call: NodeCall) -> TensorInfo:
    return TensorInfo((), INT64, value=np.array(prod(call[0].shape), np.int64))


@rule("ConstantOfShape")
def constant_of_shape(call: NodeCall) -> TensorInfo:
    return TensorInfo(tuple(call.integers(0)), element_type(call.int_attribute("value_type", 1)))


@rule("Range")
def range_of(call: NodeCall) -> TensorInfo:
    start, limit, step = map(call.scalar, range(3))
    if not step or not isfinite((limit - start) / step):
        raise Mismatch(f"can't count from {start} to {limit} by {step}")
    dtype = call[0].dtype
    count = max(0, ceil((limit - start) / step) if dtype.floating else -((start - limit) // step))
    largest = max(start, start + (count - 1) * step) if count and not dtype.floating else None
    return TensorInfo((count,), dtype, largest=largest)


@rule("Reshape")
def reshape(call: NodeCall) -> TensorInfo:
    shape, target = call[0].shape, call.integers(1, "shape")
    copies = not call.attributes.get("allowzero")
    extents = [shape[axis] if copies and not each and axis < len(shape) else each for axis, each in enumerate(target)]
    if extents.count(-1) == 1:
        extents[extents.index(-1)] = prod(shape) // rest if (rest := -prod(extents)) else _beside_zero(shape, extents)
    if prod(extents) != prod(shape) or min(extents, default=0) < 0:
        raise cannot("reshape", shape, "to", tuple(target))
    return call.like(extents)


def _beside_zero(shape: tuple[int, ...], extents: list[int]) -> int:
    """ONNX Runtime leaves the empty axes out of both products."""
    return prod(filter(None, shape)) // -prod(filter(None, extents))


@rule("Flatten")
def flatten(call: NodeCall) -> TensorInfo:
    shape, axis = call[0].shape, call.int_attribute("axis", 1)
    return call.like((prod(shape[:axis]), prod(shape[axis:])))


@rule("Squeeze")
def squeeze(call: NodeCall) -> TensorInfo:
    shape = call[0].shape
    axes = {axis_in(len(shape), axis) for axis in call.integers(1, "axes")}
    if wide := [axis for axis in axes if shape[axis] != 1]:
        raise Mismatch(f"can't remove axis {wide[0]} of {format_shape(shape)}, which is not 1")
    return call.like([extent for axis, extent in enumerate(shape) if (axis not in axes if axes else extent != 1)])


@rule("Unsqueeze")
def unsqueeze(call: NodeCall) -> TensorInfo:
    extents, axes = list(call[0].shape), call.integers(1, "axes")
    for axis in sorted([axis_in(len(extents) + len(axes), axis) for axis in axes]):
        extents.insert(axis, 1)
    return call.like(extents)


@rule("Transpose")
def transpose(call: NodeCall) -> TensorInfo:
    shape = call[0].shape
    order = call.ints_attribute("perm", range(len(shape))[::-1])
    if sorted(axis_in(len(shape), axis) for axis in order) != list(range(len(shape))):
        raise Mismatch(f"can't put the axes of {format_shape(shape)} in the order {list(order)}")
    return call.like([shape[axis] for axis in order])


@rule("Expand")
def expand(call: NodeCall) -> TensorInfo:
    return call.like(broadcast(call[0].shape, tuple(call.integers(1))))


@rule("Tile")
def tile(call: NodeCall) -> TensorInfo:
    shape, repeats = call[0].shape, call.integers(1)
    if len(repeats) != len(shape):
        raise cannot("repeat", shape, "by", tuple(repeats))
    return call.like([extent * times for extent, times in zip(shape, repeats, strict=True)])


@rule("Concat")
def concat(call: NodeCall) -> TensorInfo:
    return concatenated(call.given, call.int_attribute("axis", 1))


def concatenated(parts: list[TensorInfo], axis: int) -> TensorInfo:
    if not parts:
        raise Mismatch("has nothing to join")
    first = next((part for part in parts if 0 not in part.shape), parts[0]).shape
    axis, length = axis_in(len(first), axis), 0
    for part in parts:
        if len(part.shape) == len(first) and (part.shape[:axis], part.shape[axis + 1 :]) == (
            first[:axis],
            first[axis + 1 :],
        ):
            length += part.shape[axis]
        elif 0 not in part.shape:  # runtimes skip an empty one, whatever its shape
            raise cannot("join", first, "and", part.shape)
    return TensorInfo((*first[:axis], length, *first[axis + 1 :]), parts[0].dtype)


@rule("Split")
def split(call: NodeCall) -> list[TensorInfo]:
    shape, count = call[0].shape, len(call.node.outputs)
    axis = call.axis(len(shape))
    each = -(-shape[axis] // count)
    lengths = call.integers(1, "split") or [each] * (count - 1) + [shape[axis] - each * (count - 1)]
    if sum(lengths) != shape[axis] or len(lengths) != count:
        raise Mismatch(f"can't split axis {axis} of {format_shape(shape)} into {lengths}")
    return [call.like((*shape[:axis], length, *shape[axis + 1 :])) for length in lengths]


@rule("Pad")
def pad(call: NodeCall) -> TensorInfo:
    extents = list(call[0].shape)
    pads = call.integers(1, "paddings" if "paddings" in call.attributes else "pads")
    axes = call.integers(3) or range(len(extents))
    if len(pads) != 2 * len(axes):
        raise Mismatch(f"can't pad {format_shape(call[0].shape)} by {pads}")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        extents[axis_in(len(extents), axis)] += before + after
    return call.like(extents)


@rule("Resize", "Upsample")
def resize(call: NodeCall) -> TensorInfo:
    extents = list(call[0].shape)
    axes = [axis_in(len(extents), axis) for axis in call.ints_attribute("axes", range(len(extents)))]
    before = [extents[axis] for axis in axes]
    if sizes := call.integers(3):
        policy = {"not_larger": min, "not_smaller": max}.get(call.attributes.get("keep_aspect_ratio_policy", ""))
        if len(sizes) != len(axes) or (policy and 0 in before):
            raise cannot("resize", call[0].shape, "to", tuple(sizes))
        if policy:
            scale = policy(size / extent for extent, size in zip(before, sizes, strict=True))
            sizes = [as_int(scale * extent + 0.5) for extent in before]
    elif call.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unknown("crops by a region, which runtimes round differently")
    else:
        scales = call.numbers(2 if len(call.inputs) > 2 else 1, "scales") or []
        if len(scales) != len(axes):
            raise Mismatch(f"can't scale {format_shape(call[0].shape)} by {scales}")
        # Runtimes multiply in single precision, which decides cases such as 10 × 0.7.
        sizes = [as_int(float(np.float32(extent) * np.float32(by))) for extent, by in zip(before, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        extents[axis] = size
    return call.like(extents)
