"""The ways in which sizing a model falls short: a refusal, or a guess."""

from collections.abc import Sequence
from typing import NamedTuple

from calc.core.dtypes import Shape
from calc.sources.onnx.graph import Node


class Stuck(Exception):
    """A node can't run on the shapes that reach it."""

    def __init__(self, reason: str, shapes: Sequence[Shape] = (), progress: int = 0) -> None:
        super().__init__(reason)
        self.shapes = shapes  # of the node's inputs
        self.progress = progress  # how many nodes ran before it


class Guess(NamedTuple):
    node: Node
    reason: str  # completes "The node ..."
    bound: bool = False  # the outputs can be no larger
    sized: bool = True  # it is about the outputs' shapes, so the user can overrule it
