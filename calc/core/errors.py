"""The one exception that bad input raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """Something is wrong with what the user gave. The message names the cause and the remedy."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence to end an error with, or nothing where no known name is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = get_close_matches(typed.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
