"""cuDNN's workspace for any convolution, from rules fitted to the ones that were measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import log, prod
from typing import Literal

from calc.devices.kernels.convolution import Convolution, Direction

Grouping = Literal["dense", "grouped", "depthwise"]


@dataclass(frozen=True, slots=True)
class ConvolutionClass:
    """What decides which engine cuDNN picks, as far as one rule can follow it."""

    direction: Direction
    element_bytes: int
    grouping: Grouping
    kernel_area: int
    strided: bool
    dilated: bool
    channels: int  # of the input
    dimensions: int = 2
    channels_last: bool = False

    @staticmethod
    def of(call: Convolution) -> "ConvolutionClass":
        return ConvolutionClass(
            call.direction,
            call.element_bytes,
            grouping="dense" if call.groups == 1 else "depthwise" if call.weight[1] == 1 else "grouped",
            kernel_area=prod(call.weight[2:]),
            strided=prod(call.strides) > 1,
            dilated=prod(call.dilations) > 1,
            channels=call.weight[1] * call.groups,
            dimensions=len(call.weight) - 2,
            channels_last=call.channels_last,
        )

    def distance(self, other: "ConvolutionClass") -> tuple[float, ...]:
        """The properties that change the engine most come first."""
        return (
            self.direction != other.direction,
            self.grouping != other.grouping,
            self.element_bytes != other.element_bytes,
            self.dimensions != other.dimensions,
            self.channels_last != other.channels_last,
            (self.kernel_area == 1) != (other.kernel_area == 1),
            self.strided != other.strided,
            _ratio(self.kernel_area, other.kernel_area),
            self.dilated != other.dilated,
            _ratio(self.channels, other.channels),
        )


@dataclass(frozen=True, slots=True)
class Rule:
    """Engines copy or transform the tensors of the call, so a workspace is a sum of multiples of their bytes."""

    kind: ConvolutionClass
    largest: float = 0.0
    input: float = 0.0
    weight: float = 0.0
    output: float = 0.0


def terms(call: Convolution) -> tuple[int, int, int, int]:
    """The bytes that a rule's four multiples apply to."""
    sizes = call.tensor_bytes
    return max(sizes), *sizes


class Workspaces:
    """Applies to each convolution the rule of the most similar kind."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._nearest = lru_cache(4096)(self._search)

    def __call__(self, call: Convolution) -> int:
        if not self._rules:
            return 0
        rule = self._nearest(ConvolutionClass.of(call))
        largest, input_, weight, output = terms(call)
        return round(rule.largest * largest + rule.input * input_ + rule.weight * weight + rule.output * output)

    def _search(self, kind: ConvolutionClass) -> Rule:
        return min(self._rules, key=lambda rule: kind.distance(rule.kind))


def _ratio(one: int, other: int) -> float:
    return abs(log(max(one, 1) / max(other, 1)))
