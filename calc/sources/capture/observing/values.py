"""What the module's code reads back from the card: a number, a copy on the host, or how many elements a mask selects.

Small tensors that depend on no parameter, such as masks and positions, are computed in every pass. Where the code
needs more, the example is computed in full once, and the other passes get the same answers, scaled to their sizes.
"""

from dataclasses import dataclass, field
from typing import Any

from calc.sources.capture.observing.tape import Place

LARGEST_COMPUTED = 1 << 21  # elements


class NeedsValues(BaseException):
    """It is no Exception, so that the module's own handlers let it through."""


@dataclass
class Answers:
    _given: dict[int, list[Any]] = field(default_factory=dict)  # by site

    def note(self, place: Place, answer: Any) -> None:
        self._given.setdefault(place[0], []).append(answer)

    def __contains__(self, place: Place) -> bool:
        return place[0] in self._given

    def __getitem__(self, place: Place) -> Any:
        """A loop's further trips repeat the example's, as its further samples do."""
        given = self._given[place[0]]
        return given[place[1] % len(given)]
