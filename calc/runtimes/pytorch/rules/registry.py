"""One rule for each kind of layer: what it allocates, what it keeps for backward, and what backward allocates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calc.core.dtypes import DType, Shape
from calc.network.architecture import Architecture
from calc.network.layers import Layer
from calc.network.registry import Registry
from calc.network.shapes import TensorInfo
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.tensor import Tensor, empty, kernel

# A rule takes a Call and the layer's inputs, None for a Python number, and returns the layer's outputs.
Rule = Callable[..., Tensor | Sequence[Tensor]]
RULES = Registry[Rule]()
rule = RULES.register


@dataclass(slots=True)
class Call:
    """A layer at the sizes asked."""

    layer: Layer
    shaped_like: Sequence[str]  # the names under which `tensors` has its outputs
    tensors: Mapping[str, TensorInfo]
    architecture: Architecture
    process: Process

    @property
    def shape(self) -> Shape:
        """Of the first output."""
        return self.tensors[self.shaped_like[0]].shape

    @property
    def shapes(self) -> list[Shape]:
        return [self.tensors[name].shape if name else (0,) for name in self.shaped_like]

    def dtype(self, index: int = 0) -> DType:
        """An output's type as the network has it, cast along with the model."""
        return self.process.cast_with_model(self.tensors[self.shaped_like[index]].dtype)

    def new_result(self, index: int = 0) -> Tensor:
        """An output as the network has it, from a kernel that reads as much as it writes."""
        if not self.layer.outputs[index]:
            return empty(self.process, (0,), self.process.float_type)
        output = empty(self.process, self.shapes[index], self.dtype(index))
        kernel(output, output)
        return output

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.layer.attributes.get(name, default)
