"""Operators whose output is as large as the data makes it. Each gives the largest that it can be."""

from math import prod

import numpy as np

from calc.core.dtypes import INT64
from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.shapes.rules.call import Mismatch, NodeCall, as_int, rule


@rule("NonZero")
def non_zero(call: NodeCall) -> TensorInfo:
    x = call[0]
    call.depends_on_data(x.value is None)
    return TensorInfo(
        (max(1, len(x.shape)), prod(x.shape) if x.value is None else int(np.count_nonzero(x.value))), INT64
    )


@rule("Compress")
def compress(call: NodeCall) -> TensorInfo:
    extents, axis = _along_axis(call)
    condition = call[1]
    call.depends_on_data(condition.value is None)
    kept = prod(condition.shape) if condition.value is None else int(np.count_nonzero(condition.value))
    extents[axis] = min(extents[axis], kept)
    return call.like(extents)


@rule("Unique")
def unique(call: NodeCall) -> list[TensorInfo]:
    extents, axis = _along_axis(call)
    call.depends_on_data()
    return [call.like(extents)] + [TensorInfo((extents[axis],), INT64)] * 3


@rule("NonMaxSuppression")
def non_max_suppression(call: NodeCall) -> TensorInfo:
    scores = call[1].shape
    if len(scores) != 3:
        raise Mismatch(f"needs scores of batch×classes×boxes, not {format_shape(scores)}")
    batch, classes, boxes = scores
    most = call.optional(2)
    if most and most.value is not None:
        boxes = min(boxes, max(0, as_int(call.scalar(2))))
    call.depends_on_data()
    return TensorInfo((batch * classes * boxes, 3), INT64)


def _along_axis(call: NodeCall) -> tuple[list[int], int]:
    """Without an axis, the input is flattened first."""
    shape = call[0].shape
    return (list(shape), call.axis(len(shape))) if "axis" in call.attributes else ([prod(shape)], 0)
