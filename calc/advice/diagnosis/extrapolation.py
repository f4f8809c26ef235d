"""A curve of memory against size through the user's own readings, from any framework."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from statistics import linear_regression
from typing import NamedTuple

from calc.advice.estimator import Beside, bytes_from, estimate_beside
from calc.advice.searches.cards import by_size
from calc.advice.searches.sizes import SIZE_NAMES, amount_of, format_size, require_size
from calc.core.errors import Error
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.devices import cards
from calc.network.grid import USUAL_STRIDE, Grid, Size, with_setting
from calc.network.model import Model
from calc.scenario import Scenario

READING_ERROR = 0.1  # a guess: a reading includes whatever its allocator happened to round up or keep

_UNITS = {"batch": "samples", "image": "pixels", "sequence": "tokens", "context": "tokens"}
_FAR = 2  # times the largest reading's size

Growth = Callable[[Size], float]  # what memory is taken to be linear in


class Reading(NamedTuple):
    """Each may be given as people type it."""

    size: Size | str
    peak_bytes: int | str  # as nvidia-smi showed
    before_bytes: int | str = 0  # what it showed before the job started. Unset, the others'; "0" for an empty card


@dataclass(frozen=True)
class Extrapolation:
    size: Size
    label: str
    process_bytes: int  # the job's own, without what the card held before it
    low_bytes: int
    high_bytes: int
    reach: float  # the samples, pixels or tokens, as a multiple of the largest reading's
    sentence: str
    notes: tuple[Note, ...]

    @property
    def far(self) -> bool:
        """Whether the size lies so far beyond the readings that the figure is a rough guess."""
        return self.reach > _FAR


@dataclass(frozen=True)
class Curve:
    setting: str
    readings: tuple[tuple[Size, int], ...]  # the job's own bytes, the smallest size first
    _growth: Growth
    _model_name: str | None
    _about_the_readings: tuple[Note, ...] = ()

    def at(self, size: Size | str) -> Extrapolation:
        size = _size(self.setting, size)
        largest = self.readings[-1][0]
        reach = amount_of(size) / amount_of(largest)
        measured = (held for each, held in self.readings if amount_of(each) <= amount_of(size))
        middle = max([self._line(self._growth, size, tilt=0), *measured])  # a line can pass below a peak that was seen
        bounds = [self._line(self._growth, size, tilt) for tilt in (-READING_ERROR, READING_ERROR)]
        bounds += [round(middle * (1 + error)) for error in (-READING_ERROR, READING_ERROR)]
        if self._model_name is None and self.setting == "sequence":  # attention may keep a square matrix
            bounds.append(self._line(lambda size: amount_of(size) ** 2, size, tilt=0))
        if self._one_size:  # it might all be fixed
            bounds.append(self.readings[-1][1])
        low, high = min(bounds), max(bounds)
        times = f"{reach:,.0f}" if reach >= 100 else f"{reach:.3g}"
        sentence = (
            f"At {self.setting} {format_size(size)} expect about {format_bytes(middle)} ({format_bytes(low)} to "
            f"{format_bytes(high)}). That is {times} times the {_UNITS[self.setting]} of the largest reading, "
            f"{format_size(largest)}{': far beyond the readings, so this is a rough guess' * (reach > _FAR)}."
        )
        return Extrapolation(size, format_size(size), middle, low, high, reach, sentence, self._notes(reach, high))

    def towards(self, size: Size | str, count: int = 12) -> list[Extrapolation]:
        """Points for a chart, over the readings and on to `size`. Those that the model can't run at are left out."""
        target = _size(self.setting, size)
        ends = [target, *(each for each, _ in self.readings)]
        grid = Grid(self.setting, target, USUAL_STRIDE if isinstance(target, tuple) else 1)
        first, last = min(map(grid.index_of, ends)), max(map(grid.index_of, ends))
        between = (grid.size_at(max(1, first + (last - first) * step // count)) for step in range(1, count))
        points = []
        for each in sorted({*ends, *between}, key=amount_of):
            with suppress(Error):
                points.append(self.at(each))
        return points

    @property
    def _one_size(self) -> bool:
        return len({self._growth(size) for size, _ in self.readings}) == 1

    def _line(self, growth: Growth, size: Size, tilt: float) -> int:
        """The least-squares line, with the readings on its right raised by `tilt` and those on its left lowered."""
        xs = [growth(each) for each, _ in self.readings]
        centre = sum(xs) / len(xs)
        ys = [held * (1 + (tilt if x >= centre else -tilt)) for x, (_, held) in zip(xs, self.readings, strict=True)]
        if len(set(xs)) == 1:
            return round(sum(ys) / len(ys) * growth(size) / centre)
        slope = max(0.0, linear_regression(xs, ys).slope)
        return max(0, round(sum(ys) / len(ys) + slope * (growth(size) - centre)))

    def _notes(self, reach: float, high_bytes: int) -> tuple[Note, ...]:
        basis = f"the simulation of {self._model_name}" if self._model_name else f"the number of {_UNITS[self.setting]}"
        if self._one_size:
            notes = [Note(f"One size can't tell what is fixed from what grows, so all is scaled with {basis}.", True)]
        else:
            notes = [Note(f"The readings set a fixed part, and a part that grows with {basis}.")]
        notes[:0] = self._about_the_readings
        notes.append(Note(f"The range allows each reading to be {READING_ERROR:.0%} off.", guess=True))
        if reach > _FAR:
            notes.append(Note("A reading nearer to that size would narrow the range.", guess=True))
        if not self._one_size and self.readings[-1][1] <= self.readings[0][1]:
            text = (
                "The readings don't grow. TensorFlow and JAX take most of the card whatever they need: turn that off."
            )
            notes.append(Note(text, guess=True))
        enough = next((card for card in by_size(cards()) if card.usable_bytes >= high_bytes), None)
        holder = enough and f"The smallest card that holds the upper end is the {enough.name}."
        return *notes, Note(holder or "No card holds the upper end.")


def anchor(
    readings: Sequence[Reading],
    setting: str,
    model: Model | None = None,
    scenario: Scenario | None = None,
    beside: Beside = (),
) -> Curve:
    """With a model, its simulation gives the curve's shape. Without, it is a line in samples, pixels or tokens."""
    if setting not in SIZE_NAMES:
        raise Error(f"Readings can be taken over {', '.join(SIZE_NAMES)}, not over {setting!r}.")
    if not readings:
        raise Error("There are no readings. Give at least one size with the memory that it took; two are better.")
    own, notes = _own(setting, readings)
    if model is None:
        return Curve(setting, own, amount_of, None, notes)
    require_size(model, setting)

    @cache
    def simulated(size: Size) -> float:
        result = estimate_beside(model, with_setting(scenario or Scenario(), setting, size), beside)
        return result.process_bytes - result.parts["slack"]  # the readings bring their own allocator's

    return Curve(setting, own, simulated, model.name, notes)


def _own(setting: str, readings: Sequence[Reading]) -> tuple[tuple[tuple[Size, int], ...], tuple[Note, ...]]:
    """The job's own bytes at each size, the smallest size first; and what had to be assumed for them."""
    held = [_held_before(reading) for reading in readings]
    usual = min((each for each in held if each is not None), default=0)
    own, notes = [], []
    for reading, given in zip(readings, held, strict=True):
        size, before = _size(setting, reading.size), usual if given is None else given
        name = f"The reading at {setting} {format_size(size)}"
        if not str(reading.peak_bytes or "").strip():
            raise Error(f"{name} has no peak. Give what nvidia-smi showed, or leave that reading out.")
        if (peak := bytes_from(reading.peak_bytes, "A peak")) <= before:
            raise Error(f"{name}, {format_bytes(peak)}, must be above the {format_bytes(before)} held before it.")
        if given is None and before:
            taken = f"so it is taken to be {format_bytes(before)}, as in another. Give 0 if the card was empty"
            notes.append(Note(f"{name} does not say what the card held before, {taken}.", guess=True))
        own.append((size, peak - before))
    own.sort(key=lambda pair: amount_of(pair[0]))
    for (smaller, more), (larger, less) in combinations(own, 2):
        if amount_of(smaller) < amount_of(larger) and less < (1 - READING_ERROR) * more:
            raise Error(
                f"The readings fall, from {format_bytes(more)} at {setting} {format_size(smaller)} to "
                f"{format_bytes(less)} at {format_size(larger)}, so they can't be carried further. See that each is "
                "the peak of the same job, in a new process, or leave one out."
            )
    return tuple(own), tuple(notes)


def _held_before(reading: Reading) -> int | None:
    if not reading.before_bytes:
        return None
    return 0 if str(reading.before_bytes).strip() == "0" else bytes_from(reading.before_bytes, "A reading")


def _size(setting: str, typed: Size | str) -> Size:
    size: Size | None = getattr(with_setting(Scenario(), setting, typed), setting)
    if not size:
        raise Error(f"A reading needs its {setting} size, above zero.")
    return size
