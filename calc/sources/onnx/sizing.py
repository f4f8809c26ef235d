"""A model at the sizes that a scenario asks for."""

from collections.abc import Mapping
from functools import cached_property

from calc.core.dtypes import Shape
from calc.core.errors import Error, did_you_mean
from calc.core.units import format_shape
from calc.network.shapes import CannotRun
from calc.scenario import Scenario
from calc.sources.onnx.failures import Stuck
from calc.sources.onnx.graph import SizedGraph
from calc.sources.onnx.program import Program
from calc.sources.onnx.resizing import controls, remarks
from calc.sources.onnx.resizing.input_axes import Axes, Extents, Role
from calc.sources.onnx.resizing.kv_cache import cache_outputs
from calc.sources.onnx.resizing.size_search import nearest_working, working_extents
from calc.sources.onnx.resizing.walker import Walker
from calc.sources.onnx.shapes.propagation import Walk


class Sizer:
    """Holds a program and what is known of it. Threads may share one: each walk keeps its state to itself."""

    def __init__(self, program: Program, producer: str, opset: int) -> None:
        self._program, self._producer, self._opset = program, producer, opset
        self._axes = Axes(program)
        self._walker = Walker(program, self._axes)

    @cached_property
    def defaults(self) -> Extents:
        """What the file fixes, and for the rest, usual sizes at which the model runs."""
        usual = controls.usual_extents(self._axes)
        free = [meaning for meaning in usual if self._axes.baked.get(meaning) is None]
        return working_extents(usual, free, self._attempt) if free else usual

    def sized(self, model_name: str, scenario: Scenario) -> SizedGraph:
        axes, program = self._axes, self._program
        given = {name: shape for name, shape in scenario.shapes.items() if name in axes.by_input}
        overrides = {name: shape for name, shape in scenario.shapes.items() if name not in given}
        self._check_overrides(overrides)
        asked = controls.asked_extents(scenario, axes, self.defaults)
        implied = controls.implied_extents(given, program.inputs, axes, self.defaults)
        extents = {**self.defaults, **implied, **asked}
        shapes = controls.input_shapes(axes, extents, given, asked)
        try:
            walk = self._walker.at(shapes, tuple(overrides.items()))
        except Stuck as stuck:
            where = remarks.describe_shapes(shapes) if given or not extents else remarks.describe(extents)
            cause = f"{model_name} can't run at {where}: {stuck}."
            raise CannotRun(cause, lambda: self._remedy(extents, overrides)) from None
        if walk.refusal and scenario.framework == "onnxruntime":
            raise CannotRun(
                f"ONNX Runtime can't run {model_name} at {remarks.describe(extents)}: {walk.refusal}.",
                lambda: (
                    "The batch axis is declared free, but the export baked its own in. Export it again at this "
                    "batch, or reshape with -1 or x.shape[0] in the model's code."
                ),
            )
        return SizedGraph(
            producer=self._producer,
            opset=self._opset,
            nodes=walk.nodes,
            declared=program.declared,
            branches=tuple(walk.branches),
            inputs=tuple(axes.by_input),
            outputs=program.main.outputs,
            weights=program.weights,
            tensors=walk.tensors,
            cache_inputs=axes.caches,
            cache_outputs=self._cache_outputs(walk),
            trip_counts=walk.trip_counts,
            sizes=controls.as_sizes(extents),
            notes=(*remarks.on_sizes(axes, extents, implied, asked), *remarks.on_guesses(walk, overrides)),
        )

    def _check_overrides(self, overrides: Mapping[str, Shape]) -> None:
        for name, shape in overrides.items():
            weight = self._program.weights.get(name)
            if weight and weight.shape != shape:
                raise Error(f"{name!r} is a weight of {format_shape(weight.shape)}. Set the shapes of inputs only.")
            if not weight and not (name and name in self._program.producers):
                suggestion, inputs = did_you_mean(name, self._axes.by_input), controls.list_inputs(self._axes)
                raise Error(f"The model has no tensor {name!r}.{suggestion} Its inputs are: {inputs}.")

    def _attempt(self, extents: Extents) -> Stuck | None:
        try:
            self._walker.at(controls.input_shapes(self._axes, extents), ())
        except Stuck as stuck:
            return stuck
        return None

    def _remedy(self, extents: Extents, overrides: Mapping[str, Shape]) -> str:
        if overrides and not self._attempt(extents):
            return f"Check the shape given for {controls.listed([repr(name) for name in overrides])}."
        for roles in reversed(list(controls.CONTROLS.values())):
            moved = [role for role in roles if role in extents]
            if any(extents[role] != self.defaults[role] for role in moved) and self._attempt(extents):
                working = nearest_working(extents, self.defaults, moved, self._attempt)
                if working:
                    return remarks.nearest([{role: each[role] for role in moved} for each in working], self._axes)
        if not self._attempt(self.defaults):
            return f"It runs with {remarks.describe_shapes(controls.input_shapes(self._axes, self.defaults))}."
        if None in self._axes.baked.values():
            return "Give the shapes that its inputs have in use."
        return "The file contradicts itself: export it again."

    def _cache_outputs(self, walk: Walk) -> frozenset[str]:
        patterns = set()
        for name in self._axes.caches:
            pairs = zip(self._axes.by_input[name], walk.tensors[name].shape, strict=False)
            patterns.add(tuple(None if axis.meaning == Role.CONTEXT else extent for axis, extent in pairs))
        return cache_outputs(self._program.main.outputs, walk.tensors, patterns)
