"""Operators that pick elements out."""

from calc.core.dtypes import INT64
from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.shapes.rules.call import Mismatch, NodeCall, as_int, axis_in, cannot, rule

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)  # to ONNX Runtime, in either direction


@rule("Slice")
def slice_of(call: NodeCall) -> TensorInfo:
    return call.like([len(range(extent)[cut]) for extent, cut in zip(call[0].shape, slices(call), strict=True)])


def slices(call: NodeCall) -> tuple[slice, ...]:
    """A Slice node's cut along every axis."""
    shape = call[0].shape
    starts, ends = call.integers(1, "starts"), call.integers(2, "ends")
    axes, steps = call.integers(3, "axes") or range(len(starts)), call.integers(4) or [1] * len(starts)
    if not len(axes) == len(starts) == len(ends) == len(steps) or 0 in steps:
        raise Mismatch(f"can't slice the axes {list(axes)} of {format_shape(shape)} from {starts} to {ends} by {steps}")
    cuts = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_in(len(shape), axis)
        start = max(start, -shape[axis])  # unlike Python, ONNX clamps it when going backwards too
        cuts[axis] = slice(start, None if end in _OPEN_ENDS else end, step)
    return tuple(cuts)


@rule("Gather")
def gather(call: NodeCall) -> TensorInfo:
    shape, indices = call[0].shape, call[1]
    axis = call.axis(len(shape))
    largest = indices.largest
    if indices.value is not None and indices.value.size:
        largest = as_int(indices.value.max())
    if largest is not None and largest >= shape[axis]:
        raise Mismatch(f"looks up position {largest:,} along axis {axis} of {format_shape(shape)}")
    return call.like(shape[:axis] + indices.shape + shape[axis + 1 :])


@rule("GatherElements")
def gather_elements(call: NodeCall) -> TensorInfo:
    shape, indices = call[0].shape, call[1].shape
    if len(shape) != len(indices):
        raise cannot("index", shape, "with", indices)
    return call.like(indices)


@rule("GatherND")
def gather_nd(call: NodeCall) -> TensorInfo:
    shape, indices = call[0].shape, call.shape(1, min_rank=1)
    indexed = call.int_attribute("batch_dims", 0) + indices[-1]
    if indexed > len(shape):
        raise cannot("index", shape, "with", indices)
    return call.like(indices[:-1] + shape[indexed:])


@rule("TopK")
def top_k(call: NodeCall) -> list[TensorInfo]:
    extents = list(call[0].shape)
    axis = call.axis(len(extents), -1)
    wanted = call.optional(1)
    call.depends_on_data(wanted is not None and wanted.value is None)
    if not call.bound:
        counts = call.integers(1, "k")
        if len(counts) != 1:
            raise Mismatch(f"needs one number as k, not {len(counts)}")
        count = counts[0]
        if count > extents[axis]:
            raise Mismatch(f"can't take the top {count:,} along axis {axis} of {format_shape(call[0].shape)}")
        extents[axis] = count
    return [call.like(extents), TensorInfo(tuple(extents), INT64)]
