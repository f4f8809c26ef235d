"""Find a formula among the layers.

A pattern is written as Python: `Mul(x, Sigmoid(x))`. A name binds a tensor, `_` is a Python number, and the
operands of Add and Mul match in either order.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from calc.network.draft import Draft
from calc.network.layers import NUMBER, Layer

_COMMUTATIVE = ("Add", "Mul")


@dataclass(frozen=True)
class Pattern:
    kind: str
    operands: tuple["Pattern | str", ...]

    def kinds(self) -> set[str]:
        return {self.kind}.union(*(each.kinds() for each in self.operands if isinstance(each, Pattern)))


@dataclass(frozen=True)
class Match:
    tensors: dict[str, str]  # by their names in the pattern
    layers: tuple[Layer, ...]  # the outermost first

    def first(self, kind: str) -> Layer:
        return next(layer for layer in self.layers if layer.kind == kind)


@cache
def parse(formula: str) -> Pattern:
    def build(node: ast.expr) -> Pattern | str:
        if isinstance(node, ast.Call):
            return Pattern(ast.unparse(node.func), tuple(map(build, node.args)))
        return ast.unparse(node)

    pattern = build(ast.parse(formula, mode="eval").body)
    assert isinstance(pattern, Pattern)
    return pattern


def match(network: Draft, tensor: str, formula: str) -> Match | None:
    """How the formula computes the tensor, if it does."""
    return next(_matches(network, tensor, parse(formula), Match({}, ())), None)


def find(network: Draft, formula: str) -> Iterator[Match]:
    """Every occurrence whose intermediate results nothing else reads."""
    pattern = parse(formula)
    for layer in network.of_kind(pattern.kind) if network.has_all(pattern.kinds()) else ():
        found = match(network, layer.output, formula)
        if found and all(set(network.consumers(inner.output)) <= set(found.layers) for inner in found.layers[1:]):
            yield found


def _matches(network: Draft, tensor: str, pattern: Pattern | str, so_far: Match) -> Iterator[Match]:
    if pattern == "_":
        if tensor == NUMBER:
            yield so_far
    elif isinstance(pattern, str):
        if tensor != NUMBER and so_far.tensors.get(pattern, tensor) == tensor:
            yield Match(so_far.tensors | {pattern: tensor}, so_far.layers)
    elif (layer := network.producer(tensor, pattern.kind)) and len(layer.inputs) == len(pattern.operands):
        for inputs in (layer.inputs, layer.inputs[::-1]) if layer.kind in _COMMUTATIVE else (layer.inputs,):
            partial = [Match(so_far.tensors, (*so_far.layers, layer))]
            for operand, inner in zip(inputs, pattern.operands, strict=True):
                partial = [found for each in partial for found in _matches(network, operand, inner, each)]
            yield from partial
