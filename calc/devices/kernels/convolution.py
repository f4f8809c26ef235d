"""One call to cuDNN, described as far as its workspace can depend on it."""

from math import prod
from typing import Literal, NamedTuple

from calc.core.dtypes import Shape

Direction = Literal["forward", "input-gradient", "weight-gradient"]


class Convolution(NamedTuple):
    """A transposed convolution is described as the ordinary one whose input gradient it computes."""

    direction: Direction
    input: Shape
    weight: Shape
    output: Shape
    groups: int
    strides: Shape
    dilations: Shape
    element_bytes: int
    channels_last: bool = False
    bfloat16: bool = False  # it has fewer engines than float16

    @property
    def tensor_bytes(self) -> tuple[int, int, int]:
        """Of the input, the weight and the output."""
        size = self.element_bytes
        return prod(self.input) * size, prod(self.weight) * size, prod(self.output) * size

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weight[1] == 1

    @property
    def pointwise(self) -> bool:
        """An unstrided 1×1 kernel, which makes it a plain matrix product."""
        return prod(self.weight[2:]) == prod(self.strides) == 1
