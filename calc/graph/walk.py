"""One pass over a program, which gives every tensor a shape."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calc.dtypes import Shape
from calc.errors import Error
from calc.graph import control_flow
from calc.graph.failures import Guess, Stuck
from calc.graph.guessing import Guesser
from calc.graph.inference import check_possible, infer
from calc.graph.model import Node, TensorInfo, Weight
from calc.graph.program import Body, Pool, Program, Step
from calc.graph.rules import Call, Mismatch, Unknown
from calc.units import format_shape


class Walk:
    """Subclasses re-derive what an export baked in, by taking over the operators in `adapted`."""

    adapted: frozenset[str] = frozenset()

    def __init__(self, program: Program, overrides: Mapping[str, Shape] | None = None) -> None:
        self.program = program
        self.tensors: dict[str, TensorInfo] = {}
        self.nodes: list[Node] = []
        self.weights: list[Mapping[str, Weight]] = []  # of each body that ran
        self.branches: list[bool] = []
        self.guesses: list[Guess] = []
        self.records: tuple[list[Any], ...] = (self.nodes, self.weights, self.branches, self.guesses)
        self._overrides = overrides or {}
        self._pool = Pool()
        self._guesser = Guesser(program, self.tensors)
        self._seen: dict[tuple[object, ...], Sequence[TensorInfo]] = {}

    def start(self, shapes: Mapping[str, Shape]) -> None:
        """Raises Stuck."""
        for each in self.program.inputs:
            self.tensors[each.name] = self._pool.shared(TensorInfo(shapes[each.name], each.dtype))
        with np.errstate(all="ignore"):
            self.run(self.program.main)

    def run(self, body: Body) -> None:
        tensors, seen, adapted, nodes = self.tensors, self._seen, self.adapted, self.nodes
        tensors.update(body.stored)
        self.weights.append(body.weights)
        for step in body.steps:
            node, operation, bodies = step
            if bodies and control_flow.run(self, step):
                continue
            inputs = list(map(tensors.get, node.inputs))
            key = (operation, *map(id, inputs))
            if node.op in adapted or (outputs := seen.get(key)) is None:
                outputs = self._derive(step, inputs, key)
            nodes.append(node)
            if len(outputs) == 1 and not self._overrides and (name := node.outputs[0]):
                tensors[name] = outputs[0]
            else:
                self.assign(node, outputs)

    def assign(self, node: Node, outputs: Sequence[TensorInfo]) -> None:
        for name, output in zip(node.outputs, outputs, strict=True):
            if name in self._overrides:
                output = self._overridden(node, name, output)
            if name:
                self.tensors[name] = output

    def stuck(self, node: Node, reason: object) -> Stuck:
        shapes = [self.tensors[name].shape for name in node.inputs if name]
        return Stuck(node, str(reason), shapes, len(self.nodes))

    def adapt(self, call: Call) -> Sequence[TensorInfo] | None:
        """The outputs of an operator in `adapted`, or None where its own rule holds."""
        return None

    def recover(self, call: Call, mismatch: Mismatch) -> Sequence[TensorInfo]:
        """The outputs of a node whose exact inputs don't agree."""
        raise self.stuck(call.node, mismatch)

    def guess(self, call: Call, trouble: Exception) -> Sequence[TensorInfo]:
        if all(tensor.exact for tensor in call.given) or not isinstance(trouble, Mismatch):
            self.guesses.append(Guess(call.node, str(trouble)))
        return self._guesser.outputs(call, trouble)

    def _derive(self, step: Step, inputs: list[TensorInfo | None], key: tuple[object, ...]) -> Sequence[TensorInfo]:
        call = Call(step.node, step.operation, inputs)
        outputs: Sequence[TensorInfo] | None
        try:
            if step.node.op in self.adapted and (outputs := self.adapt(call)) is not None:
                return self._shared(outputs)
            if (outputs := self._seen.get(key)) is not None:
                return outputs
            outputs = self._shared(infer(call))
        except Unknown as unknown:
            return self._shared(self.guess(call, unknown))
        except Mismatch as mismatch:
            exact = all(tensor.exact for tensor in call.given)
            return self._shared(self.recover(call, mismatch) if exact else self.guess(call, mismatch))
        if call.bound:
            self.guesses.append(Guess(call.node, "has a size that depends on the data", bound=True))
        else:
            self._seen[key] = outputs
            self._seen[(*key, "kept")] = call.given  # an id stays unique only while its object lives
        return outputs

    def _shared(self, outputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        return [self._pool.shared(output) for output in outputs]

    def _overridden(self, node: Node, name: str, derived: TensorInfo) -> TensorInfo:
        shape = self._overrides[name]
        if derived.exact:
            if shape != derived.shape:
                raise Error(
                    f"The tensor {name!r} is {format_shape(derived.shape)} at these sizes, so it can't be set to "
                    f"{format_shape(shape)}. Set the shapes of the inputs instead."
                )
            return derived
        given = replace(derived, shape=shape, exact=True, value=None, largest=None, items=None)
        try:
            check_possible(given)
        except Mismatch as mismatch:
            raise self.stuck(node, mismatch) from None
        return self._pool.shared(given)
