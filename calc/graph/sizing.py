"""A model at the sizes that a scenario asks for."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from threading import Lock

from calc.dtypes import Shape
from calc.errors import Error, did_you_mean
from calc.graph import remarks
from calc.graph.axes import Axes, Role
from calc.graph.declarations import UNKNOWN_RANK, UNNAMED
from calc.graph.failures import CannotRun, Stuck
from calc.graph.model import Model, Node, SizedGraph, Sizes, TensorInfo, Weight
from calc.graph.program import Program
from calc.graph.rebatching import Reading, Rebatch, best_reading
from calc.graph.rederiving import Rederivation
from calc.graph.resizing import Resize
from calc.graph.searching import USUAL_IMAGE, USUAL_SAMPLES, USUAL_TOKENS, Extents, nearest_working, working_extents
from calc.graph.stored import checked_shape
from calc.graph.walk import Walk
from calc.scenario import Scenario
from calc.units import format_shape

Shapes = tuple[tuple[str, Shape], ...]  # by tensor, in a form that can be a cache's key
Layout = tuple[tuple[Node, ...], Mapping[str, Weight]]

_CACHE_OUTPUT = re.compile(
    r"present|past|cache|state|(^|[._/])([hc]_?(n|out)?|hidden|cell)([._:]?\d+)?$", re.IGNORECASE
)
_CONTROLS = {
    "batch": [Role.BATCH],
    "image": [Role.HEIGHT, Role.WIDTH],
    "sequence": [Role.SEQUENCE],
    "context": [Role.CONTEXT],
}
_MOST_LAYOUTS = 16


def at_sizes(model: Model, scenario: Scenario) -> SizedGraph:
    """Raises CannotRun where the model can't run at these sizes, and `calc.Error` where it has no such control."""
    return model.sizer.sized(model, scenario)


def tensors(model: Model, scenario: Scenario | None = None) -> Mapping[str, TensorInfo]:
    """Every tensor by its ONNX name, with its `shape` and `dtype`, and whether the shape is `exact`."""
    return dict(at_sizes(model, scenario or Scenario()).tensors)


def sizes(model: Model) -> Sizes:
    """The size controls that the model has, at their defaults."""
    return _as_sizes(model.sizer.defaults)


class Sizer:
    """Holds a program and what is known of it. Threads may share one: each walk keeps its state to itself."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._reference = lru_cache(maxsize=2)(self._walk_resized)
        self._reading = lru_cache(maxsize=8)(self._find_reading)
        self._walk = lru_cache(maxsize=4)(self._walk_at)
        self._layouts: dict[tuple[bool, ...], Layout] = {}
        self._lock = Lock()

    @cached_property
    def _axes(self) -> Axes:
        return Axes(self._program)

    @cached_property
    def declared_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        return {
            name: tuple(None if axis == UNNAMED else axis for axis in axes)
            for name, (_, axes) in self._program.declared.items()
            if name and axes is not None
        }

    @cached_property
    def defaults(self) -> Extents:
        """What the file fixes, and for the rest, usual sizes at which the model runs."""
        axes = self._axes
        meanings = [each for each in axes.meanings if each != Role.TOTAL]
        if Role.TOTAL in axes.meanings and Role.SEQUENCE not in meanings:
            meanings.append(Role.SEQUENCE)
        first = {each: baked if (baked := axes.baked(each)) is not None else self._usual(each) for each in meanings}
        free = [each for each in meanings if axes.baked(each) is None]
        return working_extents(first, free, self._attempt) if free else first

    def sized(self, model: Model, scenario: Scenario) -> SizedGraph:
        given = {name: shape for name, shape in scenario.shapes.items() if name in self._axes.by_input}
        overrides = tuple((name, shape) for name, shape in scenario.shapes.items() if name not in given)
        self._check_names(dict(overrides))
        asked = self._asked(scenario)
        implied = self._implied(given)
        extents = {**self.defaults, **implied, **asked}
        shapes = self._shapes(extents, given, asked)
        try:
            walk = self._walk(shapes, overrides)
        except Stuck as stuck:
            where = remarks.describe(extents) if extents and not given else remarks.describe_shapes(dict(shapes))
            cause = f"{model.name} can't run at {where}: {stuck}."
            raise CannotRun(cause, lambda: self._remedy(extents)) from None
        nodes, weights = self._layout(walk)
        chosen = {each: extent for each, extent in extents.items() if each not in asked and each not in implied}
        notes = (
            *remarks.on_sizes(
                self._axes, extents, chosen, {each for each in asked if implied.get(each, asked[each]) != asked[each]}
            ),
            *remarks.on_guesses(walk, dict(overrides)),
        )
        inputs, outputs = tuple(self._axes.by_input), self._program.main.outputs
        caches = self._axes.caches, self._cache_outputs(walk)
        return SizedGraph(model, nodes, inputs, outputs, weights, walk.tensors, *caches, _as_sizes(extents), notes)

    def _usual(self, meaning: str) -> int:
        if meaning == Role.SEQUENCE:
            readers = [
                each
                for each in self._program.inputs
                if Role.SEQUENCE in (a.meaning for a in self._axes.by_input[each.name])
            ]
            waveform = any(
                each.dtype.floating and len(each.axes) == 2 and isinstance(each.axes[1], str) for each in readers[:1]
            )
            return USUAL_SAMPLES if waveform else USUAL_TOKENS
        if meaning == Role.CONTEXT:  # a model that takes one token at a time always has a past
            return USUAL_TOKENS if self._axes.baked(Role.SEQUENCE) == 1 else 0
        return USUAL_IMAGE if meaning in (Role.HEIGHT, Role.WIDTH) else 3 if "channel" in meaning.lower() else 1

    def _check_names(self, overrides: Mapping[str, Shape]) -> None:
        for name, shape in overrides.items():
            stored = self._program.main.stored.get(name)
            if stored and stored.shape != shape:
                raise Error(f"{name!r} is a weight of {format_shape(stored.shape)}. Set the shapes of inputs only.")
            if not stored and not (name and name in self._program.producers):
                inputs = list(self._axes.by_input)
                listed = ", ".join(inputs[:8]) + ", ..." * (len(inputs) > 8)
                raise Error(f"The model has no tensor {name!r}.{did_you_mean(name, inputs)} Its inputs are: {listed}.")

    def _asked(self, scenario: Scenario) -> Extents:
        asked: dict[str, int] = {}
        for control, roles in _CONTROLS.items():
            value = getattr(scenario, control)
            if value is None:
                continue
            if all(role in self.defaults for role in roles):
                asked |= zip(roles, value if isinstance(value, tuple) else (value,), strict=True)
            elif (control, value) not in (("batch", 1), ("context", 0)):
                raise Error(remarks.no_such_control(control, self._program.inputs, _as_sizes(self.defaults)))
        return asked

    def _implied(self, given: Mapping[str, Shape]) -> Extents:
        """The sizes that the shapes of some inputs set for the others."""
        implied: dict[str, int] = {}
        for each in self._program.inputs:
            if (shape := given.get(each.name)) is None:
                continue
            if len(shape) != len(each.axes) and each.axes != UNKNOWN_RANK:
                raise Error(
                    f"The input {each.name!r} has {len(each.axes)} axes, {remarks.declared(each)}, so it can't be "
                    f"{format_shape(shape)}. Give one number for each."
                )
            for axis, extent in zip(self._axes.by_input[each.name], shape, strict=False):
                if axis.meaning:
                    implied.setdefault(axis.meaning, extent)
        if (total := implied.pop(Role.TOTAL, None)) is not None:
            implied.setdefault(Role.SEQUENCE, max(1, total - implied.get(Role.CONTEXT, self.defaults[Role.CONTEXT])))
            implied.setdefault(Role.CONTEXT, max(0, total - implied[Role.SEQUENCE]))
        return implied

    def _shapes(self, extents: Extents, given: Mapping[str, Shape], asked: Extents) -> Shapes:
        """Each input's shape. A control that is asked for wins over a given shape, so that searches can move it."""
        extents = {**extents, Role.TOTAL: extents.get(Role.CONTEXT, 0) + extents.get(Role.SEQUENCE, 0)}
        winning = {*asked, Role.TOTAL} if Role.SEQUENCE in asked or Role.CONTEXT in asked else set(asked)
        shapes = []
        for name, axes in self._axes.by_input.items():
            shape = [extents[axis.meaning] if axis.meaning else axis.baked or 0 for axis in axes]
            if name in given:
                wins = {at: shape[at] for at, axis in enumerate(axes) if axis.meaning in winning}
                shape = [wins.get(at, extent) for at, extent in enumerate(given[name])]
            shapes.append((name, tuple(shape)))
        return tuple(shapes)

    def _attempt(self, extents: Extents) -> Stuck | None:
        try:
            self._walk(self._shapes(extents, {}, {}), ())
        except Stuck as stuck:
            return stuck
        except CannotRun:
            return Stuck(Node("", "", "", (), (), {}, {}), "", (), 0)
        return None

    def _remedy(self, extents: Extents) -> str:
        moved = [roles for roles in _CONTROLS.values() if any(extents.get(r) != self.defaults.get(r) for r in roles)]
        for roles in reversed(moved):
            if found := nearest_working(extents, self.defaults, [r for r in roles if r in extents], self._attempt):
                return remarks.nearest(
                    [{role: each[role] for role in roles if role in each} for each in found], self._axes
                )
        if self._attempt(self.defaults):
            return "Give the shapes of its inputs, or export it again." if self.defaults else "Export it again."
        return f"It runs with inputs of {remarks.describe_shapes(dict(self._shapes(self.defaults, {}, {})))}."

    def _walk_at(self, shapes: Shapes, overrides: Shapes) -> Walk:
        for name, shape in shapes:
            try:
                checked_shape(shape, name)
            except Error:
                raise CannotRun(
                    f"The input {name!r} can't be as large as {format_shape(shape)}. Ask for less."
                ) from None
        batch = next((extent for (_, _, extent) in self._batch_axes(shapes)), None)
        baked = self._axes.baked(Role.BATCH)
        if batch and baked and batch != baked:
            return self._walk_rebatched(shapes, overrides, baked, batch)
        try:
            return self._walk_resized(shapes, overrides)
        except Stuck as stuck:
            # Some files declare a free batch, yet have the one that they were traced with in their Reshapes.
            for traced in (1, 2) if batch and not baked else ():
                if traced != batch:
                    try:
                        return self._walk_rebatched(shapes, overrides, traced, batch or 1)
                    except Stuck:
                        continue
            raise stuck from None

    def _walk_resized(self, shapes: Shapes, overrides: Shapes = ()) -> Walk:
        as_exported = tuple(
            (
                name,
                tuple(extent if axis.baked is None else axis.baked for axis, extent in zip(axes, shape, strict=True)),
            )
            if len(axes := self._axes.by_input[name]) == len(shape)
            else (name, shape)
            for name, shape in shapes
        )
        if as_exported == shapes:
            return _completed(Walk(self._program, dict(overrides)), shapes)
        return _completed(Resize(self._reference(as_exported), dict(overrides)), shapes)

    def _walk_rebatched(self, shapes: Shapes, overrides: Shapes, baked: int, batch: int) -> Walk:
        as_exported = self._with_batch(shapes, baked)
        reading = self._reading(as_exported, baked)
        return _completed(Rebatch(self._reference(as_exported), baked, batch, reading, dict(overrides)), shapes)

    def _find_reading(self, as_exported: Shapes, baked: int) -> Reading:
        batch = baked * 11  # a factor that few other axes have, so that a wrong reading seldom runs by chance
        return best_reading(self._reference(as_exported), baked, dict(self._with_batch(as_exported, batch)), batch)

    def _batch_axes(self, shapes: Shapes) -> list[tuple[str, int, int]]:
        return [
            (name, at, extent)
            for name, shape in shapes
            for at, (axis, extent) in enumerate(zip(self._axes.by_input[name], shape, strict=False))
            if axis.meaning == Role.BATCH
        ]

    def _with_batch(self, shapes: Shapes, batch: int) -> Shapes:
        places = {(name, at) for name, at, _ in self._batch_axes(shapes)}
        return tuple(
            (name, tuple(batch if (name, at) in places else extent for at, extent in enumerate(shape)))
            for name, shape in shapes
        )

    def _layout(self, walk: Walk) -> Layout:
        """The same objects whenever the same branches run, so that later stages can cache on them."""
        key = tuple(walk.branches)
        with self._lock:
            if key not in self._layouts:
                if len(self._layouts) >= _MOST_LAYOUTS:
                    del self._layouts[next(iter(self._layouts))]
                weights = {name: weight for each in walk.weights for name, weight in each.items()}
                self._layouts[key] = tuple(walk.nodes), weights
            return self._layouts[key]

    def _cache_outputs(self, walk: Walk) -> frozenset[str]:
        """Those named as a cache, or else those shaped like a cache input but for their length."""
        outputs = self._program.main.outputs
        if named := [name for name in outputs[1:] if _CACHE_OUTPUT.search(name) and "hidden_state" not in name]:
            return frozenset(name for name in named if self._axes.caches or "present" in name or "past" in name)
        patterns = {
            tuple(None if axis.meaning == Role.CONTEXT else extent for axis, extent in zip(axes, shape, strict=False))
            for axes, shape in ((self._axes.by_input[name], walk.tensors[name].shape) for name in self._axes.caches)
        }
        return frozenset(
            name
            for name in outputs[1:]
            for pattern in patterns
            if len(shape := walk.tensors[name].shape) == len(pattern)
            and all(wanted in (None, extent) for wanted, extent in zip(pattern, shape, strict=True))
        )


def _completed(walk: Walk, shapes: Shapes) -> Walk:
    walk.start(dict(shapes))
    if isinstance(walk, Rederivation):
        walk.restate_targets()
    return walk


def _as_sizes(extents: Extents) -> Sizes:
    image = (extents[Role.HEIGHT], extents[Role.WIDTH]) if Role.HEIGHT in extents and Role.WIDTH in extents else None
    return Sizes(extents.get(Role.BATCH), image, extents.get(Role.SEQUENCE), extents.get(Role.CONTEXT))
