"""ONNX's sequences and optionals, which exporters write for lists of tensors."""

from collections.abc import Sequence
from math import prod

import numpy as np

from calc.core.dtypes import BOOL, INT64, DType
from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import element_type
from calc.sources.onnx.limits import MOST_ITEMS
from calc.sources.onnx.shapes.rules.call import Mismatch, NodeCall, Unknown, as_int, axis_in, rule
from calc.sources.onnx.shapes.rules.layout import concatenated


def sequence_of(items: Sequence[TensorInfo], dtype: DType) -> TensorInfo:
    _check_length(len(items))
    exact = all(item.exact for item in items)
    return TensorInfo((sum(prod(item.shape) for item in items),), dtype, exact, items=tuple(items))


def _check_length(length: int) -> None:
    if length > MOST_ITEMS:
        raise Unknown(f"makes a list of over {MOST_ITEMS:,} tensors")


def _items(call: NodeCall) -> tuple[TensorInfo, ...]:
    if (items := call[0].items) is None:
        raise Unknown("reads a list of unknown length")
    return items


def _index(items: Sequence[TensorInfo], position: int) -> int:
    if not -len(items) <= position < len(items):
        raise Mismatch(f"refers to position {position:,} in a list of {len(items):,}")
    return position


@rule("SequenceEmpty")
def empty(call: NodeCall) -> TensorInfo:
    return sequence_of((), element_type(call.int_attribute("dtype", 1)))


@rule("SequenceConstruct")
def construct(call: NodeCall) -> TensorInfo:
    return sequence_of(call.given, call[0].dtype)


@rule("SequenceInsert")
def insert(call: NodeCall) -> TensorInfo:
    items = list(_items(call))
    position = (call.integers(2) or [len(items)])[0]
    items[position:position] = [call[1]]
    return sequence_of(items, call[1].dtype)


@rule("SequenceErase")
def erase(call: NodeCall) -> TensorInfo:
    items = list(_items(call))
    del items[_index(items, (call.integers(1) or [-1])[0])]
    return sequence_of(items, call[0].dtype)


@rule("SequenceAt")
def item_at(call: NodeCall) -> TensorInfo:
    items = _items(call)
    if call[1].value is not None:
        return items[_index(items, as_int(call.scalar(1)))]
    if not items:
        raise Mismatch("reads from an empty list")
    call.depends_on_data(len({item.shape for item in items}) > 1)
    return call.like(max((item.shape for item in items), key=prod))


@rule("SequenceLength")
def length(call: NodeCall) -> TensorInfo:
    return TensorInfo((), INT64, value=np.array(len(_items(call)), np.int64))


@rule("SplitToSequence")
def split(call: NodeCall) -> TensorInfo:
    shape, given = call[0].shape, call.optional(1)
    axis = call.axis(len(shape))
    lengths = call.integers(1) or [1]
    if given is None or not given.shape:
        if lengths[0] < 1:
            raise Mismatch(f"can't split into parts of {lengths[0]}")
        whole, rest = divmod(shape[axis], lengths[0])
        _check_length(whole)
        lengths = lengths * whole + [rest] * bool(rest)
    keep = given is not None or call.attributes.get("keepdims", 1)
    parts = {each: call.like(shape[:axis] + (each,) * bool(keep) + shape[axis + 1 :]) for each in set(lengths)}
    return sequence_of([parts[each] for each in lengths], call[0].dtype)


@rule("ConcatFromSequence")
def concat(call: NodeCall) -> TensorInfo:
    items, axis = list(_items(call)), call.int_attribute("axis")
    if items and call.attributes.get("new_axis"):
        axis = axis_in(len(items[0].shape) + 1, axis)
        items = [TensorInfo((*item.shape[:axis], 1, *item.shape[axis:]), item.dtype) for item in items]
    return concatenated(items, axis)


@rule("Optional", "OptionalGetElement")
def optional(call: NodeCall) -> TensorInfo:
    return call.optional(0) or TensorInfo((0,), BOOL)


@rule("OptionalHasElement")
def has_element(call: NodeCall) -> TensorInfo:
    return TensorInfo((), BOOL)
