"""Tell the comma in `1,024` from the one in `128,256`, where a text may hold several numbers.

Each function returns the text without its thousands separators, so that any comma left parts two numbers. Where both
readings are likely it raises an Error that shows how to write each. docs/command-line.md has examples.
"""

import re

from calc.core.errors import Error

_RUN = re.compile(r"[0-9]+(?:,[0-9]+)+")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3}){1,5}")
_ZERO_LED_GROUP = re.compile(r"(?<=[0-9])[,\s]+0[0-9]{2}(?![0-9])")  # as in 1,024: no number is written 024


def ungroup_extents(text: str) -> str:
    """For a shape or layer widths, which anything may separate: `1x3x1,024`, `6,400, 100` or `784,256,10`."""
    commas_only_group = bool(re.search(r"[^0-9,\s]", text)) and not re.search(r",\s", text)

    def read(run: re.Match[str]) -> str:
        if not _GROUPED.fullmatch(run[0]):
            return run[0]
        if commas_only_group or _ZERO_LED_GROUP.search(run[0]):
            return run[0].replace(",", "")
        return run[0] if run[0] == text.strip(" ,") else _among_others(run[0], text)

    return _checked(_RUN.sub(read, text), text)


def ungroup_values(text: str) -> str:
    """For a sweep's values, which may be ranges or image sizes: `512 1,024`, `8..1,024` or `224x224,448x448`."""

    def read(run: re.Match[str]) -> str:
        if not _GROUPED.fullmatch(run[0]):
            return run[0]
        if _ZERO_LED_GROUP.search(run[0]):
            return run[0].replace(",", "")
        if run[0] == text.strip(" ,"):
            if _looks_like_one(run[0]):
                raise _ambiguous(run[0], text)
            return run[0]
        if run[0] in re.split(r"[,;]?\s+|;", text):
            return _among_others(run[0], text)
        return run[0].replace(",", "") if _looks_like_one(run[0]) else run[0]

    return _checked(_RUN.sub(read, text), text)


def _among_others(run: str, text: str) -> str:
    """Spaces part the other numbers, so these commas either group thousands or have lost their spaces."""
    if _looks_like_one(run):
        return run.replace(",", "")
    if len(run) >= len("128,256,512"):  # nothing here runs to hundreds of millions
        return run
    raise _ambiguous(run, text)


def _looks_like_one(run: str) -> bool:
    """Such as 1,500 or 32,768. Two sizes, such as 64,128, seldom join into so round a number."""
    number = int(run.replace(",", ""))
    return number < 10_000 or number % 2048 == 0


def _checked(ungrouped: str, text: str) -> str:
    if _ZERO_LED_GROUP.search(ungrouped):
        typed = " ".join(text.split())
        raise Error(f"{typed!r} is ambiguous. Write each number without thousands separators, like 1024.")
    return ungrouped


def _ambiguous(run: str, text: str) -> Error:
    subject = repr(text) if run == text else f"{run} in {' '.join(text.split())!r}"
    return Error(
        f"{subject} is ambiguous. Write {run.replace(',', '')} for one number, or {run.replace(',', ', ')} for several."
    )
