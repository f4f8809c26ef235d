"""Sizes as people type and read them. Everywhere else a size is integer bytes."""

import re
from decimal import Decimal

from calc.core.dtypes import Shape
from calc.core.errors import Error
from calc.core.thousands import ungroup_extents

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_LEAST_USUAL_SIDE = 32
_FLOP_UNITS = ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k"))
_MOST_DIGITS = 12  # beyond the usual: they tell one byte in a TiB
_COUNTS = ((12, "T"), (9, "B"), (6, "M"))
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
    if re.fullmatch({MIB: r"[1-9]\d?\.\d{3}", GIB: r"[12],\d{3}"}.get(unit, ""), digits):  # 8.192 MiB; 1,024 GiB
        whole, decimal = re.sub("[.,]", "", digits), f"{Decimal(digits.replace(',', '.')):.4f}"
        raise Error(f"The number in {typed!r} is ambiguous. Write it as {whole} or as {decimal}.")
    if unit <= MIB and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits):
        return Decimal(digits.replace(",", ""))
    if re.fullmatch(r"\d*[.,]?\d*", digits):
        return Decimal(digits.replace(",", "."))
    raise Error(f"The number in {typed!r} is unclear. Write it without separators, like 7.5 GiB or 8192 MiB.")


def format_bytes(size: int, more_digits: int = 0) -> str:
    """Three significant figures or more, always in binary units."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            amount = size / unit
            return f"{amount:,.{more_digits + (2 if abs(amount) < 10 else 1 if abs(amount) < 100 else 0)}f} {name}"
    return f"{size} B"


def format_apart(*sizes: int) -> list[str]:
    """Sizes that are read against each other. Those that differ get the digits that it takes to show it."""

    def text(size: int) -> str:
        digits = 0
        while any(format_bytes(size, digits) == format_bytes(other, digits) for other in sizes if other != size):
            if (digits := digits + 1) > _MOST_DIGITS:
                break
        return format_bytes(size, digits)

    return [*map(text, sizes)]


def format_seconds(seconds: float) -> str:
    """Two significant figures or more, which is all that a predicted time has."""
    units = ((86400, "days", 2), (3600, "h", 1.5), (60, "min", 2), (1, "s", 1))
    unit, name = next(((unit, name) for unit, name, least in units if seconds >= least * unit), (1e-3, "ms"))
    return f"{format_amount(seconds / unit)} {name}"


def format_amount(amount: float) -> str:
    amount = float(f"{amount:.3g}")
    return f"{amount:,.0f}" if amount >= 9.95 else f"{amount:.1f}" if amount >= 1 else f"{amount:.2g}"


def format_count(count: int) -> str:
    """As models are named: 25.6M, 8.03B."""
    rounded = float(f"{count:.3g}")
    return next((f"{rounded / 10**power:g}{name}" for power, name in _COUNTS if rounded >= 10**power), f"{count:,}")


def format_flops(count: int) -> str:
    unit, name = next(((10**power, name) for power, name in _FLOP_UNITS if count >= 10**power), (1, ""))
    return f"{format_amount(count / unit)} {name}FLOP" if count else "0"


def parse_shape(text: str) -> Shape:
    """Read `1x3x224x224`, `1 × 3 × 224`, `1,3,224`, `[1, 3, 224]` or `1x1,024`."""
    extents = _extents(text)
    if not extents and text.strip() not in ("[]", "()"):
        raise Error(f"{text!r} is not a shape. Write whole numbers joined by x, like 1x3x224x224.")
    return extents


def parse_image(text: str) -> Shape:
    """Read height by width, `540x960` or `540 × 960`, or one number for a square. A volume has its depth first."""
    extents = _extents(text)
    if len(extents) not in (1, 2, 3) or (len(extents) == 1 and re.search(r",\d+,\d", text)):  # 1,024,768 is no square
        raise Error(f"{text!r} is not an image size. Write height by width, like 540x960, or a volume like 64x128x128.")
    if len(extents) == 2 and extents[0] < _LEAST_USUAL_SIDE and re.fullmatch(r"\d+[,\s]\d{3}", text.strip()):
        height, width = extents
        raise Error(f"{text!r} is ambiguous. Write {height}{width} for a square, or {height}x{width} for a strip.")
    return extents * 2 if len(extents) == 1 else extents


def _extents(text: str) -> Shape:
    """Empty where the text is anything but whole numbers."""
    words = re.split(r"\s*[x×*,]\s*|\s+", ungroup_extents(text.lower().strip().strip("[]()").strip().rstrip(",")))
    return tuple(map(int, words)) if all(re.fullmatch(r"[0-9]{1,18}", word) for word in words) else ()


def format_shape(shape: Shape) -> str:
    return "×".join(map(str, shape)) if shape else "scalar"


def parse_version(text: str) -> tuple[int, int] | None:
    """The major and minor release, from the likes of `2.13`, `v2.5.1` and `torch==2.14.1+cu130`."""
    found = re.fullmatch(r"(?:(?:py)?torch\W*)?v?([1-9])\.(\d{1,2})(?:[.+a-z][\w.+]*)?", text.strip().lower())
    return (int(found[1]), int(found[2])) if found else None
