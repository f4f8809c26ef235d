"""Tells our measuring child from everybody else on a card, and reads its memory.

It counts processes instead of recognising them, because in a container NVML's process ids are not ours.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from calc.core.units import GIB, MIB, format_bytes
from calc.devices.nvml import Holder, LocalCard, read_card

# The most utilisation, in percent, and the largest share of its memory that a card without a job shows. A job that NVML
# doesn't list shows only by these. A desktop is no job, but with a browser and a video it takes much of both.
_IDLE, _IDLE_WITH_DESKTOP = (10, 0.5), (30, 0.75)
_STEADY_BYTES = 8 * MIB  # a card that has moved by no more has spoilt no reading
_UNLISTED_JOB_BYTES = GIB // 2  # a guess: about a job's context, and more than a desktop usually gains
_SETTLING_SECONDS = 2  # utilisation is an average over up to a second, and a child's memory takes a moment to return


class Busy(Exception):
    """Somebody else needs the card. The message says how we know."""


class Reading(NamedTuple):
    bytes: int
    source: str


def activity(card: LocalCard) -> str | None:
    """What shows that the card is in use, if anything does."""
    if card.holders:
        return f"process {card.holders[0].pid} is using it"
    percent, share = _IDLE_WITH_DESKTOP if card.has_desktop else _IDLE
    if (card.utilisation or 0) > percent:
        return f"it is {card.utilisation}% busy"
    if card.used_bytes > share * card.total_bytes:
        return f"other programs hold {format_bytes(card.used_bytes)} of it"
    return None


class Watch:
    """Watches one card from when it was found idle. With `sharing`, it stays beside whatever runs there."""

    def __init__(self, uuid: str, sharing: bool = False, read: Callable[[str], LocalCard] = read_card) -> None:
        self._read = partial(read, uuid)
        self._sharing = sharing
        self._first = self._before = self._settled(lambda card: sharing or not activity(card))
        if not sharing and (reason := activity(self._first)):
            raise Busy(reason)
        self.free_bytes, self.used_bytes = self._first.free_bytes, self._first.used_bytes

    def idle_again(self, within_seconds: float) -> bool:
        return not activity(self._settled(lambda card: not activity(card), within_seconds))

    def before_child(self) -> None:
        self._before = self._read()
        self._give_way(self._before, ours=0)

    def during_child(self) -> None:
        self._give_way(self._read(), ours=1)

    def reading(self) -> Reading:
        """The child's memory. Its own figure serves where there is one, and else what the card has gained."""
        card = self._read()
        self._give_way(card, ours=1)
        match _newcomers(self._before, card):
            case [Holder(_, int(size))]:
                return Reading(size, "process")
        return Reading(card.used_bytes - self._before.used_bytes, "device difference")

    def after_child(self, reading: Reading | None) -> bool:
        """Whether the reading can be trusted: the card has to be as the child found it."""

        def restored(card: LocalCard) -> bool:
            steady = abs(card.used_bytes - self._before.used_bytes) <= _STEADY_BYTES
            return not _newcomers(self._before, card) and (steady or not reading or reading.source == "process")

        card = self._settled(restored)
        self._give_way(card, ours=0)
        return restored(card)

    def _give_way(self, card: LocalCard, ours: int) -> None:
        if self._sharing:
            return
        # Where NVML lists no processes at all, a job shows only by the memory that it takes.
        gained = card.used_bytes - self._first.used_bytes
        unlisted = not ours and gained > min(_UNLISTED_JOB_BYTES, self.free_bytes // 4)
        if len(_newcomers(self._first, card)) > ours or unlisted:
            raise Busy("another job arrived")

    def _settled(self, wanted: Callable[[LocalCard], bool], seconds: float | None = None) -> LocalCard:
        deadline = time.monotonic() + (seconds or _SETTLING_SECONDS)
        while not wanted(card := self._read()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return card


def _newcomers(before: LocalCard, now: LocalCard) -> list[Holder]:
    known = Counter(holder.pid for holder in before.holders)
    found = []
    for holder in now.holders:
        known[holder.pid] -= 1
        if known[holder.pid] < 0:
            found.append(holder)
    return found
