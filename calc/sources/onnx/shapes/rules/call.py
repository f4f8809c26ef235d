"""What a shape rule is given, and how it reports that it has no answer.

A file can hold anything, so `NodeCall`'s accessors check what they return, and raise `Mismatch`. Any exception other
than `Mismatch` and `Unknown` is a bug in the rule, and nothing catches it.
"""

from collections.abc import Callable, Mapping, Sequence
from math import isfinite
from typing import Any

from calc.core.dtypes import Shape
from calc.core.units import format_shape
from calc.network.registry import Registry
from calc.network.shapes import TensorInfo
from calc.sources.onnx.graph import Node
from calc.sources.onnx.program import Operation

DEPENDS_ON_DATA = "has a size that depends on the data"
_LONGEST_QUOTE = 40


class Mismatch(Exception):
    """The node can't run on these shapes. The message completes "The node ..."."""


class Unknown(Exception):
    """The shape can't be worked out. The message completes "The node ..."."""


class ValueNeeded(Unknown):
    def __init__(self, position: int) -> None:
        super().__init__(DEPENDS_ON_DATA)
        self.position = position


class NodeCall:
    """One node with the tensors that it reads."""

    __slots__ = ("attributes", "bound", "inputs", "node", "operation")

    def __init__(self, node: Node, operation: Operation, inputs: Sequence[TensorInfo | None]) -> None:
        self.node, self.operation, self.inputs = node, operation, inputs
        self.attributes: Mapping[str, Any] = operation.attributes
        self.bound = ""  # why the rule could only give the largest possible size, as for Unknown

    def __getitem__(self, position: int) -> TensorInfo:
        if (tensor := self.optional(position)) is None:
            raise Mismatch(f"lacks its input number {position + 1}")
        return tensor

    def optional(self, position: int) -> TensorInfo | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def shape(self, position: int, min_rank: int) -> Shape:
        """The shape of an input that the rule indexes into."""
        shape = self[position].shape
        if len(shape) < min_rank:
            raise Mismatch(
                f"needs a rank of at least {min_rank} for its input number {position + 1}, not {format_shape(shape)}"
            )
        return shape

    @property
    def given(self) -> list[TensorInfo]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def exact(self) -> bool:
        return all(tensor.exact for tensor in self.given)

    def depends_on_data(self, does: bool = True) -> None:
        self.bound = DEPENDS_ON_DATA if does else ""

    def numbers(self, position: int, attribute: str = "") -> list[Any] | None:
        """A list that older opsets give as an attribute and newer ones as an input. None where it is left out."""
        if attribute in self.attributes:
            listed = self.attributes[attribute]
            numbers = list(listed) if isinstance(listed, tuple) else [listed]
            if any(isinstance(each, str) for each in numbers):
                raise self._bad_attribute(attribute, "numbers")
            return numbers
        if (tensor := self.optional(position)) is None:
            return None
        if 0 in tensor.shape:
            return []
        if tensor.value is None:
            raise ValueNeeded(position)
        return list(tensor.value.ravel().tolist())

    def integers(self, position: int, attribute: str = "") -> list[int]:
        return [as_int(number) for number in self.numbers(position, attribute) or ()]

    def scalar(self, position: int, attribute: str = "") -> Any:
        """As `numbers`, where one is required."""
        if not (numbers := self.numbers(position, attribute)):
            raise Mismatch(f"lacks a value for {attribute or f'its input number {position + 1}'}")
        return numbers[0]

    def int_attribute(self, name: str, default: int | None = None) -> int:
        """Required, unless it has a default."""
        value = self.attributes.get(name, default)
        if not isinstance(value, int):
            raise self._bad_attribute(name, "an integer")
        return value

    def ints_attribute(self, name: str, default: Sequence[int] | None = None) -> Sequence[int]:
        """Required, unless it has a default. An empty list counts as left out."""
        values = self.attributes.get(name)
        if not values and default is not None:
            return default
        if not isinstance(values, tuple) or not all(isinstance(each, int) for each in values):
            raise self._bad_attribute(name, "a list of integers")
        return values

    def string_attribute(self, name: str) -> str:
        """Empty where it is left out."""
        value = self.attributes.get(name, "")
        if not isinstance(value, str):
            raise self._bad_attribute(name, "a string")
        return value

    def _bad_attribute(self, name: str, expected: str) -> Mismatch:
        found = f", not {repr(self.attributes[name])[:_LONGEST_QUOTE]}" if name in self.attributes else ""
        return Mismatch(f"needs {expected} as its attribute {name!r}{found}")

    def axis(self, rank: int, default: int = 0) -> int:
        return axis_in(rank, self.int_attribute("axis", default))

    def like(self, shape: Sequence[int]) -> TensorInfo:
        """A tensor with the first input's type."""
        return TensorInfo(tuple(shape), self[0].dtype)


Rule = Callable[[NodeCall], TensorInfo | Sequence[TensorInfo]]
RULES = Registry[Rule]()  # a standard operator by its name, any other as `domain.Name`
rule = RULES.register


def as_int(number: float) -> int:
    if not isfinite(number):
        raise Mismatch(f"can't take {number} as a size or a position")
    return int(number)


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise Mismatch(f"refers to axis {axis} of a tensor with {rank} axes")
    return axis % rank


def cannot(verb: str, first: Shape, link: str, second: Shape) -> Mismatch:
    return Mismatch(f"can't {verb} {format_shape(first)} {link} {format_shape(second)}")


def broadcast(first: Shape, *others: Shape) -> Shape:
    for other in others:
        if other == first or not other:
            continue
        rank = max(len(first), len(other))
        pairs = list(zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(other)) + other, strict=True))
        if any(left != right and left != 1 and right != 1 for left, right in pairs):
            raise cannot("combine", first, "with", other)
        first = tuple([right if left == 1 else left for left, right in pairs])
    return first
