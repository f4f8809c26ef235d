"""The sizes that advice can change, and the grid that a search walks for each."""

from dataclasses import replace
from math import prod

from calc.core.dtypes import Shape
from calc.core.errors import Error, did_you_mean
from calc.core.units import format_shape
from calc.network.grid import Grid, Size, growing_sides, with_setting
from calc.network.model import Model, sizes
from calc.network.shapes import Sizes
from calc.runtimes.registry import at_sizes, runtime_for
from calc.scenario import Scenario

SIZE_NAMES = ("batch", "image", "sequence", "context")

_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128, 14, 28, 256, 512)  # pooling halves; vision transformers also cut at 14


def adjustable_sizes(model: Model, scenario: Scenario | None = None) -> tuple[str, ...]:
    """Those that the model has; with a scenario, those that this job has."""
    return runtime_for(model, scenario).sizes(model, scenario) if scenario else sizes(model).names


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


def grid_for(model: Model, scenario: Scenario, setting: str) -> Grid | None:
    """The finest grid on which the model runs. None where it runs at no size near its own."""
    require_size(model, setting)
    given = at_sizes(model, scenario).sizes
    base = getattr(given, setting)
    # Memory is not monotonic, so where a search starts decides what it finds. That must not be what was typed.
    origin = 0 if setting == "image" else getattr(sizes(model), setting) or 1
    most = model.largest_simulated(setting)
    if model.positions:
        grid = Grid(setting, base) if setting == "batch" else _of_positions(model, scenario, setting, given)
        return replace(grid, origin=origin)
    if setting == "batch":
        return Grid(setting, base, most=most, origin=origin)
    for stride in _STRIDES:
        if any(_runs(model, with_setting(scenario, setting, size)) for size in _awkward_neighbours(base, stride)):
            return Grid(setting, base, stride, most=most, origin=origin)
    return None


def _of_positions(model: Model, scenario: Scenario, setting: str, given: Sizes) -> Grid:
    """The cache, the prompt and the new tokens share them."""
    at_sizes(model, with_setting(scenario, setting, 1))  # refuses a length that the job has not
    others = (given.context if setting == "sequence" else given.sequence) or 0
    most = max((model.positions or 1) - others - (scenario.generate or 0), 1)
    return Grid(setting, min(getattr(given, setting) or 1, most), most=most)


def grid_beyond(model: Model, scenario: Scenario, grid: Grid, index: int) -> Grid | None:
    """A coarser grid that goes on past the index at which this one seemed to end: a fine one may run by luck."""
    for stride in _STRIDES[_STRIDES.index(grid.stride) + 1 :]:
        coarser = replace(grid, stride=stride)
        reached = coarser.index_of(grid.size_at(index))
        further = [reached + more for more in (1, 2, 3, 5, 8)]
        if further[-1] <= coarser.top and all(_runs(model, coarser.scenario_at(scenario, each)) for each in further):
            return coarser
    return None


def _awkward_neighbours(base: Size, stride: int) -> list[Size]:
    """Sizes above and below that are just one stride past a round number: a model that runs there runs at any."""
    period = stride * max(2, 64 // stride)

    def past(side: int, periods: int) -> int:
        return max(0, (side - stride - 1) // period + periods) * period + stride

    if isinstance(base, tuple):
        kept, sides = base[: -growing_sides(base)], base[-growing_sides(base) :]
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
