"""One call to cuDNN, described as far as its workspace can depend on it."""

from typing import Literal, NamedTuple

from calc.dtypes import Shape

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
