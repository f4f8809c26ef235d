"""The model that advice is about, with whatever shares its process."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from calc.devices import correction_for, find_card
from calc.devices.correction import Margin
from calc.errors import Error
from calc.estimation import estimate, estimate_on, estimate_together
from calc.graph import at_sizes
from calc.graph.model import Model
from calc.result import Estimate
from calc.scenario import MOST_BYTES, Scenario
from calc.units import parse_bytes

Beside = Sequence[tuple[Model, Scenario]]  # other models in the same process; advice leaves their settings alone
Progress = Callable[[int, int], None]  # called with the steps done, and the steps in all

OF_THE_PROCESS = ("allocator", "gpu", "budget", "occupied", "calibration")


def no_progress(done: int, total: int) -> None:
    pass


def estimate_beside(model: Model, scenario: Scenario, beside: Beside) -> Estimate:
    if not beside:
        return estimate(model, scenario)
    shared = {name: getattr(scenario, name) for name in OF_THE_PROCESS}
    return estimate_together([(model, scenario), *((other, replace(its, **shared)) for other, its in beside)])


class Estimator:
    """Estimates of one model, for scenarios that differ in their sizes or their card."""

    def __init__(self, model: Model, beside: Beside) -> None:
        self._model, self._beside = model, beside
        self._allocator: str | None = None  # as the first estimate settled it

    def __call__(self, scenario: Scenario) -> Estimate:
        result = estimate_beside(self._model, scenario, self._beside)
        self._allocator = result.scenario.allocator
        return result

    def without_range(self, scenario: Scenario) -> Estimate:
        """Right about everything but `tight`. The upper end of the range can take a second simulation."""
        if self._beside or not self._allocator:
            return self(scenario)
        card = find_card(scenario.gpu, scenario.calibration) if scenario.gpu else None
        correction = correction_for(replace(scenario, allocator=self._allocator), card)
        return estimate_on(self._model, scenario, card, replace(correction, below=Margin(), above=Margin()))


def with_sizes(model: Model, result: Estimate) -> Estimate:
    """Where shapes are given outright an estimate leaves the sizes open, but advice has to start from them."""
    sizes = asdict(at_sizes(model, result.scenario).sizes)
    return replace(result, scenario=replace(result.scenario, **sizes))


def capacity_of(result: Estimate) -> int:
    if result.capacity_bytes is None:
        raise Error("There is no card to fill. Set gpu to a card, like t4, or budget to an amount, like 8GiB.")
    return result.capacity_bytes


def bytes_from(amount: int | str, name: str) -> int:
    size = parse_bytes(amount) if isinstance(amount, str) else amount
    if not 0 <= size <= MOST_BYTES:
        raise Error(f"{name} can't be {amount}. Give an amount of memory, like 2.5GiB.")
    return size
