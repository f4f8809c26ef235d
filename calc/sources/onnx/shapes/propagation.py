"""Shape propagation: one walk over a program's nodes, which gives every tensor a shape."""

from collections.abc import Mapping, Sequence

import numpy as np

from calc.core.dtypes import Shape
from calc.core.errors import Error
from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.failures import Guess, Stuck
from calc.sources.onnx.graph import Node
from calc.sources.onnx.program import Body, BoundNode, Pool, Program
from calc.sources.onnx.shapes.branches import run_if
from calc.sources.onnx.shapes.inference import check_possible, infer
from calc.sources.onnx.shapes.loops import run_loop, run_scan
from calc.sources.onnx.shapes.rules import Mismatch, NodeCall, Unknown
from calc.sources.onnx.shapes.walk_state import WalkState

# operator: (the first opset with today's meaning, how it is laid out)
_CONTROL_FLOW = {"If": (1, run_if), "Loop": (1, run_loop), "Scan": (9, run_scan)}


class Walk(WalkState):
    """Subclasses re-derive what an export baked in, by taking over the operators in `adapted`."""

    adapted: frozenset[str] = frozenset()

    def __init__(self, program: Program, overrides: Mapping[str, Shape] | None = None) -> None:
        super().__init__(program)
        self.refusal: str | None = None  # why the file as it is can't run at these sizes, though it says that it can
        self._overrides = overrides or {}
        self._pool = Pool()
        # Layers repeat, so most nodes have been seen before: by their operation and their inputs' identities.
        self._seen: dict[tuple[object, ...], Sequence[TensorInfo]] = {}
        self._kept: list[object] = []  # an identity is unique only while its object lives

    def start(self, shapes: Mapping[str, Shape]) -> None:
        """Raises Stuck."""
        for each in self.program.inputs:
            self.tensors[each.name] = self._pool.shared(TensorInfo(shapes[each.name], each.dtype))
        with np.errstate(all="ignore"):
            self.run(self.program.main)

    def run(self, body: Body) -> list[TensorInfo]:
        tensors, seen, adapted, nodes = self.tensors, self._seen, self.adapted, self.nodes
        for step in body.steps:
            node, operation, bodies = step
            if bodies and self._run_control_flow(step):
                continue
            inputs = list(map(tensors.get, node.inputs))
            key = (operation, *map(id, inputs))
            if node.op in adapted or (outputs := seen.get(key)) is None:
                outputs = self._derive(NodeCall(node, operation, inputs), key)
            nodes.append(node)
            if len(outputs) == 1 and not self._overrides and (name := node.outputs[0]):
                tensors[name] = outputs[0]
            else:
                self.assign(node, outputs)
        return [tensors[name] for name in body.outputs]

    def assign(self, node: Node, outputs: Sequence[TensorInfo]) -> None:
        for name, output in zip(node.outputs, outputs, strict=True):
            if name:
                self.tensors[name] = self._overridden(node, name, output) if name in self._overrides else output

    def stuck(self, node: Node, reason: object) -> Stuck:
        shapes = [self.tensors[name].shape for name in node.inputs if name]
        return Stuck(f"the node {node.name!r} ({node.op}) {reason}", shapes, len(self.nodes))

    def adapt(self, call: NodeCall) -> Sequence[TensorInfo] | None:
        """The outputs of an operator in `adapted`, or None where its own rule holds."""
        return None

    def recover(self, call: NodeCall, mismatch: Mismatch) -> Sequence[TensorInfo]:
        """The outputs of a node whose exact inputs don't agree."""
        raise self.stuck(call.node, mismatch)

    def guess(self, call: NodeCall, trouble: Exception) -> Sequence[TensorInfo]:
        if not isinstance(trouble, Mismatch):  # a mismatch only follows from an earlier guess
            self.guesses.append(Guess(call.node, self.guesser.reason(call, trouble)))
        return self.guesser.outputs(call, trouble)

    def _run_control_flow(self, step: BoundNode) -> bool:
        """False for other operators with subgraphs, such as BeamSearch, whose outputs are then guessed."""
        since, lay_out = _CONTROL_FLOW.get(step.node.op, (0, None))
        if lay_out is None or step.node.domain or step.operation.opset < since:
            return False
        try:
            lay_out(self, step)
        except (Mismatch, Unknown) as trouble:
            raise self.stuck(step.node, trouble) from None
        return True

    def _derive(self, call: NodeCall, key: tuple[object, ...]) -> Sequence[TensorInfo]:
        try:
            if call.node.op in self.adapted and (adapted := self.adapt(call)) is not None:
                return self._shared(adapted)
            if key in self._seen:
                return self._seen[key]
            outputs = self._shared(infer(call))
        except Unknown as unknown:
            return self._shared(self.guess(call, unknown))
        except Mismatch as mismatch:
            return self._shared(self.recover(call, mismatch) if call.exact else self.guess(call, mismatch))
        if call.bound:
            self.guesses.append(Guess(call.node, call.bound, bound=True))
        else:
            self._seen[key] = outputs
            self._kept.append(call.inputs)
        return outputs

    def _shared(self, outputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        return [self._pool.shared(output) for output in outputs]

    def _overridden(self, node: Node, name: str, derived: TensorInfo) -> TensorInfo:
        shape = self._overrides[name]
        if derived.exact and shape != derived.shape:
            raise Error(
                f"The tensor {name!r} is {format_shape(derived.shape)} at these sizes, so it can't be set to "
                f"{format_shape(shape)}. Set the shapes of the inputs instead."
            )
        given = derived if derived.exact else TensorInfo(shape, derived.dtype)
        try:
            check_possible(given)
        except Mismatch as mismatch:
            raise self.stuck(node, mismatch) from None
        return self._pool.shared(given)
