"""The model that advice is about, with whatever shares its process."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from calc.core.errors import Error
from calc.core.units import parse_bytes
from calc.engine.evaluation import Probe
from calc.engine.result import Estimate, Verdict
from calc.estimation import WorstCase, estimate_together, probe_together
from calc.network.model import Model
from calc.runtimes.registry import at_sizes
from calc.scenario import MOST_BYTES, Scenario

Beside = Sequence[tuple[Model, Scenario]]  # other models in the same process; advice leaves their settings alone
Progress = Callable[[int, int], None]  # called with the steps done, and the steps in all
Item = TypeVar("Item")

OF_THE_PROCESS = ("allocator", "gpu", "budget", "occupied", "calibration")


def no_progress(done: int, total: int) -> None:
    pass


def with_progress(items: Sequence[Item], progress: Progress) -> Iterator[Item]:
    for done, item in enumerate(items):
        progress(done, len(items))
        yield item
    progress(len(items), len(items))


def estimate_beside(
    model: Model, scenario: Scenario, beside: Beside, worst_case: WorstCase = WorstCase.ALWAYS
) -> Estimate:
    return estimate_together(_in_one_process(model, scenario, beside), worst_case=worst_case)


def _in_one_process(model: Model, scenario: Scenario, beside: Beside) -> Beside:
    shared = {name: getattr(scenario, name) for name in OF_THE_PROCESS}
    return [(model, scenario), *((other, replace(its, **shared)) for other, its in beside)]


@dataclass(frozen=True)
class Estimator:
    """Estimates of one model, for scenarios that differ in their sizes or their card."""

    model: Model
    beside: Beside

    def __call__(self, scenario: Scenario) -> Estimate:
        return estimate_beside(self.model, scenario, self.beside)

    def without_worst_case(self, scenario: Scenario) -> Estimate:
        """Right about everything but the upper end of the range, and so `tight`."""
        return estimate_beside(self.model, scenario, self.beside, WorstCase.NEVER)

    def for_verdict(self, scenario: Scenario) -> Estimate:
        """The worst case is traced only where it can change the verdict."""
        return estimate_beside(self.model, scenario, self.beside, WorstCase.IF_IT_FITS)

    def verdict(self, scenario: Scenario) -> Verdict | None:
        """A job that does not fit is not replayed to its end."""
        return self.for_verdict(scenario).verdict if self.probe(scenario).fits() else Verdict.DOES_NOT_FIT

    def probe(self, scenario: Scenario) -> Probe:
        return probe_together(_in_one_process(self.model, scenario, self.beside))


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
