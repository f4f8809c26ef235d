"""Shapes for the nodes that leave theirs open. Every one is marked as not exact."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

from calc.dtypes import FLOAT32, Shape
from calc.graph.element_types import NUMPY_TYPES
from calc.graph.folding import is_foldable
from calc.graph.inference import check_possible, infer
from calc.graph.model import TensorInfo
from calc.graph.program import Declared, Program
from calc.graph.rules import Call, Mismatch, Unknown, ValueNeeded

ASSUMED_LENGTH = 256  # where nothing in the file bounds a length: about three seconds of speech, in frames

# Where a missing value is a length. For others, such as Slice, the whole input is a bound or a fair guess.
_TAKE_LENGTHS = frozenset({"ConstantOfShape", "Expand", "OneHot", "Range", "Reshape", "Resize"})
_DEEPEST_ARITHMETIC = 24
_UNDECLARED = Declared(None, None)


class Guesser:
    def __init__(self, program: Program, tensors: Mapping[str, TensorInfo]) -> None:
        self._program, self._tensors = program, tensors
        self._assumed: dict[str, TensorInfo | None] = {}

    def outputs(self, call: Call, trouble: Exception) -> list[TensorInfo]:
        if isinstance(trouble, ValueNeeded) and call.node.op in _TAKE_LENGTHS and not self._fully_declared(call):
            inputs = [
                self._with_value(name, 0) or tensor if position >= trouble.position and tensor else tensor
                for position, (name, tensor) in enumerate(zip(call.node.inputs, call.inputs, strict=True))
            ]
            if call.node.op == "Range":  # an unknown start or step is no length
                inputs[::2] = [
                    _known_or(tensor, usual) for tensor, usual in zip(call.inputs[::2], (0, 1), strict=False)
                ]
            with suppress(Mismatch, Unknown):
                return [replace(each, exact=False) for each in infer(Call(call.node, call.operation, inputs))]
        return [self._output(call, name, trouble) for name in call.node.outputs]

    def _fully_declared(self, call: Call) -> bool:
        axes = self._declared(call.node.outputs[0]).axes
        return axes is not None and all(isinstance(axis, int) for axis in axes)

    def _declared(self, name: str) -> Declared:
        return self._program.declared.get(name, _UNDECLARED)

    def _with_value(self, name: str, depth: int) -> TensorInfo | None:
        """Assume a length where it leaves the data, and redo the arithmetic from there, so that all its uses agree."""
        tensor = self._tensors.get(name)
        if tensor is None or tensor.value is not None or 0 in tensor.shape:
            return tensor
        if name not in self._assumed:
            self._assumed[name] = self._recomputed(name, depth) or (
                _filled(tensor, ASSUMED_LENGTH) if prod(tensor.shape) <= 2 else None
            )
        return self._assumed[name]

    def _recomputed(self, name: str, depth: int) -> TensorInfo | None:
        step = self._program.producers.get(name)
        if step is None or depth > _DEEPEST_ARITHMETIC or not is_foldable(step.node.op):
            return None
        if step.node.op.startswith("Reduce") or any(self._is_data(each) for each in step.node.inputs):
            return None
        inputs = [self._with_value(each, depth + 1) for each in step.node.inputs]
        with suppress(Mismatch, Unknown):
            result = infer(Call(step.node, step.operation, inputs))[0]
            return result if result.value is not None else None
        return None

    def _is_data(self, name: str) -> bool:
        tensor = self._tensors.get(name)
        return tensor is not None and tensor.value is None and prod(tensor.shape) > 8

    def _output(self, call: Call, name: str, trouble: Exception) -> TensorInfo:
        """What the file declares, as far as it goes, and otherwise the shape of the input."""
        given = call.given or [TensorInfo((ASSUMED_LENGTH,), FLOAT32)]
        # Where guesses collide, the largest operand keeps the estimate on the safe side.
        model = max(given, key=lambda each: prod(each.shape)) if isinstance(trouble, Mismatch) else given[0]
        dtype, axes = self._declared(name)
        shape = model.shape if axes is None else self._resolved(axes, call, model.shape)
        if axes is None and call.node.op == "Reshape" and len(given) > 1 and len(given[1].shape) == 1:
            shape = _with_rank(model.shape, min(given[1].shape[0], 8))
        guess = TensorInfo(shape, dtype or (given[-1] if call.node.op == "Where" else given[0]).dtype, exact=False)
        try:
            check_possible(guess)
        except Mismatch:
            return replace(guess, shape=model.shape)
        return guess

    def _resolved(self, axes: Sequence[int | str], call: Call, fallback: Shape) -> Shape:
        named: dict[int | str, int] = {}
        for source in (*(each.name for each in self._program.inputs), *filter(None, call.node.inputs)):
            named |= zip(self._declared(source).axes or (), self._tensors[source].shape, strict=False)
        named.pop("?", None)
        if len(fallback) != len(axes):
            fallback = (*fallback[: len(axes) > 1], *[ASSUMED_LENGTH] * len(axes))
        return tuple(axis if isinstance(axis, int) else named.get(axis, fallback[at]) for at, axis in enumerate(axes))


def _filled(tensor: TensorInfo, number: int) -> TensorInfo | None:
    if tensor.dtype not in NUMPY_TYPES or prod(tensor.shape) > 2:
        return None
    return replace(tensor, exact=False, value=np.full(tensor.shape, number).astype(NUMPY_TYPES[tensor.dtype]))


def _known_or(tensor: TensorInfo | None, usual: int) -> TensorInfo | None:
    return _filled(tensor, usual) if tensor and tensor.value is None else tensor


def _with_rank(shape: Shape, rank: int) -> Shape:
    """The same elements on `rank` axes."""
    if rank >= len(shape):
        return (1,) * (rank - len(shape)) + shape
    return (*shape[: rank - 1], prod(shape[rank - 1 :])) if rank else ()
