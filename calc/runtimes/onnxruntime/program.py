"""The graph as ONNX Runtime holds it while it optimises: operators that passes rewire, merge and remove."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any

from calc.network.shapes import TensorInfo
from calc.sources.onnx.graph import Node, SizedGraph
from calc.sources.onnx.recovery.kinds import kind_of

# An axis as ONNX Runtime knows it before it sees the inputs: a number, a name, or not at all.
Axis = int | str | None
Known = tuple[Axis, ...]
MOST_ROUNDS = 10  # of a level of passes: the session option max_num_graph_transformation_steps


@dataclass(slots=True, eq=False)
class Op:
    kind: str
    inputs: list[str]  # "" where an optional one is left out
    outputs: list[str]
    attributes: Mapping[str, Any]
    node: Node  # the one in the file that it is named after
    index: int  # rises with each that is added, and decides the order of execution
    on_host: bool = False
    lacks_kernel: bool = False  # for CUDA


class SessionGraph:
    def __init__(self, graph: SizedGraph) -> None:
        self.opset = graph.opset
        self.inputs = graph.inputs
        self.outputs = frozenset(graph.outputs)
        self.tensors = dict(graph.tensors)  # only what is static in them may decide anything
        self.known: dict[str, Known] = {name: weight.shape for name, weight in graph.weights.items()}
        self.constants = dict.fromkeys(name for name, weight in graph.weights.items() if not weight.overridable)
        self.copy_of: dict[str, str] = {}  # tensors that a pass added, and the one whose size each has
        self.ops: dict[Op, None] = {}
        self.producers: dict[str, Op] = {}
        self.consumers: defaultdict[str, dict[Op, None]] = defaultdict(dict)
        self._indices = count()
        self._order: list[Op] | None = None
        for node in graph.nodes:
            self.add(kind_of(node, self.opset), node.inputs, node.outputs, node, node.attributes)

    def add(
        self, kind: str, inputs: Sequence[str], outputs: Sequence[str], node: Node, attributes: Mapping[str, Any]
    ) -> Op:
        op = Op(kind, [], [name for name in outputs if name], attributes, node, next(self._indices))
        self.ops[op] = None
        self.set_inputs(op, inputs)
        self.producers.update(dict.fromkeys(op.outputs, op))
        return op

    def add_tensor(self, original: str, known: Known) -> str:
        """A new tensor of the same size as one that exists."""
        name = f"{original}\0{len(self.copy_of)}"
        self.copy_of[name] = self.copy_of.get(original, original)
        self.tensors[name] = self.tensors[original]
        self.known[name] = known
        return name

    def add_constant(self, name: str, info: TensorInfo) -> None:
        self.constants[name] = None
        self.tensors[name] = info
        self.known[name] = info.shape

    def rewritten(self, constant: str, known: Known | None = None) -> str:
        """A new constant of the same size, which no longer lies where the file has it."""
        name = self.add_tensor(constant, known or self.known[constant])
        self.constants[name] = None
        return name

    def remove(self, op: Op) -> None:
        del self.ops[op]
        self.set_inputs(op, ())
        for name in op.outputs:
            if self.producer(name) is op:
                del self.producers[name]

    def prune(self, names: Sequence[str]) -> None:
        """Remove whatever served only to compute these tensors, if nothing uses them now."""
        pending = list(names)
        while pending:
            op = self.producer(pending.pop())
            if op and not any(self.consumers[name] or name in self.outputs for name in op.outputs):
                pending += op.inputs
                self.remove(op)

    def fuse(self, last: Op, kind: str, inputs: Sequence[str], **attributes: Any) -> Op:
        """Compute `last`'s outputs with one new operator, in place of it and of all that only it needed."""
        needed = last.inputs
        self.remove(last)
        fused = self.add(kind, inputs, last.outputs, last.node, attributes)
        self.prune(needed)
        return fused

    def absorb(self, op: Op, follower: Op) -> None:
        """Let an operator do the work of its only consumer too."""
        position = next(position for position, name in enumerate(op.outputs) if name in follower.inputs)
        self.remove(follower)
        del self.producers[op.outputs[position]]
        op.outputs[position] = follower.outputs[0]
        self.producers[follower.outputs[0]] = op

    def set_inputs(self, op: Op, inputs: Sequence[str]) -> None:
        """Every change to the graph passes through here."""
        self._order = None
        for name in op.inputs:
            self.consumers[name].pop(op, None)
        op.inputs = list(inputs)
        for name in filter(None, inputs):
            self.consumers[name][op] = None

    def redirect(self, old: str, new: str) -> None:
        for op in list(self.consumers[old]):
            self.set_inputs(op, [new if name == old else name for name in op.inputs])

    def producer(self, name: str) -> Op | None:
        return self.producers.get(name)

    def is_constant(self, name: str) -> bool:
        return name in self.constants

    def is_scalar(self, name: str) -> bool:
        return name in self.constants and set(self.known[name]) <= {1}

    def used_once(self, name: str) -> bool:
        return len(self.consumers[name]) == 1 and name not in self.outputs

    def sole_producer(self, name: str, *kinds: str) -> Op | None:
        """The operator that computes a tensor, if it is of such a kind and works for one consumer alone."""
        op = self.producer(name)
        return op if op and op.kind in kinds and self.used_once(name) else None

    def is_static(self, name: str) -> bool:
        return all(isinstance(axis, int) for axis in self.known[name])

    def values(self, name: str) -> list[Any] | None:
        """The elements of a small constant."""
        value = self.tensors[name].value if name in self.constants else None
        return None if value is None else list(value.ravel().tolist())

    def argument(self, op: Op, attribute: str, position: int) -> list[int] | None:
        """Integers that are an attribute in older opsets and an input in newer: empty if absent, None if unknown."""
        if attribute not in op.attributes and position < len(op.inputs) and op.inputs[position]:
            found = self.values(op.inputs[position])
        else:
            found = op.attributes.get(attribute, ())
        return list(found) if isinstance(found, list | tuple) and all(type(each) is int for each in found) else None

    def in_order(self) -> Sequence[Op]:
        if self._order is None:
            self._order = self._sorted()
        return self._order

    def _sorted(self) -> list[Op]:
        """Depth first from the last operators, the highest index first (core/graph/graph_viewer.cc)."""
        stack = [(op, False) for op in self.ops if not any(self.consumers[name] for name in op.outputs)]
        order, seen = [], set()
        while stack:
            op, ready = stack.pop()
            if ready:
                order.append(op)
            elif op not in seen:
                seen.add(op)
                stack.append((op, True))
                before = [self.producers[name] for name in op.inputs if name in self.producers]
                before.sort(key=attrgetter("index"))
                stack += [(each, False) for each in before if each not in seen]
        return order

    def each(self, *kinds: str) -> Iterator[Op]:
        """Those of these kinds in order, less any that a pass removes meanwhile."""
        if any(op.kind in kinds for op in self.ops):
            yield from (op for op in self.in_order() if op.kind in kinds and op in self.ops)
