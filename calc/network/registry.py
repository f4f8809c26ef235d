"""Rules by the kind of operator. Each stage that has rules keeps one registry, with its own type of rule.

RULES = Registry[Rule]()

@RULES.register("Softmax", "LogSoftmax")
def softmax(call): ...
"""

from collections.abc import Callable
from typing import TypeVar

Rule = TypeVar("Rule")


class Registry(dict[str, Rule]):
    def register(self, *kinds: str) -> Callable[[Rule], Rule]:
        """A decorator. A kind has one rule, so that the order of imports can't matter."""

        def add(rule: Rule) -> Rule:
            for kind in kinds:
                if kind in self:
                    raise ValueError(f"{kind} has a rule already")
                self[kind] = rule
            return rule

        return add
