"""Find the last size that fits in few trials, although memory is not monotonic in the size.

Live tensors grow smoothly, and the allocator's slack does not. The boundary lies between the size at which tensors
and slack together fill the card and the size at which the tensors alone do. Both are interpolated, and only the
stretch between them is bisected.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import isqrt, log
from typing import NamedTuple

_LONGEST_LEAP = 256  # times the samples or pixels: where memory is still flat, a line through it says little
_NO_USE = 0.8  # of the spread: a prediction that leaves more was of no use
_MOST_MISSES = 2  # such predictions, after which it only bisects
_PATIENCE = 3  # trials in a row that move the same end, after which the least step starts to double
_LEVEL = 1.005  # loads within this ratio differ by rounding only
_PLATEAU = 1.05  # sizes at least this far apart, with a level load, show that the size doesn't set the peak
_BASELINE = 0.03  # of the capacity: two trials that are closer give a slope that is mostly rounding


class Trial(NamedTuple):
    """The loads are shares of the capacity."""

    fits: bool
    least_load: float  # without slack
    most_load: float  # with the slack that it has on a card with room to spare


Attempt = Callable[[int], Trial | None]  # None where the model can't run at that size


@dataclass
class Search:
    """Narrows `low < high` until they are neighbours. `best` has been tried, so it fits for certain."""

    attempt: Attempt
    start: int  # a size at which the model runs
    most: int
    power: int = 1  # memory grows about as `size ** power`
    tolerance: float = 0.0  # of `high`: a gap that is narrow enough to stop at
    trials: dict[int, Trial] = field(default_factory=dict)
    low: int = 0
    high: int = field(init=False)

    def __post_init__(self) -> None:
        self.high = self.most + 1

    @property
    def best(self) -> int:
        return max((size for size, trial in self.trials.items() if trial.fits), default=0)

    @property
    def ended_by_memory(self) -> bool:
        return self.high in self.trials

    def reaching(self, load: float) -> int:
        """About the size at which the trials that fit would have this load, slack and all."""
        fitting = sorted((size, trial.most_load) for size, trial in self.trials.items() if trial.fits)
        (first, least), (last, most) = fitting[0], fitting[-1]
        return max(1, int(last - (most - load) * (last - first) / (most - least))) if most > max(least, load) else last

    def run(self) -> int:
        size = max(1, min(self.start, self.most))
        streak = misses = 0  # trials in a row that fit (or, below zero, that don't); predictions that were of no use
        while True:
            spread, at_an_end = self._spread, size in (self.low + 1, self.high - 1)
            rose = self._try(size)
            if self._done:
                return self.best
            streak = max(streak, 0) + 1 if rose else min(streak, 0) - 1
            if self.ended_by_memory and self._spread > _NO_USE * spread and (abs(streak) == 1 or at_an_end):
                misses += 1
            # Where a workspace is given up or an arena doubles, the curve jumps and each side misleads.
            aim = self._middle if misses >= _MOST_MISSES else self._predicted()
            step = 1 << max(0, abs(streak) - _PATIENCE)
            aim = max(aim, min(size + step, self._middle)) if rose else min(aim, max(size - step, self._middle))
            size = self._inside(aim)

    def run_from(self, guess: int, known: Mapping[int, Trial]) -> int:
        """Step outwards from a guess that is better than interpolation, such as a similar card's answer.

        The answer does not contradict the trials that are `known`.
        """
        for size, trial in known.items():
            self.trials[size] = trial
            self.low, self.high = (size, self.high) if trial.fits else (self.low, min(size, self.high))
        size, step = guess, max(1, int(guess * self.tolerance))
        while not self._done:
            size = self._inside(size)
            rose = self._try(size)
            size = min(size + step, self._middle) if rose else max(size - step, self._middle)
            step *= 2
        return self.best

    @property
    def _done(self) -> bool:
        return self.high - self.low <= max(1, int(self.high * self.tolerance))

    @property
    def _spread(self) -> float:
        return log(self.high / max(1, self.low))

    @property
    def _middle(self) -> int:
        return isqrt(self.low * self.high) if self.high > 2 * self.low > 0 else (self.low + self.high) // 2

    def _inside(self, aim: int) -> int:
        return max(self.low + 1, min(aim, self.high - 1))

    def _try(self, size: int) -> bool:
        trial = self.attempt(size)
        if trial:
            self.trials[size] = trial
        rose = trial.fits if trial else size < self.start  # too small to run, as an image that pooling uses up
        self.low, self.high = (size, self.high) if rose else (self.low, size)
        return rose

    def _predicted(self) -> int:
        farthest = int(_LONGEST_LEAP ** (1 / self.power) * max(self.low, self.start))
        stretch = self._stretch()
        at_ceiling = self.high <= self.most and not self.ended_by_memory
        if at_ceiling and (stretch is None or stretch[0] >= self.high):
            return self._middle
        if stretch is None:
            return min(isqrt(self.low * self.high), farthest)
        first, last = max(stretch[0], self.low), min(stretch[1] + 1, self.high)
        if self.ended_by_memory and first >= self.high:  # the line says that `high` fits, so a jump lies before it
            return self._middle
        return min(int(first + last) // 2, farthest)

    def _stretch(self) -> tuple[float, float] | None:
        """The sizes at which the most and the least load reach 1, along a line from the latest trial."""
        rising = self._off_plateau()
        if not rising:
            return None
        size, trial = rising.pop()
        others = sorted(rising, key=lambda item: abs(item[1].least_load - trial.least_load))
        distinct = [each for each in others if abs(each[1].least_load - trial.least_load) >= _BASELINE]
        other_size, other = distinct[0] if distinct else others[-1] if others else (0, Trial(True, 0, 0))
        slope = (trial.least_load - other.least_load) / (size**self.power - other_size**self.power)
        if slope <= 0:  # a workspace was given up in between
            slope = trial.least_load / size**self.power

        def reach(load: float) -> float:
            return float(max(0.0, size**self.power + (1 - load) / slope) ** (1 / self.power))

        return reach(trial.most_load), reach(trial.least_load)

    def _off_plateau(self) -> list[tuple[int, Trial]]:
        """Up to some size the peak is in the optimizer's step, whatever the size. Such trials give no slope."""
        trials = list(self.trials.items())
        floor = self.trials[min(self.trials)].least_load if trials else 0
        level = [size for size, trial in trials if trial.least_load <= floor * _LEVEL]
        is_plateau = len(level) > 1 and max(level) >= _PLATEAU * min(level)
        return [each for each in trials if each[0] not in level] if is_plateau else trials
