"""Propagate new sizes through a graph that was exported with static shapes.

A walk at the exported sizes is the reference: an axis that differs from it is one that the new size has reached.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

import numpy as np

from calc.core.dtypes import INT64, Shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.shapes.inference import check_possible
from calc.sources.onnx.shapes.propagation import Walk
from calc.sources.onnx.shapes.rules import NodeCall


class Rederivation(Walk):
    def __init__(self, reference: Walk, overrides: Mapping[str, Shape] | None = None) -> None:
        super().__init__(reference.program, overrides)
        self.reference = reference.tensors
        self._targets: dict[str, list[Shape]] = {}

    def before(self, call: NodeCall) -> tuple[TensorInfo, TensorInfo] | None:
        """The node's first input and output in the reference, unless that took another branch."""
        node = call.node
        if not node.inputs or len(node.outputs) != 1:
            return None
        was, result = self.reference.get(node.inputs[0]), self.reference.get(node.outputs[0])
        return (was, result) if was and result and len(was.shape) == len(call[0].shape) else None

    def follows_sizes(self, call: NodeCall, position: int) -> bool:
        """Whether an input's value is computed from the sizes, and not baked in."""
        now = call.optional(position)
        was = self.reference.get(call.node.inputs[position]) if now else None
        if now is None or was is None or now is was:
            return False
        return now.value is None or was.value is None or now.value.tobytes() != was.value.tobytes()

    def unchanged(self, call: NodeCall) -> Sequence[TensorInfo] | None:
        """The reference's result, where that was itself re-derived and nothing that the node reads has changed."""
        result = self.reference[call.node.outputs[0]]
        if result.value is not None or any(self.follows_sizes(call, at) for at in range(1, len(call.inputs))):
            return None
        return [self.result(call, result.shape)] if result.exact and call[0].largest is None else None

    def result(self, call: NodeCall, shape: Shape, target: int | None = None) -> TensorInfo:
        """`target` is the input that spells the shape out."""
        if target is not None and call.optional(target):
            self._targets.setdefault(call.node.inputs[target], []).append(shape)
        exact = self.reference[call.node.outputs[0]].exact and call.exact
        tensor = TensorInfo(shape, call[0].dtype, exact)
        check_possible(tensor)
        return tensor

    def start(self, shapes: Mapping[str, Shape]) -> None:
        """Afterwards each baked-in target has its re-derived value, unless nodes that differ share it."""
        super().start(shapes)
        for name, targets in self._targets.items():
            stated = self.tensors.get(name)
            agreed = len(set(targets)) == 1 and len(targets) == len(self.program.readers(name))
            if agreed and stated and stated.shape == (len(targets[0]),) and stated.dtype == INT64:
                self.tensors[name] = replace(stated, value=np.array(targets[0], np.int64))


def spans_of(shape: Shape) -> list[tuple[int, int]]:
    """For each axis, the product of the extents before it, and that with its own.

    A reshape keeps the order of the elements, so axes of its input and output are related where their spans meet.
    """
    return list(pairwise(accumulate(shape, mul, initial=1)))


def changed_axes(was: Shape, now: Shape) -> list[int]:
    if was == now or len(was) != len(now):
        return []
    return [axis for axis, (before, after) in enumerate(zip(was, now, strict=True)) if before != after]
