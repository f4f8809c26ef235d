"""Choose how to walk a program at given shapes: as it is, or re-deriving what its export baked in."""

from contextlib import suppress
from functools import lru_cache
from math import prod

from calc.sources.onnx.failures import Stuck
from calc.sources.onnx.limits import HIGHEST_RANK, MOST_ELEMENTS
from calc.sources.onnx.program import Program
from calc.sources.onnx.resizing.batch_axis_search import best_reading
from calc.sources.onnx.resizing.controls import Shapes
from calc.sources.onnx.resizing.input_axes import Axes, Role
from calc.sources.onnx.resizing.static_batch import Reading, Rebatch
from calc.sources.onnx.resizing.static_size import Resize
from calc.sources.onnx.shapes.propagation import Walk

_TRACED_BATCHES = (1, 2)
_PROBE_FACTOR = 11  # few other axes have it, so a wrong reading of the batch seldom runs by chance


class Walker:
    def __init__(self, program: Program, axes: Axes) -> None:
        self._program, self._axes = program, axes
        self._batch_axes = {
            name: at
            for name, each in axes.by_input.items()
            for at, axis in enumerate(each)
            if axis.meaning == Role.BATCH
        }
        self.at = lru_cache(maxsize=4)(self._at)
        self._reference = lru_cache(maxsize=2)(self._resized)
        self._reading = lru_cache(maxsize=8)(self._find_reading)

    def _at(self, shapes: Shapes, overrides: Shapes) -> Walk:
        """Raises Stuck."""
        batch, baked = self._batch_of(shapes), self._axes.baked.get(Role.BATCH)
        if batch and baked and batch != baked:
            return self._rebatched(shapes, overrides, baked, batch)
        try:
            return self._resized(shapes, overrides)
        except Stuck as stuck:
            # Some files declare a free batch, yet have the one that they were traced with in their Reshapes.
            for traced in _TRACED_BATCHES:
                if batch and not baked and not overrides and traced != batch:
                    with suppress(Stuck):
                        walk = self._rebatched(shapes, overrides, traced, batch)
                        walk.refusal = str(stuck)
                        return walk
            raise

    def _resized(self, shapes: Shapes, overrides: Shapes = ()) -> Walk:
        as_exported = []
        for name, shape in shapes:
            if len(shape) > HIGHEST_RANK or prod(shape) > MOST_ELEMENTS:
                raise Stuck(f"the input {name!r} would be larger than any tensor can be")
            baked = {at: axis.baked for at, axis in enumerate(self._axes.by_input[name]) if axis.baked is not None}
            as_exported.append((name, tuple(baked.get(at, extent) for at, extent in enumerate(shape))))
        if tuple(as_exported) == shapes:
            walk = Walk(self._program, dict(overrides))
        else:
            walk = Resize(self._reference(tuple(as_exported)), dict(overrides))
        walk.start(dict(shapes))
        return walk

    def _rebatched(self, shapes: Shapes, overrides: Shapes, baked: int, batch: int) -> Walk:
        as_exported = self._with_batch(shapes, baked)
        walk = Rebatch(self._reference(as_exported), baked, batch, self._reading(as_exported, baked), dict(overrides))
        walk.start(dict(shapes))
        return walk

    def _find_reading(self, as_exported: Shapes, baked: int) -> Reading:
        batch = baked * _PROBE_FACTOR
        return best_reading(self._reference(as_exported), baked, dict(self._with_batch(as_exported, batch)), batch)

    def _batch_of(self, shapes: Shapes) -> int | None:
        extents = (shape[at] for name, shape in shapes if (at := self._batch_axes.get(name, len(shape))) < len(shape))
        return next(extents, None)

    def _with_batch(self, shapes: Shapes, batch: int) -> Shapes:
        return tuple(
            (name, tuple(batch if at == self._batch_axes.get(name) else extent for at, extent in enumerate(shape)))
            for name, shape in shapes
        )
