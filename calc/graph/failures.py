"""The ways in which sizing a model falls short: a refusal, or a guess."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from calc.dtypes import Shape
from calc.errors import Error
from calc.graph.model import Node


class CannotRun(Error):
    """The model can't run at the sizes asked, though it may at others."""

    def __init__(self, cause: str, find_remedy: Callable[[], str] = str) -> None:
        super().__init__(cause)
        self._find_remedy = find_remedy

    @cached_property
    def _message(self) -> str:
        """Looking for sizes that work takes many passes, which a search that only catches the error is spared."""
        return f"{self.args[0]} {self._find_remedy()}".strip()

    def __str__(self) -> str:
        return self._message

    def __reduce__(self) -> tuple[type["CannotRun"], tuple[str]]:
        return CannotRun, (str(self),)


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
