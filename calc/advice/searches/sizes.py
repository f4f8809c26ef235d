"""The sizes that advice can change, each as a row of whole steps that a search can walk."""

from dataclasses import dataclass
from fractions import Fraction
from math import prod
from typing import TypeAlias

from calc.allocators.pytorch import OWN_SEGMENT_GRANULE
from calc.core.dtypes import Shape
from calc.core.errors import Error, did_you_mean
from calc.core.units import format_shape
from calc.network.model import Model, at_sizes, sizes
from calc.network.network import Network
from calc.network.shapes import Sizes
from calc.scenario import LARGEST_EXTENT, Scenario
from calc.sources.transformers.model import LanguageModel

Size: TypeAlias = int | Shape

SIZE_NAMES = ("batch", "image", "sequence", "context")
USUAL_STRIDE = 32  # of an image's sides: it suits nearly every network that takes more than one size

_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128, 14, 28, 256, 512)  # pooling halves; vision transformers also cut at 14
_LARGEST_SIDE = 1 << 20


def adjustable_sizes(model: Model, scenario: Scenario | None = None) -> tuple[str, ...]:
    """With a scenario, those that this job has: a language model's length is its context under vLLM alone."""
    if scenario and model.from_config:
        lengths = ("context",) if scenario.serving else ("sequence", "context") if scenario.context else ("sequence",)
        return "batch", *lengths
    return tuple(name for name in SIZE_NAMES if getattr(sizes(model), name) is not None)


def require_size(model: Model, setting: str) -> None:
    if setting not in SIZE_NAMES:
        raise Error(f"{setting!r} is not a size.{did_you_mean(setting, SIZE_NAMES)} Choose {', '.join(SIZE_NAMES)}.")
    if setting not in adjustable_sizes(model):
        raise Error(f"{model.name} has no {setting} size to change. Give its inputs' shapes instead.")


def format_size(size: int | Shape) -> str:
    return format_shape(size) if isinstance(size, tuple) else f"{size:,}"


def amount_of(size: Size) -> int:
    """Samples, tokens or pixels."""
    return prod(size) if isinstance(size, tuple) else size


@dataclass(frozen=True)
class Grid:
    """Rung n is n strides; for an image, on its longer side, with the other following at the same aspect ratio."""

    setting: str
    base: Size
    stride: int = 1
    periods: tuple[Fraction, ...] = ()  # in indices: how often each tensor outgrows its segment, where that is seldom
    most: int = LARGEST_EXTENT  # beyond which the model runs, but is of no use

    @property
    def power(self) -> int:
        return _growing(self.base) if isinstance(self.base, tuple) else 1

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


def _growing(image: Shape) -> int:
    """How many of its last sides grow together. A clip or a thin stack of slices keeps its depth."""
    return 3 if len(image) == 3 and 2 * image[0] >= max(image) else 2


def with_setting(scenario: Scenario, setting: str, value: object) -> Scenario:
    return Scenario(**{**scenario.settings(), setting: value})


def grid_for(model: Model, scenario: Scenario, setting: str) -> Grid | None:
    """The finest grid on which the model runs. None where it runs at no size near its own."""
    require_size(model, setting)
    graph = at_sizes(model, scenario)
    base = getattr(graph.sizes, setting)
    if isinstance(model, LanguageModel):
        return Grid(setting, base) if setting == "batch" else _of_positions(model, scenario, setting, graph.sizes)
    if setting == "batch":
        return Grid(setting, base, periods=_segment_periods(model.network(scenario), base))
    for stride in _STRIDES:
        if any(_runs(model, with_setting(scenario, setting, size)) for size in _awkward_neighbours(base, stride)):
            return Grid(setting, base, stride)
    return None


def _of_positions(model: LanguageModel, scenario: Scenario, setting: str, given: Sizes) -> Grid:
    """The cache, the prompt and the new tokens share them."""
    at_sizes(model, with_setting(scenario, setting, 1))  # refuses a length that the job has not
    others = (given.context if setting == "sequence" else given.sequence) or 0
    most = max(model.decoder.max_position_embeddings - others - (scenario.generate or 0), 1)
    return Grid(setting, min(getattr(given, setting) or 1, most), most=most)


def grid_beyond(model: Model, scenario: Scenario, grid: Grid, index: int) -> Grid | None:
    """A coarser grid that goes on past the index at which this one seemed to end: a fine one may run by luck."""
    for stride in _STRIDES[_STRIDES.index(grid.stride) + 1 :]:
        coarser = Grid(grid.setting, grid.base, stride, most=grid.most)
        reached = coarser.index_of(grid.size_at(index))
        further = [reached + more for more in (1, 2, 3, 5, 8)]
        if further[-1] <= coarser.top and all(_runs(model, coarser.scenario_at(scenario, each)) for each in further):
            return coarser
    return None


def _segment_periods(network: Network, batch: int) -> tuple[Fraction, ...]:
    """A small network takes batches in the millions, and its memory moves only when a tensor needs another 2 MiB."""
    names = (*network.shapes.inputs, *(name for names in network.architecture.shaped_like for name in names if name))
    widths = {prod(network.shapes.tensors[name].shape) // batch for name in names}
    sample_bytes = {width * element for width in widths for element in (2, 4) if width} | {8}  # the last: a label
    if sum(sample_bytes) > OWN_SEGMENT_GRANULE // 8:  # the steps would be only a few samples wide
        return ()
    return tuple(Fraction(OWN_SEGMENT_GRANULE, size) for size in sample_bytes)


def _awkward_neighbours(base: Size, stride: int) -> list[Size]:
    """Sizes above and below that are just one stride past a round number: a model that runs there runs at any."""
    period = stride * max(2, 64 // stride)

    def past(side: int, periods: int) -> int:
        return max(0, (side - stride - 1) // period + periods) * period + stride

    if isinstance(base, tuple):
        kept, sides = base[: -_growing(base)], base[-_growing(base) :]
        found: list[Size] = [(*kept, *(past(side, periods) for side in sides)) for periods in (2, 0)]
    else:
        found = [past(base, periods) for periods in (2, 0)]
    return [size for size in found if size != base and amount_of(size) > 1]


def _runs(model: Model, scenario: Scenario) -> bool:
    try:
        at_sizes(model, scenario)
    except Error:
        return False
    return True
