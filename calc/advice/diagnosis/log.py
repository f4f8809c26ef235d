"""A log that can be searched wherever its lines were wrapped."""

import re
import string
from collections import deque
from collections.abc import Iterable, Iterator

from calc.advice.diagnosis.pasted import plain, unspaced

Match = re.Match[str]

_SIZE = r"\d{1,20}(?:\.\d{0,9})?(?:bytes?|[kmgtpe]i?b|b)"
_MOST_MATCHES = 64  # of one pattern. It is the last that count
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # str.lower can change a text's length


class Log:
    """`text` has no white space and no capitals.

    Patterns are regular expressions in lower case, with spaces for their reader only. `{name}` stands for a size with
    its unit, and `{#name}` for a whole number: `size(match, "name")` reads either.
    """

    def __init__(self, raw: str) -> None:
        self._with_prefixes = "".join(raw.lower().split())
        self._spaced = plain(raw)
        self._cased = unspaced(self._spaced)
        self.text = self._cased.translate(_LOWER)

    def find(self, *patterns: str) -> Iterator[Match]:
        for pattern in patterns:
            yield from self.within(pattern, 0, len(self.text))

    def within(self, pattern: str, start: int, end: int) -> deque[Match]:
        return _last(_compiled(pattern).finditer(self.text, max(0, start), end))

    def first(self, pattern: str, start: int = 0, end: int | None = None) -> Match | None:
        return _compiled(pattern).search(self.text, max(0, start), len(self.text) if end is None else end)

    def last(self, pattern: str, start: int, end: int) -> Match | None:
        return next(reversed(self.within(pattern, start, end)), None)

    def mentions(self, pattern: str) -> bool:
        """Anywhere, the lines' prefixes included: they may name the program."""
        return bool(self.first(pattern) or _compiled(pattern).search(self._with_prefixes))

    def find_words(self, pattern: str) -> Iterator[int]:
        """The positions of a pattern that needs the spaces, capitals and lines, as a short word does."""
        position = read = 0
        for match in _last(re.finditer(pattern, self._spaced)):
            position += len(unspaced(self._spaced[read : match.start()]))
            read = match.start()
            yield position

    def as_written(self, match: Match, group: str) -> str:
        return self._cased[match.start(group) : match.end(group)]


def size(match: Match | None, name: str = "size") -> int | None:
    """In bytes. Every program here means powers of two, even where it writes GB."""
    written = match and match.groupdict().get(name)
    if not written:
        return None
    number = written.rstrip(string.ascii_lowercase)
    unit = written[len(number) :] or "b"
    return round(float(number) * (1 << 10 * "bkmgtpe".index(unit[0])))


def _compiled(pattern: str) -> re.Pattern[str]:
    pattern = re.sub(r"\{([a-z_]+)\}", lambda name: rf"(?P<{name[1]}>{_SIZE})", pattern.replace(" ", ""))
    return re.compile(re.sub(r"\{#([a-z_]+)\}", lambda name: rf"(?P<{name[1]}>\d{{1,20}})", pattern))


def _last(matches: Iterable[Match]) -> deque[Match]:
    return deque(matches, _MOST_MATCHES)
