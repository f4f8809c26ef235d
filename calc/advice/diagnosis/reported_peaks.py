"""What PyTorch reported on one card, explained and carried over to the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from calc.advice.estimator import bytes_from
from calc.advice.searches.cards import CardComparison, CardRow, by_size
from calc.core.errors import Error
from calc.core.notes import Note
from calc.core.units import format_apart, format_bytes
from calc.devices import HOST, Card, cards, correction_for, find_card
from calc.devices.sizes import card_of_size, is_sold_as
from calc.engine.result import Verdict
from calc.scenario import Scenario

_ENOUGH = {Verdict.FITS: "is enough", Verdict.TIGHT: "is tight", Verdict.DOES_NOT_FIT: "is not enough"}


@dataclass(frozen=True)
class CarriedReading(CardComparison):
    allocated_bytes: int
    reserved_bytes: int
    process_bytes: int  # on the card that the reading is from
    notes: tuple[Note, ...]
    asked_bytes: int | None = None  # the size of card that was asked about

    @property
    def sentence(self) -> str:
        budget = next((row for row in self.rows if row.card is None), None)
        if budget is None or budget.process_bytes is None:
            return super().sentence
        answer = _ENOUGH[budget.verdict or Verdict.DOES_NOT_FIT]
        least, process, capacity = format_apart(budget.least_bytes or 0, budget.process_bytes, budget.capacity_bytes)
        need = f"the whole process takes about {process}"
        if budget.process_bytes > budget.capacity_bytes and least != process:
            need = f"it needs at least {least}, if the cache is released. With the cache {need}"
        asked = format_bytes(self.asked_bytes or 0)
        return f"{asked} {answer}: {need}, and a card of that size may offer only {capacity}."


def carry_over(
    allocated: int | str, reserved: int | str, measured_on: str | None = None, budget: int | str | None = None
) -> CarriedReading:
    """From `max_memory_allocated()` and `max_memory_reserved()`.

    `budget` is the size of some other card, as on its box. It gets the first row, without a card.
    """
    allocated, reserved = bytes_from(allocated, "allocated"), bytes_from(reserved, "reserved")
    notes = []
    if reserved < allocated:
        notes.append(Note("Cached is less than allocated, so it is taken to be the unused part only.", guess=True))
        reserved += allocated
    source = find_card(measured_on) if measured_on else None
    if source and source.id == HOST:
        raise Error("Allocated and reserved are a GPU's figures. Name the card that they were read on, like t4.")
    rows = [_row(card, card.usable_bytes, allocated, reserved, card) for card in by_size(cards())]
    asked = None if budget is None else bytes_from(budget, "budget")
    if asked == 0:
        raise Error("A card can't have no memory. Give the size on its box, like 8 GB.")
    if asked is not None:
        sold = [row for row in rows if row.card and is_sold_as(row.card, asked)]
        unlisted = _row(None, card_of_size(asked, cards()).usable_bytes, allocated, reserved, source)
        rows.insert(0, _worst(sold or [unlisted]))
        notes += _on_the_size(asked, sold)
    context = correction_for(Scenario(allocator="pytorch"), source).context_bytes
    notes += [
        Note(f"Allocated, {format_bytes(allocated)}, is the live tensors: no card can do with less."),
        Note(
            f"Reserved, once called cached, is {format_bytes(reserved)}. It includes the allocated memory; the rest is "
            "kept for reuse, and PyTorch gives back what it can of it before it fails."
        ),
        Note(
            f"nvidia-smi shows about {format_bytes(context + reserved)}: the reserved memory and a CUDA context of "
            f"about {format_bytes(context)}, which PyTorch doesn't count.",
            guess=not (source and source.calibrated),
        ),
        Note("Tensors take the same on every card. The context and the libraries' workspaces differ a little."),
        Note("This holds for peaks: read max_memory_allocated() and max_memory_reserved() after the largest input."),
    ]
    return CarriedReading(tuple(rows), allocated, reserved, context + reserved, tuple(notes), asked)


def _worst(rows: Sequence[CardRow]) -> CardRow:
    """One row for all the cards of a size. Where they disagree, it is tight."""
    verdicts = {row.verdict for row in rows}
    worst = min(rows, key=lambda row: row.capacity_bytes - (row.process_bytes or 0))
    return replace(worst, card=None, verdict=verdicts.pop() if len(verdicts) == 1 else Verdict.TIGHT)


def _on_the_size(size: int, sold: Sequence[CardRow]) -> list[Note]:
    if not sold:
        return [Note(f"No known card has {format_bytes(size)}, so its driver's share is the nearest cards'.", True)]
    too_small = [row.card.name for row in sold if row.card and row.verdict == Verdict.DOES_NOT_FIT]
    if 0 < len(too_small) < len(sold):
        return [Note(f"It depends on the card: it does not fit the {' or the '.join(too_small)}.")]
    return []


def _row(card: Card | None, capacity: int, allocated: int, reserved: int, like: Card | None) -> CardRow:
    """Between the two figures it depends on how much of the cache can be released, which a reading doesn't tell."""
    correction = correction_for(Scenario(allocator="pytorch"), like)
    process = correction.context_bytes + reserved  # it was measured, so it takes no factor
    high = process + correction.above.bytes_for(reserved, 0)
    needed = correction.context_bytes + allocated
    verdict = Verdict.of(needed <= capacity, high <= capacity)
    return CardRow(card, capacity, process, verdict, least_bytes=needed)
