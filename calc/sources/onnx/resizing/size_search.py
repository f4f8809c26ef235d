"""Look for sizes at which a model runs: its defaults, and the nearest to sizes that were refused."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from calc.sources.onnx.failures import Stuck
from calc.sources.onnx.resizing.controls import USUAL_SAMPLES
from calc.sources.onnx.resizing.input_axes import Extents, Role

Attempt = Callable[[Extents], Stuck | None]

_OTHER_IMAGES = (
    *((side, side) for side in (256, 512, 384, 640, 320, 1024, 299)),
    *((height, 320) for height in (48, 32)),  # a line of text
    *((side, side) for side in (128, 112, 96, 64, 32, 28)),
)
_OTHER_LENGTHS = (512, 256, 77, 64, 32, 16, 1, 1024, USUAL_SAMPLES)
_MOST_ATTEMPTS = 60
_MULTIPLES = (2, 4, 8, 14, 16, 32, 64, 128, 224, 256)


def working_extents(first: Extents, open_meanings: Sequence[str], attempt: Attempt) -> Extents:
    """Change the open extents for as long as that lets more of the graph run."""
    best, stuck, attempts = first, attempt(first), 0
    while stuck:
        for change in islice(_changes(best, open_meanings, stuck), _MOST_ATTEMPTS - attempts):
            attempts += 1
            further = attempt({**best, **change})
            if further is None or further.progress > stuck.progress:
                best, stuck = {**best, **change}, further
                break
        else:
            return first
    return best


def _changes(extents: Extents, open_meanings: Sequence[str], stuck: Stuck) -> Iterator[Extents]:
    """What the node that failed hints at, then the sizes that are common."""
    ours, theirs = stuck.shapes[0] if stuck.shapes else (), [e for shape in stuck.shapes[1:2] for e in shape]
    for meaning in open_meanings:
        if (meaning == Role.DEPTH or not isinstance(meaning, Role)) and extents[meaning] in ours:
            yield from ({meaning: extent} for extent in dict.fromkeys(theirs[1:] + theirs[:1]) if extent)
    if Role.HEIGHT in open_meanings and Role.WIDTH in open_meanings:
        for height, width in _OTHER_IMAGES:
            yield {Role.HEIGHT: height, Role.WIDTH: width}
    for meaning in open_meanings:
        if meaning != Role.BATCH:
            pairs = zip(reversed(ours), reversed(theirs), strict=False)
            scaled = (
                extents[meaning] * wanted // found for found, wanted in pairs if found and wanted not in (1, found)
            )
            yield from ({meaning: extent} for extent in dict.fromkeys((*scaled, *_OTHER_LENGTHS)) if extent)
    if Role.BATCH in open_meanings:
        yield {Role.BATCH: 2}


def nearest_working(asked: Extents, default: Extents, meanings: Sequence[str], attempt: Attempt) -> list[Extents]:
    """The nearest below and above that run, changing only `meanings`."""
    found: list[Extents] = []
    for upward in (False, True):
        rounded = (
            {**asked, **{each: (asked[each] + (step - 1) * upward) // step * step for each in meanings}}
            for step in _MULTIPLES
        )
        candidates = {
            tuple(each.values()): each for each in rounded if each != asked and all(each[m] for m in meanings)
        }
        ordered = sorted(candidates.values(), key=lambda each: sum(abs(each[m] - asked[m]) for m in meanings))
        found += islice((each for each in ordered if not attempt(each)), 1)
    usual = {**asked, **{each: default[each] for each in meanings}}
    if found or usual == asked or attempt(usual):
        return found
    return [_edge(usual, asked, meanings[0], attempt) if len(meanings) == 1 else usual]


def _edge(works: Extents, fails: Extents, meaning: str, attempt: Attempt) -> Extents:
    """Bisect for a limit, such as the length of a table of positions."""
    while abs(works[meaning] - fails[meaning]) > 1:
        middle = {**works, meaning: (works[meaning] + fails[meaning]) // 2}
        works, fails = (works, middle) if attempt(middle) else (middle, fails)
    return works
