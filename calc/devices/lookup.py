"""From what the user typed to a card and its correction, given the profiles that are stored."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from calc.devices.card import HOST, Card
from calc.devices.catalogue import catalogue, host
from calc.devices.correction import Correction
from calc.devices.defaults import default_correction
from calc.devices.names import choose, matches, spelling
from calc.devices.store import Stored, stored
from calc.errors import Error
from calc.notes import Note
from calc.scenario import Scenario
from calc.units import GIB

if TYPE_CHECKING:
    from calc.devices.profile import Profile

_SAME_MEMORY = 0.1  # error correction and drivers move a card's total by less; another model of it, by more


def cards() -> tuple[Card, ...]:
    """Every GPU that is known: the catalogue's, then any other that has been calibrated."""
    return tuple(card for card in _profiles_by_card(stored()) if card.id != HOST)


def find_card(typed: str) -> Card:
    """The card that a name means, however it is spelt. `cpu` is this machine's memory."""
    return _find_card(typed, stored())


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
def _find_card(typed: str, store: Stored) -> Card:
    by_card = _profiles_by_card(store)
    if spelling(typed) == HOST:
        return next((card for card in by_card if card.id == HOST), None) or host()
    by_nvml_name = [
        card
        for card, profiles in by_card.items()
        if card.id != HOST and any(spelling(typed) == spelling(profile.device.name) for profile in profiles)
    ]
    try:
        return by_nvml_name[0] if len(by_nvml_name) == 1 else choose(typed, by_nvml_name or cards())
    except Error:
        if problem := next((problem for problem in store.problems if problem.concerns(typed)), None):
            raise Error(problem.text) from None
        raise


@lru_cache(4)
def _profiles_by_card(store: Stored) -> Mapping[Card, list[Profile]]:
    """Each card with its profiles, the best first. A catalogue card that was measured takes the measured figures."""
    known = {card.id: card for card in catalogue()}
    profiles: dict[str, list[Profile]] = {}
    for profile in sorted(store.profiles, key=lambda profile: profile.device.uuid != platform.node()):
        card = host() if profile.device.kind == "cpu" else _identified(profile.device.card(), known)
        if card.id not in profiles:
            known[card.id] = card
        if profile.used and not known[card.id].calibrated:
            known[card.id] = replace(card, calibrated=profile.measured.date())
        profiles.setdefault(card.id, []).append(profile)
    return {card: profiles.get(card.id, []) for card in known.values()}


def _identified(measured: Card, known: Mapping[str, Card]) -> Card:
    """Under the catalogue's id where it has that card, and else under NVML's name."""

    def same_memory(card: Card) -> bool:
        return abs(measured.total_bytes / card.total_bytes - 1) < _SAME_MEMORY

    listed = [card for card in matches(measured.name, catalogue()) if same_memory(card)]
    if len(listed) == 1:
        return replace(measured, id=listed[0].id, name=listed[0].name)
    if measured.id in known and not same_memory(known[measured.id]):
        name = f"{measured.name} {round(measured.total_bytes / GIB)}GB"
        return replace(measured, id=name, name=name)
    return measured


@lru_cache(1024)
def _best_correction(card: Card, allocator: str, mode: str, store: Stored) -> Correction:
    profiles = _profiles_by_card(store).get(card, [])
    own = [profile for profile in profiles if profile.allocator == allocator and mode in profile.modes]
    if profile := next((profile for profile in own if profile.used), None):
        return _calibrated(profile, card, mode)
    reasons = [problem.text for problem in store.problems if _is_about(problem.path.name, card)]
    if own:
        reasons.append(f"The calibration of {card.name} was no better than the shipped default, so it is not used.")
    elif profiles:
        measured = ", ".join(sorted({profile.allocator for profile in profiles}))
        reasons.append(f"{card.name} is calibrated for {measured}, but not for this job, so the default is used.")
    default = default_correction(card, allocator, mode)
    return replace(default, notes=(*default.notes, *map(Note, reasons)))


def _is_about(file_name: str, card: Card) -> bool:
    return bool(matches(file_name.partition(".")[0], [card]))


def _calibrated(profile: Profile, card: Card, mode: str) -> Correction:
    terms = profile.modes[mode]
    borrowed = card.id == HOST and profile.device.uuid != platform.node()
    return Correction(
        f"calibrated on {profile.measured.date()} ({profile.device.name}, {profile.allocator})",
        card.usable_bytes,
        terms.context_bytes,
        terms.factor,
        profile.workspaces,
        terms.below,
        terms.above,
        notes=(Note(f"Host memory was calibrated on another machine, {profile.device.uuid}.", guess=True),) * borrowed,
        on_host=card.id == HOST,
    )
