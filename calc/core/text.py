"""Words for people. Names from a user's file are shown as text, whatever they hold."""

import io
import sys
from collections.abc import Sequence


def tolerate_any_locale() -> None:
    """For a command's start: a name that the terminal can't spell is no reason to fail."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def printable(text: str) -> str:
    """With control characters, which a terminal would obey, written as escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def counted(count: int, noun: str) -> str:
    """`1 layer`, `12 layers`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_a_row(items: Sequence[str], conjunction: str = "and") -> str:
    """`a, b and c`."""
    return f" {conjunction} ".join(filter(None, (", ".join(items[:-1]), items[-1])))
