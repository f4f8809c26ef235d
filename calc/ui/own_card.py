"""A fresh page starts on this machine's card."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from calc.core.errors import Error
from calc.core.units import GIB, MIB
from calc.devices import LocalCard, find_card
from calc.ui import controls
from calc.ui.state import Settings

# Settings that stand in for `gpu` and `budget` until one is chosen.
STARTING_CARD, STARTING_BUDGET = "starting_gpu", "starting_budget"
USUAL_CARD = "t4"

# An entry's memory over the card's own. A larger entry would say "fits" of jobs that crash here.
_LEAST_SHARE, _MOST_SHARE = 0.9, 1.01


def settings_for(local: LocalCard) -> Settings:
    """The entry with its name and its memory, since one name is sold in several sizes. Without one, a budget."""
    for name in (local.name, f"{local.name} {round(local.total_bytes / GIB)}GB"):
        with suppress(Error):
            card = find_card(name)
            if _LEAST_SHARE * local.total_bytes <= card.total_bytes <= _MOST_SHARE * local.total_bytes:
                return {STARTING_CARD: card.id}
    usable = local.free_bytes + local.used_bytes  # without the driver's own share
    return {STARTING_BUDGET: controls.BUDGET.write(usable // MIB * MIB)}


def starting_values(settings: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Nobody chose these, so the budget gives way to any card, and the card to a budget that it could not hold."""
    if STARTING_BUDGET in settings and "gpu" not in chosen:
        with suppress(Error):  # a link may have been edited
            return {"gpu": None, "budget": controls.BUDGET.read(settings[STARTING_BUDGET])}
    card = find_card(USUAL_CARD)
    with suppress(Error):  # a link from another machine may name a card that only its profiles know
        card = find_card(settings.get(STARTING_CARD, card.id))
    return {"gpu": None if chosen.get("budget", 0) > card.usable_bytes else card.id}
