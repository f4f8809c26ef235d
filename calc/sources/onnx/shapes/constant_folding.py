"""Compute the values of small tensors, since shapes are worked out from them."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calc.core.dtypes import INT32, INT64
from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import NUMPY_TYPES, is_small
from calc.sources.onnx.graph import Node
from calc.sources.onnx.shapes.rules import NodeCall
from calc.sources.onnx.shapes.rules.call import Mismatch, as_int
from calc.sources.onnx.shapes.rules.elementwise import reduced_axes
from calc.sources.onnx.shapes.rules.indexing import slices
from calc.sources.onnx.shapes.rules.libraries import anonymous_node

Array = NDArray[Any]
Fold = Callable[[NodeCall, list[Array], TensorInfo], Any]

_SAME_ELEMENTS = ("Cast", "CastLike", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_UNARY = {
    "Abs": np.abs, "Ceil": np.ceil, "Exp": np.exp, "Floor": np.floor, "Log": np.log, "Neg": np.negative,
    "Not": np.logical_not, "Reciprocal": np.reciprocal, "Round": np.rint, "Sign": np.sign, "Sqrt": np.sqrt,
}  # fmt: skip
_PAIRWISE = {
    "Add": np.add, "And": np.logical_and, "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "Equal": np.equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Max": np.maximum, "Min": np.minimum, "Mul": np.multiply, "Or": np.logical_or, "Pow": np.power, "Sub": np.subtract,
    "Sum": np.add, "Xor": np.logical_xor,
}  # fmt: skip
_REDUCTIONS = {"ReduceMax": np.maximum, "ReduceMin": np.minimum, "ReduceProd": np.multiply, "ReduceSum": np.add}
# Rarer in the arithmetic on shapes, so left to ONNX's slower reference. Each does work bounded by its operands.
_BY_REFERENCE = frozenset(
    {"ArgMax", "ArgMin", "Compress", "CumSum", "GatherElements", "GatherND", "Pad", "ScatterElements", "ScatterND"}
)
_LARGEST_FOR_REFERENCE = 32
# Values that no shape rule checks, such as an index out of range, raise one of these. The shapes stand without them.
_BAD_VALUES = (IndexError, Mismatch, OverflowError, ValueError)
_OPERAND_COUNTS = {"Mod": 2, "Where": 3}  # numpy would take a further one as the array to write to
_NOT_ON_BOOLS = frozenset({"Clip", "Div", "Neg", "Sign", "Sub"})
_INTEGERS_FROM = {"BitwiseAnd": 0, "BitwiseOr": 0, "Gather": 1}  # the first operand that must be integral


def _divide(_: NodeCall, values: list[Array], output: TensorInfo) -> Any:
    top, bottom = values
    return top / bottom if output.dtype.floating else np.sign(top) * np.sign(bottom) * (abs(top) // abs(bottom))


def _clip(call: NodeCall, values: list[Array], _: TensorInfo) -> Any:
    least, most = (call.numbers(position, name) or [None] for position, name in ((1, "min"), (2, "max")))
    return np.clip(values[0], least[0], most[0])


def _fill(call: NodeCall, _: list[Array], output: TensorInfo) -> Any:
    return np.full(output.shape, call.scalar(1, "value") if "value" in call.attributes else 0)


def _split(call: NodeCall, values: list[Array], outputs: Sequence[TensorInfo]) -> list[Array]:
    axis = call.axis(values[0].ndim)
    return np.split(values[0], np.cumsum([output.shape[axis] for output in outputs[:-1]], dtype=int), axis)


_FOLDS: Mapping[str, Fold] = {
    **dict.fromkeys(_SAME_ELEMENTS, lambda _, values, __: values[0]),
    **dict.fromkeys(_UNARY, lambda call, values, _: _UNARY[call.node.op](values[0])),
    **dict.fromkeys(_PAIRWISE, lambda call, values, _: reduce(_PAIRWISE[call.node.op], values)),
    **dict.fromkeys(_REDUCTIONS, lambda call, xs, _: _REDUCTIONS[call.node.op].reduce(xs[0], reduced_axes(call))),
    "Clip": _clip,
    "Concat": lambda call, values, _: np.concatenate(values, call.int_attribute("axis", 1)),
    "ConstantOfShape": _fill,
    "Div": _divide,
    "Expand": lambda _, values, output: np.broadcast_to(values[0], output.shape),
    "Gather": lambda call, values, _: np.take(values[0], values[1], call.int_attribute("axis", 0)),
    "Mod": lambda call, values, _: (np.fmod if call.attributes.get("fmod") else np.mod)(*values),
    "NonZero": lambda _, values, __: np.array(np.nonzero(np.atleast_1d(values[0]))),
    "Range": lambda _, values, output: values[0].ravel() + np.arange(output.shape[0]) * values[2].ravel(),
    "Relu": lambda _, values, __: np.maximum(values[0], 0),
    "Slice": lambda call, values, _: values[0][slices(call)],
    "Tile": lambda call, values, _: np.tile(values[0], call.integers(1)),
    "Transpose": lambda call, values, _: np.transpose(values[0], call.ints_attribute("perm", ()) or None),
    "Where": lambda _, values, __: np.where(*values),
}


def is_arithmetic(node: Node) -> bool:
    """Whether it could be a step in working out a shape. A reduction is where a length leaves the data."""
    return (node.op in _FOLDS or node.op == "Identity") and node.op not in _REDUCTIONS


def with_values(call: NodeCall, outputs: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
    """The outputs of a standard operator, with their values where those can be had."""
    op, first = call.node.op, outputs[0]
    operands = call.given[:1] if op == "CastLike" else call.given
    values = [tensor.value for tensor in operands if tensor.value is not None]
    if (
        len(values) == len(operands)
        and first.value is None
        and all(is_small(each.shape, each.dtype) for each in outputs)
    ):
        try:
            if results := _computed(call, values, outputs):
                return [
                    TensorInfo(each.shape, each.dtype, each.exact, _shaped(result, each), each.largest)
                    for each, result in zip(outputs, results, strict=True)
                ]
        except _BAD_VALUES:
            return outputs
    if first.dtype in (INT32, INT64) and (largest := _largest(op, operands)) is not None:
        return [TensorInfo(first.shape, first.dtype, first.exact, largest=largest)]
    return outputs


def _computed(call: NodeCall, values: list[Array], outputs: Sequence[TensorInfo]) -> Sequence[Any]:
    op = call.node.op
    if op in _FOLDS:
        return [_FOLDS[op](call, values, outputs[0])] if _well_typed(op, values) else ()
    if op == "Split":
        return _split(call, values, outputs)
    if op in _BY_REFERENCE and all(value.size <= _LARGEST_FOR_REFERENCE for value in values):
        return _by_reference(call, values)
    return ()


def _well_typed(op: str, values: list[Array]) -> bool:
    kinds = [value.dtype.kind for value in values]
    if len(values) != _OPERAND_COUNTS.get(op, len(values)) or (op in _NOT_ON_BOOLS and "b" in kinds):
        return False
    integral = values[_INTEGERS_FROM.get(op, len(values)) :]
    return not integral or np.result_type(*integral).kind in "biu"


def _by_reference(call: NodeCall, values: list[Array]) -> Sequence[Any]:
    from onnx.reference import ReferenceEvaluator

    node = anonymous_node(call)
    feeds = dict(zip(filter(None, node.input), values, strict=True))
    try:
        return list(ReferenceEvaluator(node, opsets={"": call.operation.opset}).run(None, feeds))
    except Exception:  # the library's own, which has no one type for an operand that it can't take
        return ()


def _shaped(result: Any, output: TensorInfo) -> Array:
    return np.asarray(result).astype(NUMPY_TYPES[output.dtype], copy=False).reshape(output.shape)


def _largest(op: str, operands: list[TensorInfo]) -> int | None:
    """Follow the highest of a run of positions to the table that it indexes, which limits the sequence's length."""
    if not operands or operands[0].largest is None:
        return None
    if op in ("Expand", "Tile", "Transpose") or op in _SAME_ELEMENTS:
        return operands[0].largest
    if op == "Add" and (offset := operands[-1].value) is not None and offset.size == 1:
        return operands[0].largest + as_int(offset.item())
    return None
