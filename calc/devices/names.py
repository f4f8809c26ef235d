"""Cards' names as people and drivers write them."""

import re
from collections.abc import Sequence

from calc.devices.card import HOST, Card
from calc.errors import Error, did_you_mean
from calc.units import GIB

_BRANDS = re.compile(r"nvidia|geforce|tesla|generation|edition")
_WORD = re.compile(r"\d+gb|rtx|gtx|ti|super|ada|pro|pcie|sxm\d?|hbm\d?e?|[a-z]?\d+(?:[gs](?![a-z]))?|[^\W\d_]+")
_VARIANTS = {"ti", "super", "ada", "pro"}  # a name with one of these is another card than the name without
_PACKAGES = {"pcie", "sxm"}  # they tell H100s apart, and make no difference to the memory of other cards
_SIZE_TOLERANCE = 0.08  # a "16 GB" T4 shows 15 GiB, since error correction takes the rest


def spelling(name: str) -> str:
    """What is left of a name without case, brand, spaces and punctuation."""
    return re.sub(r"[\W_]", "", _BRANDS.sub("", name.lower()))


def matches(typed: str, cards: Sequence[Card]) -> list[Card]:
    """The cards that a name can mean."""
    if exact := [card for card in cards if spelling(typed) in (spelling(card.id), spelling(card.name))]:
        return exact
    words = _words(typed)
    if not any(character.isdigit() for character in typed):
        return []
    for wanted in (words, words - _PACKAGES):
        if found := [card for card in cards if _describes(wanted, card)]:
            return found
    return []


def choose(typed: str, cards: Sequence[Card]) -> Card:
    if found := matches(typed, cards):
        return only(typed, found)
    suggestion = did_you_mean("-".join(_BRANDS.sub("", typed.lower()).split()), [HOST, *(card.id for card in cards)])
    raise Error(
        f"There is no card {typed!r}.{suggestion} `vramplan gpus` lists them; "
        "for another, give its memory as a budget or calibrate it."
    )


def only(typed: str, found: Sequence[Card]) -> Card:
    if len(found) > 1:
        raise Error(f"{typed!r} can mean several cards. Choose from {', '.join(card.id for card in found)}.")
    return found[0]


def _words(name: str) -> set[str]:
    joined_sizes = re.sub(r"(\d) ?g(?:i?b|\b)(?<!a10g)", r"\1gb", _BRANDS.sub(" ", name.lower()))
    # The driver calls the SXM H100 "H100 80GB HBM3".
    return {"sxm" if word.startswith(("sxm", "hbm")) else word for word in _WORD.findall(joined_sizes)}


def _describes(words: set[str], card: Card) -> bool:
    own = _words(f"{card.id} {card.name}")
    sizes = {word for word in words if re.fullmatch(r"\d{1,4}gb", word)}
    right_size = all(abs(int(size[:-2]) * GIB / card.total_bytes - 1) < _SIZE_TOLERANCE for size in sizes)
    return right_size and bool(words - sizes) and words - sizes <= own and own & _VARIANTS <= words
