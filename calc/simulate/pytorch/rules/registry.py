"""One rule for each kind of layer: what it allocates, what it keeps for backward, and what backward allocates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from calc.dtypes import DType, Shape
from calc.graph.model import SizedGraph
from calc.layers import Layer, Network
from calc.simulate.pytorch.runtime import Runtime
from calc.simulate.pytorch.tensor import Tensor, empty

Rule = Callable[..., Tensor | Sequence[Tensor]]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[AnyRule], AnyRule]:
    """A rule takes a Call and the layer's inputs, None for a Python number, and returns the layer's outputs."""

    def register(function: AnyRule) -> AnyRule:
        for kind in kinds:
            if kind in RULES:
                raise ValueError(f"{kind} has a rule already")
            RULES[kind] = function
        return function

    return register


@dataclass(slots=True)
class Call:
    """A layer at the sizes asked."""

    layer: Layer
    network: Network
    graph: SizedGraph
    runtime: Runtime

    @property
    def shape(self) -> Shape:
        """Of the first output."""
        return self.graph.tensors[self.network.in_file(self.layer.outputs[0])].shape

    @property
    def shapes(self) -> list[Shape]:
        return [self.graph.tensors[self.network.in_file(name)].shape if name else (0,) for name in self.layer.outputs]

    @property
    def exact(self) -> bool:
        """Whether the outputs' shapes are certain."""
        return all(self.graph.tensors[self.network.in_file(name)].exact for name in self.layer.outputs if name)

    def dtype(self, index: int = 0) -> DType:
        """An output's type as the file has it, cast along with the model."""
        dtype = self.graph.tensors[self.network.in_file(self.layer.outputs[index])].dtype
        return self.runtime.cast_with_model(dtype)

    def new(self, index: int = 0) -> Tensor:
        """An output as the file has it."""
        if not self.layer.outputs[index]:
            return empty(self.runtime, (0,), self.runtime.float_type)
        return empty(self.runtime, self.shapes[index], self.dtype(index))

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.layer.attributes.get(name, default)

    def integers(self, name: str, position: int) -> tuple[int, ...] | None:
        """What older opsets give as an attribute and newer ones as an input; None if absent or unknown."""
        if name in self.layer.attributes:
            return tuple(self.layer.attributes[name])
        arguments = self.layer.arguments
        value = self.graph.tensors[arguments[position]].value if any(arguments[position : position + 1]) else None
        return None if value is None else tuple(value.ravel().tolist())
