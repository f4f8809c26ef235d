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

    @property
    def tensor_bytes(self) -> tuple[int, int, int]:
        """Of the input, the weight and the output."""
        size = self.element_bytes
        return prod(self.input) * size, prod(self.weight) * size, prod(self.output) * size

    @property
    def likely_scratch_bytes(self) -> int:
        """The scale of the workspace on a card that nobody has measured.

        The fast engines for a dense spatial kernel work on transformed copies of the tensors. A 1×1 kernel is a plain
        matrix product, and groups or an image's few channels leave those engines too little to work on.
        """
        spatial = self.groups == 1 and self.weight[1] > 4 and prod(self.weight[2:]) > 1
        return sum(self.tensor_bytes) if spatial else 0
