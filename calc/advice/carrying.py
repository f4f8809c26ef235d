"""What PyTorch reported on one card, explained and carried over to the others."""

from dataclasses import dataclass

from calc.advice.cards import CardComparison, CardRow, by_size
from calc.advice.job import bytes_from
from calc.devices import HOST, Card, cards, correction_for, find_card
from calc.errors import Error
from calc.notes import Note
from calc.scenario import Scenario
from calc.units import format_bytes


@dataclass(frozen=True)
class CarriedReading(CardComparison):
    allocated_bytes: int
    reserved_bytes: int
    process_bytes: int  # on the card that the reading is from
    notes: tuple[Note, ...]

    @property
    def sentence(self) -> str:
        budget = next((row for row in self.rows if row.card is None), None)
        if budget is None or budget.process_bytes is None:
            return super().sentence
        room, need = format_bytes(budget.capacity_bytes), format_bytes(budget.process_bytes)
        answer = {"fits": "is enough", "tight": "is tight"}.get(budget.verdict or "", "is not enough")
        return f"{room} {answer}: the whole process takes about {need}."


def carry_over(
    allocated: int | str, reserved: int | str, measured_on: str | None = None, budget: int | str | None = None
) -> CarriedReading:
    """From `max_memory_allocated()` and `max_memory_reserved()`. A budget gets the first row, without a card."""
    allocated, reserved = bytes_from(allocated, "allocated"), bytes_from(reserved, "reserved")
    notes = []
    if reserved < allocated:
        notes.append(Note("Cached is less than allocated, so it is taken to be the unused part only.", guess=True))
        reserved += allocated
    source = find_card(measured_on) if measured_on else None
    if source and source.id == HOST:
        raise Error("Allocated and reserved are a GPU's figures. Name the card that they were read on, like t4.")
    rows = [_row(card, card.usable_bytes, allocated, reserved, card) for card in by_size(cards())]
    if budget is not None:
        rows.insert(0, _row(None, bytes_from(budget, "budget"), allocated, reserved, source))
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
    return CarriedReading(tuple(rows), allocated, reserved, context + reserved, tuple(notes))


def _row(card: Card | None, capacity: int, allocated: int, reserved: int, like: Card | None) -> CardRow:
    """Between the two figures it depends on how much of the cache can be released, which a reading doesn't tell."""
    correction = correction_for(Scenario(allocator="pytorch"), like)
    process = correction.context_bytes + reserved  # it was measured, so it takes no factor
    _, high = correction.range(process, reserved, ())
    needed = correction.context_bytes + allocated
    return CardRow(
        card, capacity, process, "fits" if high <= capacity else "tight" if needed <= capacity else "does not fit"
    )
