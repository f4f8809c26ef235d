"""Sizes as people type and read them. Everywhere else a size is integer bytes."""

import re
from decimal import Decimal

from calc.dtypes import Shape
from calc.errors import Error

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_PREFIXES = "kmgt"
_UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate(_PREFIXES, 1):
    # Memory is sold and reported in powers of two: an "8 GB" card holds 8 GiB.
    _UNITS |= dict.fromkeys((_prefix, f"{_prefix}b", f"{_prefix}i", f"{_prefix}ib"), 1024**_power)


def parse_bytes(text: str) -> int:
    """Read `8GB`, `8 GiB`, `7,5 gb` or `8192 MiB`. GB is read as GiB, as on a card's box."""
    match = re.fullmatch(r"([0-9][0-9.,_ ]{0,40}|\.[0-9]{1,20})([a-z]*)", " ".join(text.lower().split()))
    if not match or (match[2] and match[2] not in _UNITS):
        raise Error(f"{text!r} is not an amount of memory. Write it like 8GiB, 7.5 GB or 8192 MiB.")
    unit = _UNITS[match[2] or "b"]
    amount = _number(re.sub("[_ ]", "", match[1]), unit, text)
    if not match[2] and amount < MIB:
        raise Error(f"{text!r} has no unit. Write it like {text.strip()}GiB or {text.strip()}MiB.")
    return int(amount * unit)


def _number(digits: str, unit: int, typed: str) -> Decimal:
    """A comma groups thousands where that leaves a size that a card could have; otherwise it is a decimal mark."""
    if unit <= MIB and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits):
        return Decimal(digits.replace(",", ""))
    if re.fullmatch(r"\d*[.,]?\d*", digits):
        return Decimal(digits.replace(",", "."))
    raise Error(f"The number in {typed!r} is unclear. Write it without separators, like 7.5 GiB or 8192 MiB.")


def format_bytes(size: int) -> str:
    """Three significant figures or more, always in binary units."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            amount = size / unit
            return f"{amount:,.{2 if abs(amount) < 10 else 1 if abs(amount) < 100 else 0}f} {name}"
    return f"{size} B"


def parse_shape(text: str) -> Shape:
    """Read `1x3x224x224`, `1 × 3 × 224`, `1,3,224` or `[1, 3, 224]`."""
    extents = re.split(r"\s*[x×*,]\s*|\s+", text.lower().strip().strip("[]()").strip().rstrip(","))
    if extents == [""] and text.strip() in ("[]", "()"):
        return ()
    if not all(re.fullmatch(r"[0-9]{1,18}", extent) for extent in extents):
        raise Error(f"{text!r} is not a shape. Write whole numbers joined by x, like 1x3x224x224.")
    return tuple(map(int, extents))


def parse_image(text: str) -> tuple[int, int]:
    """Read height by width, `540x960` or `540 × 960`, or one number for a square."""
    try:
        extents = parse_shape(text)
    except Error:
        extents = ()
    if len(extents) not in (1, 2):
        raise Error(f"{text!r} is not an image size. Write height by width, like 540x960.")
    return extents[0], extents[-1]


def format_shape(shape: Shape) -> str:
    return "×".join(map(str, shape)) if shape else "scalar"
