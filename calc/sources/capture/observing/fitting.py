"""Find how each extent follows the free axes, from passes at a few sizes.

A formula is accepted only if it gives the extent in every pass. The operator's own is tried first, then simple ones
over the extents of its inputs, then over all earlier extents. Where none does, the nearest is kept as a guess.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import chain, combinations, combinations_with_replacement
from math import gcd, prod

from calc.sources.capture.observing.operators import Window
from calc.sources.capture.recording import Extent, Formula

Seen = tuple[int, ...]  # one extent, in each pass
_RECENT = 24  # how many earlier extents are combined
_LARGEST_DIVISOR = 64


class Fitter:
    def __init__(self, sizes: Sequence[Mapping[str, int]]) -> None:
        """`sizes` has the free axes' extents in each pass."""
        self.formulas: dict[str, Formula] = {}
        self._names: dict[Formula, str] = {}
        self._passes = [dict(each) for each in sizes]
        self._seen: dict[str, Seen] = {axis: tuple(each[axis] for each in sizes) for axis in sizes[0]}
        self._axes = [*self._seen]
        self._found: dict[tuple[Seen, tuple[Extent, ...]], Extent] = {}

    def extent(self, seen: Seen, near: Sequence[Sequence[Extent]], own: Sequence[Formula] = ()) -> Extent:
        """`near` has the shapes of the call's inputs, and `own` what the operator's definition suggests."""
        for formula in own:
            varies = any(isinstance(each, str) for each in chain(*formula.terms))
            if not formula.exact or (varies and self._values(formula) == seen):
                return self._named(formula, seen)
        if len(set(seen)) == 1:
            return seen[0]
        local = tuple(each for shape in near[:8] for each in shape if isinstance(each, str))
        if (seen, local) not in self._found:
            self._found[seen, local] = self._search(seen, local)
        return self._found[seen, local]

    def _search(self, seen: Seen, local: Sequence[str]) -> Extent:
        recent = list(dict.fromkeys([*local, *self._axes, *reversed(self._seen)]))
        for name in local:
            if self._seen[name] == seen:
                return name
        products: list[Sequence[str]] = [each for count in (1, 2, 3, 4) for each in combinations(local[:8], count)]
        products += [[name] for name in recent if self._seen[name] == seen]
        products += [each for count in (1, 2, 3) for each in combinations_with_replacement(recent[:_RECENT], count)]
        for formula in self._candidates(seen, products, recent[:_RECENT]):
            if self._values(formula) == seen:
                return self._named(formula, seen)
        for name in recent[:_RECENT]:  # padded to a multiple, or counted in windows
            multiple = gcd(*seen)
            for divisor in range(2, _LARGEST_DIVISOR + 1):
                for offset in (divisor - 1, 0):
                    windows = tuple((each + offset) // divisor for each in self._seen[name])
                    if tuple(each * multiple for each in windows) == seen:
                        count = self._named(Formula(((name,), (offset,)), divisor), windows)
                        return self._named(Formula(((count, multiple),)), seen)
        return self._named(self._nearest(seen, products), seen)

    def _candidates(self, seen: Seen, products: Sequence[Sequence[str]], recent: Sequence[str]) -> Iterator[Formula]:
        values = [(factors, self._product(factors)) for factors in products]
        for factors, base in values:
            if base[0] and all(a * base[0] == b * seen[0] for a, b in zip(seen, base, strict=True)):
                scale = Fraction(seen[0], base[0])
                yield Formula(((*factors, scale.numerator),), scale.denominator)
        for factors, base in values:
            other = next((at for at, each in enumerate(base) if each != base[0]), 0)
            if len(set(base)) > 2 and not (seen[other] - seen[0]) % (base[other] - base[0]):
                slope = (seen[other] - seen[0]) // (base[other] - base[0])
                yield Formula(((*factors, slope), (seen[0] - slope * base[0],)))
        for first, second in combinations(recent, 2):
            yield from (Formula(((first, a), (second, b))) for a, b in ((1, 1), (1, -1), (-1, 1)))
        for name in recent:
            for divisor in range(2, _LARGEST_DIVISOR + 1):
                gaps = [a * divisor - b for a, b in zip(seen, self._seen[name], strict=True)]
                fitting = range(max(gaps), min(gaps) + divisor)
                if fitting and len(set(seen)) > 2:
                    offset = next((each for each in (0, divisor - 1) if each in fitting), fitting[0])
                    yield Formula(((name,), (offset,)), divisor)

    def _nearest(self, seen: Seen, products: Sequence[Sequence[str]]) -> Formula:
        def spread(factors: Sequence[str]) -> float:
            ratios = [
                (a + 1) / (b + 1) * (self._product(factors)[0] + 1)
                for a, b in zip(seen, self._product(factors), strict=True)
            ]
            return max(ratios) / min(ratios)

        factors = min([(), *products], key=spread)
        return Formula(((*factors, seen[0] or max(seen)),), max(self._product(factors)[0], 1), exact=False)

    def _product(self, factors: Sequence[str]) -> Seen:
        return tuple(prod(each[name] for name in factors) for each in self._passes)

    def _values(self, formula: Formula) -> Seen:
        return tuple(formula.value(each) for each in self._passes)

    def _named(self, formula: Formula, seen: Seen) -> Extent:
        terms = [tuple(each for each in term if each != 1) for term in formula.terms if 0 not in term]
        if len(terms) == 1 and len(terms[0]) == 1 and formula.divisor == 1 and formula.exact:
            return terms[0][0]
        if formula not in self._names:
            name = self._names[formula] = f"#{len(self.formulas)}"
            self.formulas[name], self._seen[name] = formula, seen
            for known, value in zip(self._passes, seen, strict=True):
                known[name] = value
        return self._names[formula]


def windowed(extent: Extent, window: Window) -> Formula:
    scale, offset, divisor = window
    return Formula(((extent, scale), (offset,)), divisor)
