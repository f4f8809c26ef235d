"""What a pass over a data set takes, in time and in money."""

import re
from dataclasses import dataclass
from math import floor, log10

from calc.advice.diagnosis.dataset import sample_count
from calc.core.errors import Error
from calc.core.text import counted
from calc.core.units import format_seconds
from calc.engine.result import Estimate

_CURRENCY = r"[$€£¥₹₩]|[A-Za-z]{3}"
_PER_HOUR = r" ?(?:/|per |an ) ?(?:hour|hr|h)"
_PRICE = re.compile(rf"({_CURRENCY})? ?(\d{{1,9}}(?:[.,]\d+)?|\.\d+) ?({_CURRENCY})?(?:{_PER_HOUR})?")
_HOUR, _MILLION = 3600, 10**6


@dataclass(frozen=True)
class Epoch:
    samples: int
    steps: int
    seconds: float
    low_seconds: float
    high_seconds: float
    cost: float | None  # for all the GPUs, in the price's currency
    currency: str  # as it was typed, if it was

    @property
    def sentence(self) -> str:
        likely = f"{format_seconds(self.low_seconds)} to {format_seconds(self.high_seconds)}"
        samples = counted(self.samples, "sample")
        time = f"A pass over {samples} takes about {format_seconds(self.seconds)} (likely {likely})"
        if self.cost is None:
            return f"{time}."
        decimals = max(2, 1 - floor(log10(self.cost or 1)))  # for two significant digits
        amount = f"{self.cost:,.{decimals}f}"
        money = f"{amount} {self.currency}" if self.currency.isalpha() else self.currency + amount
        return f"{time}, and costs about {money}."


def epoch(estimate: Estimate, samples: int | str | None = None, price: float | str | None = None) -> Epoch | None:
    """`price` is for one GPU for an hour. Without `samples` it is a million. None where the step has no time."""
    count = _MILLION if samples is None else sample_count(samples)
    hourly, currency = (None, "") if price is None else _price(price)
    if not (timing := estimate.timing):
        return None
    steps = -(-count // (timing.samples or 1))
    seconds, low, high = (steps * each for each in (timing.seconds, timing.low_seconds, timing.high_seconds))
    cost = None if hourly is None else hourly * estimate.scenario.gpus * seconds / _HOUR
    return Epoch(count, steps, seconds, low, high, cost, currency)


def _price(typed: float | str) -> tuple[float, str]:
    """`2.5`, `$2.50/h`, `2,50 €` or `0.8 USD per hour`."""
    if not (match := _PRICE.fullmatch(" ".join((typed if isinstance(typed, str) else f"{typed:f}").split()))):
        raise Error(f"{typed!r} is not a price. Give what one GPU costs for an hour, like 2.50.")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number := match[2]):
        whole, decimal = number.replace(",", ""), number.replace(",", ".")
        raise Error(f"The price {typed!r} is ambiguous. Write it as {whole} or as {decimal}.")
    return float(number.replace(",", ".")), match[1] or match[3] or ""
