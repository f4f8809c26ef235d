"""Rules by the kind of operator."""

from collections.abc import Callable
from typing import TypeVar

Rule = TypeVar("Rule")


class Rules(dict[str, Rule]):
    def add(self, kinds: str) -> Callable[[Rule], Rule]:
        """A decorator. `kinds` are separated by spaces, and none may have a rule already."""

        def register(function: Rule) -> Rule:
            for kind in kinds.split():
                if self.setdefault(kind, function) is not function:
                    raise ValueError(f"{kind} has a rule already")
            return function

        return register
