"""One job on every card."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

from calc.advice.estimator import Beside, Estimator, Progress, capacity_of, no_progress, with_progress
from calc.advice.searches.limits import fitting, search_on
from calc.advice.searches.sizes import adjustable_sizes, grid_for
from calc.core.errors import Error
from calc.core.units import format_bytes
from calc.devices import Card, cards, has_bf16
from calc.engine.result import Estimate, Verdict
from calc.network.grid import Grid
from calc.network.model import Model
from calc.scenario import Scenario

TOLERANCE = 0.02  # the last few samples of a large batch cost half of the search, and the allocator's luck decides them

_SMALLER = 0.95  # of another card's memory: cards that are sold as one size differ by less
_SIMILAR = 0.1  # of the room: between such cards the batch is in proportion to it, whatever the weights take
_FAR_APART = 1.2  # times the room: two answers that are closer give no slope


@dataclass(frozen=True)
class CardRow:
    card: Card | None  # None stands for a budget
    capacity_bytes: int
    process_bytes: int | None = None
    verdict: Verdict | None = None
    largest_batch: int | None = None  # it fits, and is within about TOLERANCE of where the job stops fitting
    problem: str | None = None  # why the job can't run there at all
    step_seconds: float | None = None  # where it fits
    least_bytes: int | None = None  # of a reading: the process with its cache released
    tokens_per_second: float | None = None  # that a server writes for one request, where it starts


@dataclass(frozen=True)
class CardComparison:
    rows: tuple[CardRow, ...]  # the smallest card first

    def fastest_first(self) -> "CardComparison":
        return CardComparison(tuple(sorted(self.rows, key=lambda row: row.step_seconds or inf)))

    @property
    def smallest(self) -> Card | None:
        """The smallest on which the job fits, or failing that the smallest on which it is tight."""
        return _smallest(self.rows, Verdict.FITS) or _smallest(self.rows, Verdict.TIGHT)

    @property
    def sentence(self) -> str:
        fits, tight = _smallest(self.rows, Verdict.FITS), _smallest(self.rows, Verdict.TIGHT)
        if fits and tight and tight.total_bytes < _SMALLER * fits.total_bytes:
            return f"The smallest card that fits is the {_named(fits)}; the {_named(tight)} is tight."
        if fits:
            return f"The smallest card that fits is the {_named(fits)}."
        if tight:
            return f"No card fits it with room to spare; the {_named(tight)} is tight."
        return "No single card in the catalogue fits it."


def compare_cards(
    model: Model,
    scenario: Scenario,
    beside: Beside = (),
    batches: bool = True,
    progress: Progress = no_progress,
    among: Sequence[Card] = (),
) -> CardComparison:
    """Each card is taken whole, whatever the scenario's budget. `batches=False` leaves out the searches.

    Without `among`, it takes every card that is known.
    """
    estimator = Estimator(model, beside)
    own = estimator(scenario)
    grid = grid_for(model, scenario, "batch") if batches and "batch" in adjustable_sizes(model, scenario) else None
    searches = _BatchSearches(grid, estimator) if grid else None
    rows: list[CardRow] = []
    for card in with_progress(by_size(among or cards(scenario.calibration)), progress):
        try:
            result = estimator.for_verdict(on_card := _on(card, scenario))
        except Error as error:
            rows.append(CardRow(card, card.usable_bytes, problem=str(error)))
            continue
        batch = searches.largest(on_card, result, exactly=card == own.card) if searches else None
        seconds = result.step_seconds if result.fits else None
        row = CardRow(card, card.usable_bytes, result.needed_bytes, result.verdict, batch, step_seconds=seconds)
        rows.append(replace(row, tokens_per_second=result.server.tokens_per_second) if result.server else row)
    return CardComparison(tuple(rows))


def smallest_cards(model: Model, scenario: Scenario, beside: Beside = ()) -> CardComparison:
    """Only what its `sentence` needs: the verdicts, up to the first card that fits."""
    estimator, rows = Estimator(model, beside), list[CardRow]()
    for card in by_size(cards(scenario.calibration)):
        with suppress(Error):
            rows.append(CardRow(card, card.usable_bytes, verdict=estimator.verdict(_on(card, scenario))))
            if rows[-1].verdict == Verdict.FITS:
                break
    return CardComparison(tuple(rows))


class _BatchSearches:
    """Cards come in order of size, and each search starts where the earlier answers point."""

    def __init__(self, grid: Grid, estimator: Estimator) -> None:
        self._grid, self._estimator = grid, estimator
        self._answers: list[tuple[int, int]] = []  # (bytes left after the context, largest batch)
        self._refused_bytes = 0  # the live tensors of the batch just above the last answer

    def largest(self, scenario: Scenario, result: Estimate, exactly: bool) -> int:
        if result.server:
            return result.server.requests
        room = max(1, capacity_of(result) - result.parts["context"])
        guess = None if exactly else self._expected(room)
        search = search_on(self._grid, self._estimator, scenario, 0 if exactly else TOLERANCE, probing=bool(guess))
        known = {self._grid.index_of(self._grid.base): fitting(result)}
        if guess and self._is_like_the_last(room, guess):
            search.high = guess + 1
            return search.run_from(guess, known)
        batch = search.run_from(guess, known) if guess else search.run()
        refused = search.trials.get(search.high)
        self._answers.append((room, batch))
        self._refused_bytes = (
            round(refused.least_load * capacity_of(result)) - result.parts["context"] if refused else 0
        )
        return batch

    def _is_like_the_last(self, room: int, guess: int) -> bool:
        """Then the last search has already shown what is too large, and this card only has to confirm the guess."""
        last_room, last = self._answers[-1]
        if guess * TOLERANCE < 1:
            return guess == last and room < self._refused_bytes
        return abs(room - last_room) <= 2 * TOLERANCE * room

    def _expected(self, room: int) -> int | None:
        if not self._answers:
            return None
        last_room, last = self._answers[-1]
        similar = abs(room - last_room) <= _SIMILAR * room
        if similar and not last:
            return 1
        first_room, first = next((answer for answer in self._answers if answer[1]), (0, 0))
        if last_room < _FAR_APART * first_room or not last:
            return last * room // last_room if similar else None
        return max(1, round(last + (room - last_room) * (last - first) / (last_room - first_room)))


def by_size(every_card: Iterable[Card]) -> list[Card]:
    return sorted(every_card, key=lambda card: (card.usable_bytes, card.name))


def _on(card: Card, scenario: Scenario) -> Scenario:
    if (scenario.precision or "").endswith("bf16") and not has_bf16(card):
        raise Error("no bf16")
    return replace(scenario, gpu=card.id, budget=None, occupied=0)


def _smallest(rows: Sequence[CardRow], verdict: Verdict) -> Card | None:
    return next(iter(by_size(row.card for row in rows if row.card and row.verdict == verdict)), None)


def _named(card: Card) -> str:
    return f"{card.name} ({format_bytes(card.total_bytes)})"
