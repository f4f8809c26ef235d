"""A card that is known only by the size on its box."""

from collections.abc import Sequence
from dataclasses import replace

from calc.core.units import GIB
from calc.devices.card import Card

_LEAST_SHOWN = 0.92  # of the size on its box: a "16 GB" T4 shows 15 GiB, since error correction takes the rest


def is_sold_as(card: Card, size: int) -> bool:
    return size == card.total_bytes or (size % GIB == 0 and _LEAST_SHOWN <= card.total_bytes / size <= 1)


def card_of_size(size: int, cards: Sequence[Card]) -> Card:
    """It offers as little as the worst of those that are sold with that much, and is of their middle generation.

    Where none is, its driver keeps as much as on the worst of those that are nearest in size.
    """
    nearest = min(abs(card.total_bytes - size) for card in cards)
    sold = [card for card in cards if is_sold_as(card, size)]
    alike = sold or [card for card in cards if abs(card.total_bytes - size) < nearest + GIB]
    kept = max((size if sold else card.total_bytes) - card.usable_bytes for card in alike)
    return replace(
        sorted(alike, key=lambda card: card.compute_capability)[len(alike) // 2],
        id=f"{size / GIB:g}GB",
        name=f"{size / GIB:g} GB card",
        total_bytes=size,
        usable_bytes=max(0, size - kept),
        calibrated=None,
        guessed=("usable_bytes", "compute_capability", "multiprocessors"),
    )
