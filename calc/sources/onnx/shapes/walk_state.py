"""What a walk has found so far. Control flow operators add to it, and run their subgraphs through it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from calc.network.shapes import TensorInfo
from calc.sources.onnx.failures import Guess
from calc.sources.onnx.graph import Node
from calc.sources.onnx.program import Body, Program
from calc.sources.onnx.shapes.guessing import Guesser
from calc.sources.onnx.shapes.trip_counts import TripCounter


class WalkState(ABC):
    def __init__(self, program: Program) -> None:
        self.program = program
        self.tensors = dict(program.stored)
        self.nodes: list[Node] = []  # in the order that they run
        self.branches: list[bool] = []  # the condition of each If
        self.guesses: list[Guess] = []
        self.trip_counts: dict[str, int] = {}  # of each Loop and Scan, by its name
        # The lists that an If rolls back after it has tried a branch.
        self.records: tuple[list[Any], ...] = (self.nodes, self.branches, self.guesses)
        self.guesser = Guesser(program, self.tensors)
        self.trip_counter = TripCounter(self.tensors)

    @abstractmethod
    def run(self, body: Body) -> list[TensorInfo]:
        """Propagate shapes through a graph whose inputs are in `tensors`, and return its outputs."""

    @abstractmethod
    def assign(self, node: Node, outputs: Sequence[TensorInfo]) -> None:
        """Record a node's outputs in `tensors`."""
