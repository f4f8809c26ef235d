"""Find a formula in a graph: among a network's layers, or among the operators that ONNX Runtime fuses.

A pattern is written as Python, such as `Mul(x, Sigmoid(x))`. The operands of Add and Mul match in either order.

    x                    any tensor, the same one wherever the name recurs
    SCALE                likewise, but only a constant
    _                    any scalar constant
    ReduceMean(x, ...)   an operator that may have further inputs
    x | Cast(x)          either, tried in that order
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Generic, Protocol, TypeAlias, TypeVar

from calc.network.draft import Draft
from calc.network.layers import Layer

_COMMUTATIVE = ("Add", "Mul")


class Operator(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def inputs(self) -> Sequence[str]: ...


Node = TypeVar("Node", bound=Operator, covariant=True)


class Graph(Protocol[Node]):
    def producer(self, tensor: str, /) -> Node | None: ...

    def is_constant(self, tensor: str, /) -> bool: ...

    def is_scalar(self, tensor: str, /) -> bool: ...


@dataclass(frozen=True)
class Match(Generic[Node]):
    tensors: dict[str, str]  # by their names in the pattern
    layers: tuple[Node, ...]  # the outermost first

    def first(self, kind: str) -> Node:
        return next(layer for layer in self.layers if layer.kind == kind)


def matches(graph: Graph[Node], tensor: str, formula: str) -> Iterator[Match[Node]]:
    """Each way in which the formula computes the tensor."""
    return _matches(graph, tensor, _parse(formula), Match({}, ()))


def match(graph: Graph[Node], tensor: str, formula: str) -> Match[Node] | None:
    return next(matches(graph, tensor, formula), None)


def find(network: Draft, formula: str) -> Iterator[Match[Layer]]:
    """Every occurrence whose intermediate results nothing else reads."""
    pattern = _parse(formula)
    assert isinstance(pattern, _Call), "a search starts from one kind of layer"
    for layer in network.of_kind(pattern.kind) if network.has_all(_required_kinds(pattern)) else ():
        found = match(network, layer.output, formula)
        if found and all(set(network.consumers(inner.output)) <= set(found.layers) for inner in found.layers[1:]):
            yield found


@dataclass(frozen=True)
class _Call:
    kind: str
    operands: tuple["_Pattern", ...]
    variadic: bool

    def takes(self, inputs: int) -> bool:
        return inputs >= len(self.operands) if self.variadic else inputs == len(self.operands)


@dataclass(frozen=True)
class _Either:
    options: tuple["_Pattern", ...]


_Pattern: TypeAlias = _Call | _Either | str


@cache
def _parse(formula: str) -> _Pattern:
    def build(node: ast.expr) -> _Pattern:
        match node:
            case ast.Name(name):
                return name
            case ast.BinOp(left, ast.BitOr(), right):
                return _Either((build(left), build(right)))
            case ast.Call(ast.Name(kind), [*operands, ast.Constant(last)]) if last is ...:
                return _Call(kind, tuple(map(build, operands)), variadic=True)
            case ast.Call(ast.Name(kind), operands):
                return _Call(kind, tuple(map(build, operands)), variadic=False)
        raise ValueError(f"{ast.unparse(node)} is not a pattern")

    return build(ast.parse(formula, mode="eval").body)


def _required_kinds(pattern: _Pattern) -> set[str]:
    return {pattern.kind}.union(*map(_required_kinds, pattern.operands)) if isinstance(pattern, _Call) else set()


def _matches(graph: Graph[Node], tensor: str, pattern: _Pattern, so_far: Match[Node]) -> Iterator[Match[Node]]:
    if isinstance(pattern, _Either):
        for option in pattern.options:
            yield from _matches(graph, tensor, option, so_far)
    elif isinstance(pattern, _Call):
        node = graph.producer(tensor)
        if node and node.kind == pattern.kind and pattern.takes(len(node.inputs)):
            for inputs in (node.inputs, node.inputs[::-1]) if node.kind in _COMMUTATIVE else (node.inputs,):
                partial = [Match(so_far.tensors, (*so_far.layers, node))]
                for operand, inner in zip(inputs, pattern.operands, strict=False):
                    partial = [found for each in partial for found in _matches(graph, operand, inner, each)]
                yield from partial
    elif pattern == "_":
        if graph.is_scalar(tensor):
            yield so_far
    else:
        suits = graph.is_constant(tensor) if pattern.isupper() else bool(tensor)  # "" is a number, or left out
        if suits and so_far.tensors.get(pattern, tensor) == tensor:
            yield Match(so_far.tensors | {pattern: tensor}, so_far.layers)
