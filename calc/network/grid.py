"""A size as a row of whole steps, which a search can walk."""

from dataclasses import dataclass
from typing import TypeAlias

from calc.core.dtypes import Shape
from calc.scenario import LARGEST_EXTENT, Scenario

Size: TypeAlias = int | Shape

USUAL_STRIDE = 32  # of an image's sides: it suits nearly every network that takes more than one size

_LARGEST_SIDE = 1 << 20


@dataclass(frozen=True)
class Grid:
    """Index n is n strides; for an image, on its longer side, with the other following at the same aspect ratio."""

    setting: str
    base: Size
    stride: int = 1
    most: int = LARGEST_EXTENT  # beyond which the model runs, but is of no use
    origin: int = 0  # the size that a search starts from, where that is not `base`

    @property
    def power(self) -> int:
        return growing_sides(self.base) if isinstance(self.base, tuple) else 1

    @property
    def top(self) -> int:
        return (_LARGEST_SIDE if isinstance(self.base, tuple) else self.most) // self.stride

    def index_of(self, size: Size) -> int:
        return (max(size[-self.power :]) if isinstance(size, tuple) else size) // self.stride

    def size_at(self, index: int) -> Size:
        if not isinstance(self.base, tuple):
            return index * self.stride
        kept, sides = self.base[: -self.power], self.base[-self.power :]
        return *kept, *(max(1, round(index * side / max(sides))) * self.stride for side in sides)

    def scenario_at(self, scenario: Scenario, index: int) -> Scenario:
        return with_setting(scenario, self.setting, self.size_at(index))

    def rounder(self, index: int) -> "Grid":
        """With a stride that gives numbers that people would choose around that index, and that kernels like."""
        wanted = 1 << max(0, (index * self.stride).bit_length() - 5)
        if index * self.stride >= 64:
            wanted = max(wanted, 8 if self.power == 1 else 32)
        return Grid(self.setting, self.base, self.stride << max(0, wanted.bit_length() - self.stride.bit_length()))


def growing_sides(image: Shape) -> int:
    """How many of its last sides grow together. A clip or a thin stack of slices keeps its depth."""
    return 3 if len(image) == 3 and 2 * image[0] >= max(image) else 2


def with_setting(scenario: Scenario, setting: str, value: object) -> Scenario:
    return Scenario(**{**scenario.settings(), setting: value})
