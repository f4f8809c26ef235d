"""A file's graph in the form that is walked: functions inlined, names unique, nodes in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from calc.core.dtypes import BOOL, INT64
from calc.network.shapes import Input, TensorInfo
from calc.sources.onnx.graph import Declared, Node, Weight
from calc.sources.onnx.limits import HIGHEST_RANK, MOST_FOLDED_BYTES


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    """An operator with its attributes. Nodes that differ only in their names share one."""

    proto: NodeProto
    attributes: Mapping[str, Any]
    opset: int  # of its own domain


class BoundNode(NamedTuple):
    node: Node
    operation: Operation
    bodies: "Mapping[str, Body]"  # by attribute


@dataclass(slots=True, eq=False)
class Body:
    """The main graph or a subgraph."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    steps: list[BoundNode] = field(default_factory=list)
    weights: dict[str, Weight] = field(default_factory=dict)
    stored: dict[str, TensorInfo] = field(default_factory=dict)  # of the weights

    def add_weight(self, weight: Weight, info: TensorInfo) -> None:
        self.weights[weight.name] = weight
        self.stored[weight.name] = info

    def nested(self) -> "Iterator[Body]":
        """This body and all within it."""
        yield self
        for step in self.steps:
            for body in step.bodies.values():
                yield from body.nested()


@dataclass(frozen=True, eq=False)
class Program:
    main: Body
    inputs: tuple[Input, ...]
    declared: Callable[[str], Declared]
    producers: Mapping[str, BoundNode]
    consumers: Mapping[str, Sequence[Node]]
    weights: Mapping[str, Weight]  # of every body: a runtime loads those of a branch that is not taken too
    stored: Mapping[str, TensorInfo]

    def readers(self, name: str) -> Sequence[Node]:
        return self.consumers.get(name, ())


def link(owner: Node, suffix: str, op: str, inputs: tuple[str, ...], output: str, **attributes: int) -> Node:
    """A node that joins a subgraph to the graph around it."""
    return Node(f"{owner.name}/{suffix}", op, "", inputs, (output,), attributes, owner.metadata)


def loop_counters(step: BoundNode) -> Iterator[tuple[str, TensorInfo]]:
    """The iteration number and the condition that a loop hands its body. No node makes them: they are constants."""
    iteration, condition = TensorInfo((), INT64), TensorInfo((), BOOL, value=np.array(True))
    if step.node.op == "Loop" and "body" in step.bodies:
        yield from zip(step.bodies["body"].inputs, (iteration, condition), strict=False)
    elif step.node.op == "Scan":
        yield scan_iteration(step.node), iteration


def scan_iteration(node: Node) -> str:
    """The name of a Scan's iteration number, which the file has no tensor for."""
    return f"{node.name}/iteration"


class Pool:
    """Makes equal tensors one object, so that a node seen before is recognised by its inputs' identities."""

    def __init__(self) -> None:
        self._known: dict[object, TensorInfo] = {}
        self._room = MOST_FOLDED_BYTES

    def shared(self, info: TensorInfo) -> TensorInfo:
        if info.items is not None:
            return info
        if info.value is not None and info.value.size > HIGHEST_RANK:  # longer than any shape
            self._room -= info.value.nbytes
            if self._room < 0:
                info = replace(info, value=None)
        content = None if info.value is None else info.value.tobytes()
        return self._known.setdefault((info.shape, info.dtype, info.exact, info.borrowed, info.largest, content), info)
