"""Where a static Reshape or Expand could put the batch on several axes, try them until the graph runs."""

from collections.abc import Iterator, Mapping
from itertools import islice
from math import prod
from typing import NamedTuple

from calc.core.dtypes import Shape
from calc.sources.onnx.resizing.static_batch import Reading, Rebatch
from calc.sources.onnx.shapes.propagation import Walk

_MOST_TRIALS = 24  # each is a walk of the whole graph


class _Trial(NamedTuple):
    reading: Reading
    walk: Rebatch
    reach: int  # how many nodes ran before the batch was lost
    misfits: int  # shapes that grew by more than the batch, as where two readings of it meet

    @property
    def merit(self) -> tuple[int, int]:
        return self.reach, -self.misfits


def best_reading(reference: Walk, baked: int, shapes: Mapping[str, Shape], batch: int) -> Reading:
    """Take other ways until the graph runs at `batch`. Then let constants follow the batch wherever they can."""

    def tried(reading: Reading) -> _Trial:
        walk = Rebatch(reference, baked, batch, reading)
        walk.start(shapes)
        pairs = {
            (was.shape, walk.tensors[name].shape) for name, was in reference.tensors.items() if name in walk.tensors
        }
        misfits = sum(prod(now) * baked > prod(was) * batch for was, now in pairs)
        return _Trial(
            reading, walk, min(walk.faults, default=len(reference.program.producers) + len(walk.nodes)), misfits
        )

    best = tried({})
    others = _alternatives(best)
    for _ in range(_MOST_TRIALS):
        if not (best.walk.faults or best.misfits) or (reading := next(others, None)) is None:
            break
        if (trial := tried(reading)).merit > best.merit:
            best, others = trial, _alternatives(trial)

    constants = dict.fromkeys((fork.place for fork in best.walk.forks if fork.place[0] != "Reshape"), 1)
    if constants and (trial := tried({**best.reading, **constants})).merit >= best.merit:
        return trial.reading
    for place in islice(constants, _MOST_TRIALS):
        if (trial := tried({**best.reading, place: 1})).merit >= best.merit:
            best = trial
    return best.reading


def _alternatives(trial: _Trial) -> Iterator[Reading]:
    """Readings that differ in one place, from the last before the fault backwards."""
    forks = {fork.place: fork.ways for fork in reversed(trial.walk.forks) if fork.position <= trial.reach}
    for place, ways in forks.items():
        yield from ({**trial.reading, place: way} for way in range(ways) if way != trial.reading.get(place, 0))
