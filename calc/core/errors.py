"""The one exception that bad input raises."""

from collections.abc import Iterable
from difflib import get_close_matches

from calc.core.text import in_a_row


class Error(Exception):
    """Something is wrong with what the user gave. The message names the cause and the remedy."""


def did_you_mean(typed: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence to end an error with, or nothing where no known name is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = [by_lower_case[name] for name in get_close_matches(typed.lower(), by_lower_case, n=most)]
    return f" Did you mean {in_a_row(close, 'or')}?" if close else ""
