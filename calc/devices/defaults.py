"""The correction for a device that nobody has calibrated."""

from calc.devices.card import HOST, Card
from calc.devices.correction import Correction, Margin
from calc.notes import Note
from calc.units import MIB


def default_correction(card: Card | None, allocator: str, mode: str) -> Correction:
    if card and card.id == HOST:
        note = Note("Host memory is a guess until `calibrate --gpu cpu` has measured this machine.", guess=True)
        return Correction("default for host memory", card.usable_bytes, 600 * MIB, 1.3, notes=(note,), on_host=True)
    context = (90 + 3 * (card.multiprocessors if card else 100)) * MIB
    capacity = card.usable_bytes if card else None
    return Correction("shipped default", capacity, context, above=Margin(150 * MIB, 0.05, 1.0))


def unseen_model_margin(allocator: str, mode: str) -> float:
    return 0.02
