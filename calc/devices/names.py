"""Cards' names as people and drivers write them."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from calc.core.errors import Error
from calc.core.units import GIB
from calc.devices.card import Card
from calc.devices.sizes import card_of_size

_BRANDS = re.compile(r"nvidia|geforce|tesla|generation|edition")
_WORD = re.compile(
    r"\d+gb|rtx|gtx|ti|super|ada|pro|pcie|sxm\d?|hbm\d?e?|(?:g[bh]|[a-z])?\d+(?:[gs](?![a-z]))?|[^\W\d_]+"
)
# A name with one of these is another card than the name without.
_VARIANTS = {"ti", "super", "ada", "pro", "laptop", "nvl", "workstation", "max"}
_PACKAGES = {"pcie", "sxm", "ac"}  # they tell H100s apart, and make no difference to the memory of other cards
_HOST_MEMORY = re.compile(r"(?<=gh200)\W*(120|480) ?gb")  # the driver names a GH200 after its processor's memory
_SIZE_TOLERANCE = 0.08  # a "16 GB" T4 shows 15 GiB, since error correction takes the rest
# The card of each instance family at AWS (SageMaker's start with ml.), Google Cloud and Azure.
_AWS, _AZURE = r"(?:ml\.)?(?:{})(?:\.\w+)?", r"(?:standard_)?(?:{})"
_INSTANCES = {
    _AWS.format("p2"): "k80",
    _AWS.format("g4dn|g5g"): "t4",
    _AWS.format("g5"): "a10g",
    _AWS.format("g6|gr6"): "l4",
    _AWS.format("g6e"): "l40s",
    _AWS.format("g7e"): "rtx-pro-6000",
    _AWS.format("p3"): "v100-16gb",
    _AWS.format("p3dn"): "v100-32gb",
    _AWS.format("p4d"): "a100-40gb",
    _AWS.format("p4de"): "a100-80gb",
    _AWS.format("p5"): "h100-sxm",
    _AWS.format("p5en?"): "h200",
    _AWS.format("p6-b200"): "b200",
    _AWS.format("p6-b300"): "b300",
    r"g2-standard(?:-\d+)?": "l4",
    r"a2-(?:high|mega)gpu(?:-\d+g)?": "a100-40gb",
    r"a2-ultragpu(?:-\d+g)?": "a100-80gb",
    r"a3-(?:high|mega|edge)gpu(?:-\d+g)?": "h100-sxm",
    r"a3-ultragpu(?:-\d+g)?": "h200",
    r"a4-highgpu(?:-\d+g)?": "b200",
    _AZURE.format(r"nc\d+as_t4_v3"): "t4",
    _AZURE.format(r"nc\d+r?s_v3"): "v100-16gb",
    _AZURE.format(r"nd96asr_v4"): "a100-40gb",
    _AZURE.format(r"nc\d+ads_a100_v4|nd96amsr_a100_v4"): "a100-80gb",
    _AZURE.format(r"nc\d+adi?s_h100_v5"): "h100-nvl",
    _AZURE.format(r"nd96isr_h100_v5"): "h100-sxm",
    _AZURE.format(r"nd96isr_h200_v5"): "h200",
}
_TENSORS_CARRY_OVER = (
    "On {}'s, tensors take the same, so give the card's size, like `--gpu 16GB`. "
    "The context, workspaces and times do not carry over."
)
_OTHER_MAKERS = {
    r"\b(?:amd|radeon|instinct|ryzen|rx\W?\d|mi\W?\d{2,3}|[79]\d{3}\W?xt)": _TENSORS_CARRY_OVER.format("AMD"),
    r"\b(?:intel|arc\b|gaudi|a7[57]0\b|b5[78]0\b)": _TENSORS_CARRY_OVER.format("Intel"),
    r"\b(?:apple|mac|mps\b|m[1-5]\b)": "On a Mac, weights and tensors take the same, and the GPU may use about two "
    "thirds of the memory: give that as `--budget`. The context, workspaces and times do not carry over.",
}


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
    plain = typed.strip().lower()
    if size := re.fullmatch(r"([1-9]\d{0,3}(?:[.,]\d{1,2})?) ?g(?:i?b)?(?: card)?", plain):
        return card_of_size(round(float(size[1].replace(",", ".")) * GIB), cards)
    for instance, card in _INSTANCES.items():
        if re.fullmatch(instance, plain):
            return choose(card, cards)
    for maker, sentence in _OTHER_MAKERS.items():
        if re.search(maker, plain):
            raise Error(f"vramplan knows only NVIDIA's cards. {sentence}")
    meant = matches(_respelt(typed, cards), cards)
    suggestion = f" Did you mean {' or '.join(card.id for card in meant)}?" if meant else ""
    raise Error(
        f"vramplan knows no card {typed!r}.{suggestion} `vramplan gpus` lists those that it does. "
        "For another, give its size, like `--gpu 24GB`, or a `--budget`, or calibrate it."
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
