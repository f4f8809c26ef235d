"""From what the user typed to a card and its correction."""

from functools import lru_cache

from calc.devices.card import HOST, Card
from calc.devices.catalogue import catalogue, host
from calc.devices.correction import Correction
from calc.devices.defaults import default_correction
from calc.devices.names import choose, spelling
from calc.scenario import Scenario


def cards() -> tuple[Card, ...]:
    """Every GPU that is known: the catalogue's, then any other that has been calibrated."""
    return catalogue()


@lru_cache(256)
def find_card(typed: str) -> Card:
    """The card that a name means, however it is spelt. `cpu` is this machine's memory."""
    return host() if spelling(typed) == HOST else choose(typed, cards())


def correction_for(scenario: Scenario, card: Card | None) -> Correction:
    if scenario.calibration == "none":
        return Correction("none", card.usable_bytes if card else None, on_host=bool(card and card.id == HOST))
    return default_correction(card, scenario.allocator or "pytorch", scenario.training)
