"""Shapes for the nodes that leave theirs open. Every one is marked as not exact."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

from calc.core.dtypes import FLOAT32, Shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import NUMPY_TYPES
from calc.sources.onnx.limits import HIGHEST_RANK
from calc.sources.onnx.program import Program
from calc.sources.onnx.reading.value_info import UNNAMED
from calc.sources.onnx.shapes.constant_folding import is_arithmetic
from calc.sources.onnx.shapes.inference import check_possible, infer
from calc.sources.onnx.shapes.rules import Mismatch, NodeCall, Unknown, ValueNeeded

ASSUMED_LENGTH = 256  # where nothing in the file bounds a length: about three seconds of speech, in frames

# Where a missing value is a length. For others, such as Slice, the whole input is a bound or a fair guess.
_TAKE_LENGTHS = frozenset({"ConstantOfShape", "Expand", "OneHot", "Range", "Reshape", "Resize"})
_MOST_LENGTHS = 2  # in one tensor: a height and a width
_LONGEST_SHAPE = 8  # a tensor with more elements is data
_INPUTS_CONSULTED = 8  # a decoder's hundreds of cache inputs name no further axes
_DEEPEST_ARITHMETIC = 24


class Guesser:
    def __init__(self, program: Program, tensors: Mapping[str, TensorInfo]) -> None:
        self._program, self._tensors = program, tensors
        self._hints: dict[str, TensorInfo] = {}
        self._valued: dict[tuple[str, bool], TensorInfo | None] = {}

    def hint(self, name: str, tensor: TensorInfo) -> None:
        """A value that the tensor has at times, such as in a loop's first iteration."""
        if tensor.value is not None:
            self._hints[name] = replace(tensor, exact=False)

    def reason(self, call: NodeCall, trouble: Exception) -> str:
        if isinstance(trouble, ValueNeeded):
            weight = self._program.weights.get(call.node.inputs[trouble.position])
            if weight and weight.external_offset is not None:
                return "takes its size from a constant in external data, which is not at hand"
        return str(trouble)

    def outputs(self, call: NodeCall, trouble: Exception) -> list[TensorInfo]:
        if isinstance(trouble, ValueNeeded):
            with suppress(Mismatch, Unknown):
                valued = NodeCall(call.node, call.operation, self._valued_inputs(call, trouble.position))
                return [replace(each, exact=False) for each in infer(valued)]
        return [self._output(call, name, trouble) for name in call.node.outputs]

    def _valued_inputs(self, call: NodeCall, first: int) -> list[TensorInfo | None]:
        node = call.node
        declared = self._program.declared(node.outputs[0]).axes
        assume = node.op in _TAKE_LENGTHS and (declared is None or any(isinstance(axis, str) for axis in declared))
        inputs = list(call.inputs)
        for position in range(first, len(inputs)):
            if node.op == "Range" and position != 1:  # its start and its step are not lengths
                usual = inputs[position] and _filled(call[position], position // 2)
                inputs[position] = self._with_value(node.inputs[position], False) or usual
            else:
                inputs[position] = self._with_value(node.inputs[position], assume) or inputs[position]
        return inputs

    def _with_value(self, name: str, assume: bool, depth: int = 0) -> TensorInfo | None:
        """Assume a length where it leaves the data, and redo the arithmetic from there, so that all its uses agree."""
        tensor = self._hints.get(name) or self._tensors.get(name)
        if tensor is None or tensor.value is not None or 0 in tensor.shape:
            return tensor
        if (name, assume) not in self._valued:
            found = self._recomputed(name, assume, depth) or (_filled(tensor, ASSUMED_LENGTH) if assume else None)
            self._valued[name, assume] = found
        return self._valued[name, assume]

    def _recomputed(self, name: str, assume: bool, depth: int) -> TensorInfo | None:
        step = self._program.producers.get(name)
        if step is None or depth > _DEEPEST_ARITHMETIC or not is_arithmetic(step.node):
            return None
        operands = filter(None, map(self._tensors.get, step.node.inputs))
        if any(each.value is None and prod(each.shape) > _LONGEST_SHAPE for each in operands):
            return None
        inputs = [self._with_value(each, assume, depth + 1) for each in step.node.inputs]
        if any(each and not tensor for each, tensor in zip(step.node.inputs, inputs, strict=True)):
            return None
        with suppress(Mismatch, Unknown):
            result = infer(NodeCall(step.node, step.operation, inputs))[0]
            return result if result.value is not None else None
        return None

    def _output(self, call: NodeCall, name: str, trouble: Exception) -> TensorInfo:
        """What the file declares, as far as it goes, and otherwise the shape of the input."""
        given = call.given or [TensorInfo((ASSUMED_LENGTH,), FLOAT32)]
        # Where guesses collide, the largest operand keeps the estimate on the safe side.
        like = max(given, key=lambda each: prod(each.shape)) if isinstance(trouble, Mismatch) else given[0]
        dtype, axes = self._program.declared(name)
        shape = like.shape if axes is None else self._resolved(axes, call, like.shape)
        if axes is None and call.node.op == "Reshape" and len(given[-1].shape) == 1:
            shape = _with_rank(given[0].shape, min(given[-1].shape[0], HIGHEST_RANK))
        guess = TensorInfo(
            shape, dtype or given[-1 if call.node.op == "Where" else 0].dtype, exact=False, borrowed=True
        )
        try:
            check_possible(guess)
        except Mismatch:
            return replace(guess, shape=like.shape)
        return guess

    def _resolved(self, axes: Sequence[int | str], call: NodeCall, fallback: Shape) -> Shape:
        """A named axis has the extent that it has in the graph's inputs or the node's own."""
        named: dict[int | str, int] = {}
        for source in (
            *(each.name for each in self._program.inputs[:_INPUTS_CONSULTED]),
            *filter(None, call.node.inputs),
        ):
            named |= zip(self._program.declared(source).axes or (), self._tensors[source].shape, strict=False)
        named.pop(UNNAMED, None)
        if len(fallback) != len(axes):
            fallback = (*fallback[: len(axes) > 1], *[ASSUMED_LENGTH] * len(axes))
        # Some converters write 0 for an extent that they don't know.
        return tuple(
            axis if isinstance(axis, int) and axis > 0 else named.get(axis or UNNAMED, otherwise)
            for axis, otherwise in zip(axes, fallback, strict=False)
        )


def _filled(tensor: TensorInfo, number: int) -> TensorInfo | None:
    if tensor.dtype not in NUMPY_TYPES or prod(tensor.shape) > _MOST_LENGTHS:
        return None
    return replace(tensor, exact=False, value=np.full(tensor.shape, number).astype(NUMPY_TYPES[tensor.dtype]))


def _with_rank(shape: Shape, rank: int) -> Shape:
    """The same elements on `rank` axes."""
    if rank >= len(shape):
        return (1,) * (rank - len(shape)) + shape
    return (*shape[: rank - 1], prod(shape[rank - 1 :])) if rank else ()
