"""The trip count of a `while` loop whose condition follows from counters alone, as tf2onnx writes for an RNN."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from calc.network.shapes import TensorInfo
from calc.sources.onnx.program import Body, BoundNode
from calc.sources.onnx.shapes.inference import infer
from calc.sources.onnx.shapes.rules import Mismatch, NodeCall, Unknown

_MOST_EVALUATIONS = 20_000  # of nodes, in one walk: a few tenths of a second


class TripCounter:
    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self._tensors = tensors
        self._budget = _MOST_EVALUATIONS

    def count(self, body: Body, initial: Sequence[TensorInfo], limit: int) -> int | None:
        """Run the condition of a body that has been walked and runs at least once.

        None where the data decides, or the budget of evaluations runs out.
        """
        carried = dict(zip(body.inputs[2:], body.outputs[1:], strict=False))
        steps = self._deciding(body, carried)
        values = dict(zip(carried, initial, strict=True))
        iteration = body.inputs[0]
        for done in range(limit):
            self._budget -= 1 + len(steps)
            values[iteration] = replace(self._tensors[iteration], value=np.array(done, np.int64))
            if self._budget < 0 or not all(self._evaluate(step, values) for step in steps):
                return None
            goes_on = values.get(body.outputs[0]) or self._tensors[body.outputs[0]]
            if not goes_on.known:
                return None
            if not np.all(goes_on.value):
                return done + 1
            values = {name: values.get(result) or self._tensors[result] for name, result in carried.items()}
        return limit

    def _deciding(self, body: Body, carried: Mapping[str, str]) -> list[BoundNode]:
        """The nodes that the condition depends on, in this iteration or through an earlier one."""
        producers = {name: step for step in body.steps for name in step.node.outputs}
        needed, pending = {""}, [body.outputs[0]]
        while pending:
            name = pending.pop()
            if name not in needed and not self._tensors[name].known:
                needed.add(name)
                pending += producers[name].node.inputs if name in producers else [carried.get(name, "")]
        needed.remove("")
        return [step for step in body.steps if not needed.isdisjoint(step.node.outputs)]

    def _evaluate(self, step: BoundNode, values: dict[str, TensorInfo]) -> bool:
        inputs = [values.get(name) or self._tensors.get(name) for name in step.node.inputs]
        try:
            outputs = () if step.bodies else infer(NodeCall(step.node, step.operation, inputs))
        except (Mismatch, Unknown):
            return False
        values |= zip(filter(None, step.node.outputs), outputs, strict=False)
        return bool(outputs) and all(step.node.outputs)
