"""The largest batch, image or sequence that fits a card, and the one to use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil

from calc.advice.estimator import Beside, Estimator, capacity_of, with_sizes
from calc.advice.searches.search import Search, Trial
from calc.advice.searches.sizes import amount_of, format_size, grid_beyond, grid_for
from calc.engine.result import Estimate, Server, Verdict
from calc.network.grid import Grid, Size
from calc.network.model import Model
from calc.network.shapes import CannotRun
from calc.scenario import Scenario

MARGIN = 0.1  # of the card, left free by a recommended size: real data and other programs vary
BOUNDS = {"model": "the model's own limit", "simulation": "as far as it was simulated"}
_USUAL_SLACK = 0.05  # of the card; it only steers a search
_LEAST_USEFUL = 1 / 8  # of the limit

Judge = Callable[[Scenario], Trial]


@dataclass(frozen=True)
class Limit:
    setting: str
    largest: Size | None  # None where no size fits
    recommended: Size | None  # None where no size leaves the margin
    bound_by: str  # "memory"; "model" where it can't run at a larger size; "simulation" where none was tried

    @property
    def title(self) -> str:
        return f"{'Largest' if self.setting in ('batch', 'image') else 'Longest'} {self.setting}"

    @property
    def sentence(self) -> str:
        if self.largest is None and self.bound_by == "model":
            return f"The model runs at only one {self.setting} size, which does not fit."
        if self.largest is None:
            return f"No {self.setting} fits, however small."
        limit = f"The {self.title.lower()} is {format_size(self.largest)}"
        limit += f", {BOUNDS[self.bound_by]}" if self.bound_by in BOUNDS else ""
        if self.recommended is None:
            return f"{limit}, and no useful size leaves a margin."
        return f"{limit}." if self.recommended == self.largest else f"{limit}; use {format_size(self.recommended)}."


def recommended_batch(model: Model, scenario: Scenario) -> int:
    """The batch to use: a round one that safely fits, and leaves a tenth of the card free; 0 where none does.

    It is `limit(model, scenario, "batch").recommended`, and `largest_batch` is where the job stops fitting.
    """
    return amount_of(limit(model, scenario, "batch").recommended or 0)


def largest_batch(model: Model, scenario: Scenario) -> int:
    """A batch that fits the scenario's card or budget while the next does not; 0 where nothing fits.

        calc.largest_batch(model, calc.Scenario(mode="train", gpu="t4"))

    It leaves no margin, so run `recommended_batch` instead. Neither depends on the scenario's own batch.
    """
    estimator = Estimator(model, ())
    grid = grid_for(model, scenario, "batch")
    assert grid
    return search_on(grid, estimator, scenario).run()


def limit(model: Model, scenario: Scenario, setting: str, beside: Beside = ()) -> Limit:
    """How far one size can grow with the rest of the scenario as it is. An image keeps its aspect ratio."""
    estimator = Estimator(model, beside)
    grid = grid_for(model, scenario, setting)
    if grid is None:
        return _of_one_size(with_sizes(model, estimator(scenario)), setting)
    search = search_on(grid, estimator, scenario)
    while (index := search.run()) and not search.ended_by_memory and setting != "batch":
        if not (coarser := grid_beyond(model, scenario, grid, index)):
            break
        grid, search = coarser, search_on(coarser, estimator, scenario)
    if not search.ended_by_memory and amount_of(grid.size_at(index)) < amount_of(grid.base):
        own = _of_one_size(with_sizes(model, estimator(scenario)), setting)  # its own size lies between two indices
        if own.largest or not index:
            return own
    if not index:
        return Limit(setting, None, None, "memory")
    # Memory can jump just past the limit, so the size keeps its distance as well as the bytes.
    most = ceil(index * (1 - MARGIN) ** (1 / grid.power)) if search.ended_by_memory else index
    guess = min(most, search.reaching(1 - MARGIN))
    recommended = _recommended(grid, estimator, scenario, most, guess, as_it_is=not search.ended_by_memory)
    bound_by = "simulation" if index == model.largest_simulated(setting) // grid.stride else "model"
    bound_by = "memory" if search.ended_by_memory else bound_by
    return Limit(setting, grid.size_at(index), recommended, bound_by)


def _of_one_size(only: Estimate, setting: str) -> Limit:
    size = getattr(only.scenario, setting)
    return Limit(setting, size if fitting(only).fits else None, size if with_margin(only).fits else None, "model")


def _recommended(
    grid: Grid, estimator: Estimator, scenario: Scenario, largest: int, guess: int, as_it_is: bool
) -> Size | None:
    """Where memory hardly depends on the size, the margin would cost nearly all of it: a plain "fits" must do."""

    def largest_by(judge: Callable[[Estimate], Trial]) -> Size | None:
        if as_it_is and judge(estimator(grid.scenario_at(scenario, largest))).fits:
            return grid.size_at(largest)
        for steps in dict.fromkeys((grid.rounder(largest), grid)):
            most, start = (steps.index_of(grid.size_at(each)) for each in (largest, guess))
            attempt = partial(_attempt, steps, scenario, lambda each: judge(estimator(each)))
            if index := Search(attempt, start, most, steps.power).run():
                return steps.size_at(index)
        return None

    for judge in (with_margin, safely):
        size = largest_by(judge)
        if size is None or amount_of(size) >= _LEAST_USEFUL * amount_of(grid.size_at(largest)):
            return size
    return None


def safely(result: Estimate) -> Trial:
    load = _load(result.server) if result.server else result.high_bytes / max(1, capacity_of(result))
    return Trial(result.verdict == Verdict.FITS, load, load)


def fitting(result: Estimate) -> Trial:
    if result.server:
        return Trial(bool(result.fits), _load(result.server), _load(result.server))
    capacity, process = max(1, capacity_of(result)), result.process_bytes
    return Trial(bool(result.fits), (process - result.parts["slack"]) / capacity, process / capacity)


def with_margin(result: Estimate) -> Trial:
    if result.server:  # it leaves a margin of its own
        return safely(result)
    load = max(result.high_bytes, result.process_bytes / (1 - MARGIN)) / max(1, capacity_of(result))
    return Trial(bool(result.fits) and load <= 1, load, load)


def _load(server: Server) -> float:
    return server.needed_bytes / max(1, server.allowed_bytes)


def search_on(
    grid: Grid, estimator: Estimator, scenario: Scenario, tolerance: float = 0.0, probing: bool = False
) -> Search:
    """A probe is quicker than an estimate, but tells nothing of the slack, which a search from afar needs."""
    start = max(1, grid.index_of(grid.origin or grid.base))
    trial: Judge = partial(_probed, estimator) if probing else partial(_tried, estimator)
    return Search(partial(_attempt, grid, scenario, trial), start, grid.top, grid.power, tolerance)


def _tried(estimator: Estimator, scenario: Scenario) -> Trial:
    """A size that is too large is not replayed to its end. Its slack is guessed, but it did fill the card."""
    probed = _probed(estimator, scenario)
    if probed.fits:
        return fitting(estimator.without_worst_case(scenario))
    return probed._replace(most_load=max(probed.least_load, 1) + _USUAL_SLACK)


def _probed(estimator: Estimator, scenario: Scenario) -> Trial:
    probe = estimator.probe(scenario)
    load = probe.least_bytes / max(1, probe.capacity_bytes or 0)
    return Trial(probe.fits(), load, load)


def _attempt(grid: Grid, scenario: Scenario, judge: Judge, index: int) -> Trial | None:
    try:
        return judge(grid.scenario_at(scenario, index))
    except CannotRun:
        return None
