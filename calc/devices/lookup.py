"""From what the user typed to a card and its correction, given the profiles that are stored."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from calc.core.errors import Error
from calc.core.notes import Note
from calc.core.units import GIB
from calc.devices.card import HOST, Card
from calc.devices.catalogue import catalogue, host
from calc.devices.correction import Correction
from calc.devices.defaults import default_correction
from calc.devices.names import choose, matches, only, spelling
from calc.devices.profiles.store import StoredProfiles, stored
from calc.scenario import Scenario

if TYPE_CHECKING:
    from calc.devices.profiles.profile import Profile

_SAME_MEMORY = 0.1  # error correction and drivers move a card's total by less; another model of it, by more


def cards(calibration: str = "auto") -> tuple[Card, ...]:
    """Every GPU that is known: the catalogue's, then any other that has been calibrated. Only `auto` reads profiles."""
    return _gpus(stored()) if calibration == "auto" else catalogue()


def find_card(typed: str, calibration: str = "auto") -> Card:
    """The card that a name means, however it is spelt. `cpu` is this machine's memory.

    Only under `auto` does a profile stand in for a card that the catalogue has.
    """
    return _find_card(typed, calibration == "auto", stored())


def card_of(profile: Profile) -> Card | None:
    """The card that a stored profile describes."""
    return next((card for card, profiles in _profiles_by_card(stored()).items() if profile in profiles), None)


def as_listed(card: Card) -> Card:
    """The catalogue's entry for a card that was found in a machine. Without one, that card."""
    found = host() if card.id == HOST else _identified(card, [])
    return next((each for each in catalogue() if each.id == found.id), found)


def profile_for(card: Card, allocator: str) -> Profile | None:
    """The profile that estimates use for a card that was found in a machine."""
    for profiles in _profiles_by_card(stored()).values():
        measured = [profile.device.card() for profile in profiles]
        if any(each.name == card.name and (card.id == HOST or _same_memory(each, card)) for each in measured):
            return next((each for each in profiles if each.allocator == allocator and each.used), None)
    return None


def correction_for(scenario: Scenario, card: Card | None) -> Correction:
    allocator = scenario.allocator or "pytorch"
    if scenario.calibration == "none":
        return Correction("none", card.usable_bytes if card else None, on_host=bool(card and card.id == HOST))
    if scenario.calibration == "default" or card is None:
        return default_correction(card, allocator, scenario.mode)
    return _best_correction(card, allocator, scenario.mode, stored())


def calibration_command(card: Card | None = None) -> str:
    """What to run, on the machine that has the card, to calibrate it."""
    return f"calibrate --gpu {HOST if card and card.id == HOST else 'all'}"


@lru_cache(256)
def _find_card(typed: str, measured: bool, store: StoredProfiles) -> Card:
    if spelling(typed) == HOST:
        return next((card for card in _profiles_by_card(store) if card.id == HOST and measured), None) or host()
    if not measured and (listed := matches(typed, catalogue())):
        own = _one_of_that_name(typed, store) if len(listed) > 1 else None  # its profile tells which size is meant
        return as_listed(own) if own else only(typed, listed, catalogue())
    try:
        return _one_of_that_name(typed, store) or choose(typed, _gpus(store))
    except Error:
        reasons = [problem.text for problem in store.problems if problem.concerns(typed)]
        reasons += [_unused(each) for each in _implausible(store) if matches(typed, [each.device.card()])]
        if reasons and not matches(typed, _gpus(store)):
            raise Error(reasons[0]) from None
        raise


def _one_of_that_name(typed: str, store: StoredProfiles) -> Card | None:
    """A calibrated card by nvidia-smi's name, brand and all: without its brand, that may be another card's id."""
    words = typed.casefold().split()
    named = [
        card
        for card, profiles in _profiles_by_card(store).items()
        if card.id != HOST and any(profile.device.name.casefold().split() == words for profile in profiles)
    ]
    return only(typed, named) if named else None


def _gpus(store: StoredProfiles) -> tuple[Card, ...]:
    return tuple(card for card in _profiles_by_card(store) if card.id != HOST)


def _implausible(store: StoredProfiles) -> list[Profile]:
    return [profile for profile in store.profiles if profile.implausibility]


@lru_cache(4)
def _profiles_by_card(store: StoredProfiles) -> Mapping[Card, list[Profile]]:
    """Each card with its profiles, the best first. A catalogue card that was measured takes the measured figures."""
    plausible = [profile for profile in store.profiles if not profile.implausibility]
    measured = [profile.device.card() for profile in plausible]
    known = {card.id: card for card in catalogue()}
    profiles: dict[str, list[Profile]] = {}
    for profile in sorted(plausible, key=lambda profile: profile.device.uuid != platform.node()):
        card = host() if profile.device.kind == "cpu" else _identified(profile.device.card(), measured)
        if card.id not in profiles:
            known[card.id] = card
        if profile.used and not known[card.id].calibrated:
            known[card.id] = replace(card, calibrated=profile.measured.date())
        profiles.setdefault(card.id, []).append(profile)
    return {card: profiles.get(card.id, []) for card in known.values()}


def _identified(card: Card, measured: Sequence[Card]) -> Card:
    """Under the catalogue's id where it has that card, and else under NVML's name, with its size if it has several."""
    namesakes = matches(card.name, catalogue())
    listed = [each for each in namesakes if _same_memory(card, each)]
    if len(listed) == 1:
        return replace(card, id=listed[0].id, name=listed[0].name)
    namesakes += [each for each in measured if each.name == card.name]
    if all(_same_memory(card, each) for each in namesakes):
        return card
    largest = max(each.total_bytes for each in [card, *namesakes] if _same_memory(card, each))
    name = f"{card.name} {round(largest / GIB)}GB"
    return replace(card, id=name, name=name)


def _same_memory(one: Card, other: Card) -> bool:
    return abs(one.total_bytes / other.total_bytes - 1) < _SAME_MEMORY


@lru_cache(1024)
def _best_correction(card: Card, allocator: str, mode: str, store: StoredProfiles) -> Correction:
    profiles = _profiles_by_card(store).get(card, [])
    own = [profile for profile in profiles if profile.allocator == allocator and mode in profile.modes]
    rates = next((profile.rates for profile in profiles if profile.rates), None)  # whatever its fit of memory is worth
    if profile := next((profile for profile in own if profile.used), None):
        from calc.devices.profiles.calibrated import calibrated  # pydantic, which only stored profiles need

        return replace(calibrated(profile, card, mode), rates=rates)
    reasons = [problem.text for problem in store.problems if matches(problem.path.name.partition(".")[0], [card])]
    reasons += [_unused(each) for each in _implausible(store) if matches(each.device.name, [card])][:1]
    if own:
        reasons.append(_unused(own[0]))
    elif profiles:
        measured = ", ".join(sorted({profile.allocator for profile in profiles}))
        reasons.append(f"{card.name} is calibrated for {measured}, but not for this job, so the default is used.")
    default = default_correction(card, allocator, mode)
    return replace(default, notes=(*default.notes, *map(Note, reasons)), rates=rates)


def _unused(profile: Profile) -> str:
    remedy = " Calibrate it again." if profile.implausibility else ""
    return f"The calibration of {profile.device.name} is not used, because {profile.why_unused}.{remedy}"
