"""The pattern matcher and the registry that every stage shares."""

from typing import NamedTuple

import pytest

from calc.network.patterns import match, matches
from calc.network.registry import Registry


class Op(NamedTuple):
    kind: str
    inputs: list[str]


class Graph:
    """Each tensor as "Kind input input". The constants are `w`, and the scalar `1`."""

    def __init__(self, **tensors):
        self.ops = {name: Op(text.split()[0], text.split()[1:]) for name, text in tensors.items()}

    def producer(self, tensor):
        return self.ops.get(tensor)

    def is_constant(self, tensor):
        return tensor in ("w", "1")

    def is_scalar(self, tensor):
        return tensor == "1"


@pytest.mark.parametrize(
    ("tensors", "formula", "bound"),
    [
        ({"y": "Mul s a", "s": "Sigmoid a"}, "Mul(x, Sigmoid(x))", {"x": "a"}),
        ({"y": "Mul s a", "s": "Sigmoid b"}, "Mul(x, Sigmoid(x))", None),
        ({"y": "Add 1 a"}, "Add(x, _)", {"x": "a"}),
        ({"y": "Sub 1 a"}, "Sub(x, _)", None),
        ({"y": "Mul w a"}, "Mul(x, SCALE)", {"x": "a", "SCALE": "w"}),
        ({"y": "Mul b a"}, "Mul(x, SCALE)", None),
        ({"y": "ReduceMean a w"}, "ReduceMean(x)", None),
        ({"y": "ReduceMean a w"}, "ReduceMean(x, ...)", {"x": "a"}),
        ({"y": "ReduceMean a"}, "ReduceMean(x, ...)", {"x": "a"}),
        ({"y": "Div a c", "c": "Cast a"}, "Div(x, x | Cast(x))", {"x": "a"}),
    ],
)
def test_what_a_formula_binds(tensors, formula, bound):
    found = match(Graph(**tensors), "y", formula)
    assert (found and found.tensors) == bound


def test_alternatives_are_tried_in_order():
    found = matches(Graph(y="Relu c", c="Cast a"), "y", "Relu(x | Cast(x))")
    assert [(each.tensors["x"], [op.kind for op in each.layers]) for each in found] == [
        ("c", ["Relu"]),
        ("a", ["Relu", "Cast"]),
    ]


def test_a_kind_has_one_rule():
    rules = Registry()
    assert rules.register("Min", "Max")(min) is min
    with pytest.raises(ValueError, match="Max has a rule already"):
        rules.register("Max")(max)
    assert rules == {"Min": min, "Max": min}
