"""Cards' names as people and drivers write them."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from calc.core.errors import Error
from calc.core.units import GIB
from calc.devices.card import Card

_BRANDS = re.compile(r"nvidia|geforce|tesla|generation|edition")
_WORD = re.compile(
    r"\d+gb|rtx|gtx|ti|super|ada|pro|pcie|sxm\d?|hbm\d?e?|(?:g[bh]|[a-z])?\d+(?:[gs](?![a-z]))?|[^\W\d_]+"
)
# A name with one of these is another card than the name without.
_VARIANTS = {"ti", "super", "ada", "pro", "laptop", "nvl", "workstation", "max"}
_PACKAGES = {"pcie", "sxm", "ac"}  # they tell H100s apart, and make no difference to the memory of other cards
_HOST_MEMORY = re.compile(r"(?<=gh200)\W*(120|480) ?gb")  # the driver names a GH200 after its processor's memory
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
        return only(typed, found, cards)
    meant = matches(_respelt(typed, cards), cards)
    suggestion = f" Did you mean {' or '.join(card.id for card in meant)}?" if meant else ""
    raise Error(
        f"vramplan knows no card {typed!r}.{suggestion} `vramplan gpus` lists those that it does. "
        "For another, give its memory as a budget, like `--budget 24GiB`, or calibrate it."
    )


def only(typed: str, found: Sequence[Card], cards: Sequence[Card] = ()) -> Card:
    """A bare name never picks an NVL card, but whoever must choose is offered those of `cards` too."""
    if len(found) > 1:
        ids = dict.fromkeys(card.id for card in (*found, *matches(f"{typed} nvl", cards)))
        raise Error(f"{typed!r} can mean several cards. Choose from {', '.join(ids)}.")
    return found[0]


def _respelt(typed: str, cards: Sequence[Card]) -> str:
    """With misspelt words mended. A model's number is left alone, since a near miss there is another card."""
    known = {word for card in cards for word in _words(card.name) if word.isalpha()} | {*_BRANDS.pattern.split("|")}
    return re.sub("[a-z]{3,}", lambda word: (get_close_matches(word[0], known, 1) or [word[0]])[0], typed.lower())


def _words(name: str) -> set[str]:
    plain = _HOST_MEMORY.sub("", _BRANDS.sub(" ", name.lower())).replace("mobile", "laptop")
    joined_sizes = re.sub(r"(\d) ?g(?:i?b|\b)(?<!a10g)", r"\1gb", plain)
    # The driver calls the SXM H100 "H100 80GB HBM3".
    return {"sxm" if word.startswith(("sxm", "hbm")) else word for word in _WORD.findall(joined_sizes)}


def _describes(words: set[str], card: Card) -> bool:
    own = _words(f"{card.id} {card.name}")
    sizes = {word for word in words if re.fullmatch(r"\d{1,4}gb", word)}
    right_size = all(abs(int(size[:-2]) * GIB / card.total_bytes - 1) < _SIZE_TOLERANCE for size in sizes)
    return right_size and bool(words - sizes) and words - sizes <= own and own & _VARIANTS <= words
