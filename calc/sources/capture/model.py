"""A model that was captured from a PyTorch module."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from math import prod

from calc.core.dtypes import BFLOAT16, FLOAT32, DType
from calc.core.errors import Error
from calc.core.memo import Memo
from calc.core.notes import Note
from calc.network.draft import Draft
from calc.network.layers import ParameterOrBuffer
from calc.network.model import Model
from calc.network.shapes import CannotRun, Input, Shapes, Sizes, TensorInfo, described, free_extents, on_axes
from calc.scenario import LARGEST_EXTENT, Scenario
from calc.sources.capture.draft import draft_of
from calc.sources.capture.file import to_onnx
from calc.sources.capture.recording import AUTOCAST, FULL, HALF, ForwardPass, Recording, Result, evaluated
from calc.sources.capture.unrolling import unrolled

_AXES = {"batch": ("batch",), "image": ("height", "width"), "sequence": ("sequence",)}  # of each size control
_VOLUME = ("depth", "rows", "columns")
MODES = {"train": "training", "infer": "evaluation"}

_NOTICEABLE = 0.02  # of the parameters
_SEARCHED_CALLS = 20_000  # of a Python loop: about a second's simulation


class CapturedModel(Model):
    def __init__(self, name: str, recording: Recording) -> None:
        self._recording, example = recording, recording.example
        self._axes = _AXES | ({"image": _VOLUME} if "depth" in example and "height" not in example else {})
        self._free = {axis for program in recording.programs for axis in program.free}
        inputs = tuple(
            Input(name, dtype, tuple(example.get(str(axis), axis) if axis not in self._free else axis for axis in axes))
            for name, axes, dtype, _ in recording.programs[0].inputs
        )
        super().__init__(name, inputs, recording.torch_version)
        self._shapes: Memo[Shapes] = Memo(16)
        self._unrolled: Memo[ForwardPass] = Memo(8)

    @property
    def default_sizes(self) -> Sizes:
        return self._sizes(self._recording.example)

    def to_bytes(self) -> bytes:
        return to_onnx(self._recording)

    def largest_simulated(self, size: str) -> int:
        loops = [[each for each in program.repetitions if each.axis == size] for program in self._recording.programs]
        calls = max(sum(each.stop - each.start for each in of_one) for of_one in loops)
        return max(_SEARCHED_CALLS // calls, self._recording.example[size]) if calls else LARGEST_EXTENT

    def shapes(self, scenario: Scenario) -> Shapes:
        key = scenario.key("sizes"), scenario.mode, scenario.precision
        return self._shapes.get(key, lambda: self._shapes_for(scenario))

    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        assert isinstance(shapes.branches, tuple)
        index, observed, trips = shapes.branches
        own = self._recording.float_type
        stored = {
            name: ParameterOrBuffer(name, shape, observed if dtype == own else dtype, parameter, frozen)
            for name, (shape, dtype, parameter, frozen) in self._recording.weights.items()
        }
        draft = draft_of(self._program(index, trips), stored, shapes)
        draft.marked_blocks, draft.notes = frozenset(self._recording.marked_blocks), [*draft.notes, *self.notes]
        return draft

    @property
    def trains(self) -> bool:
        return "train" in self._recording.variants

    @cached_property
    def notes(self) -> list[Note]:
        """Of a large part that never ran, as a vision tower does not without an image."""
        read = {name for program in self._recording.programs for step in program.steps for name in step.inputs}
        sizes = {name: prod(each.shape) for name, each in self._recording.weights.items() if each.parameter}
        unread = {name: size for name, size in sizes.items() if name not in read}
        if sum(unread.values()) <= _NOTICEABLE * sum(sizes.values()):
            return []
        largest = max(unread, key=unread.__getitem__).split(".")
        paths = (".".join(largest[: depth + 1]) for depth in range(len(largest)))
        part = next(path for path in paths if not any(f"{name}.".startswith(f"{path}.") for name in read))
        text = f"{part} never ran, so only its weights are counted. If your job uses it, capture it with that input."
        return [Note(text, guess=True)]

    def _program(self, index: int, trips: tuple[tuple[str, int], ...]) -> ForwardPass:
        return self._unrolled.get((index, trips), lambda: unrolled(self._recording.programs[index], dict(trips)))

    def _shapes_for(self, scenario: Scenario) -> Shapes:
        index, observed, notes = self._variant(scenario)
        program, example = self._recording.programs[index], self._recording.example
        asked = self._asked(scenario)
        extents = {**example, **asked}
        notes += self._size_notes(program, asked, scenario.mode)
        looped = dict.fromkeys(each.axis for each in program.repetitions)
        trips = tuple((axis, extents[axis] - _observed(program, axis, example)) for axis in looped)
        program = self._program(index, trips)
        half = scenario.float_type if scenario.float_type and scenario.float_type.bits == 16 else None
        observed_half = self._recording.float_type if self._recording.float_type.bits == 16 else BFLOAT16
        tensors = _tensors(program, extents, {observed_half: half} if half and observed != observed_half else {})
        tensors |= {name: TensorInfo(each.shape, each.dtype) for name, each in self._recording.weights.items()}
        given, none = _inputs(program, tensors, extents.get("batch", 1)), frozenset[str]()
        tensors, inputs = tensors | given, tuple(given)
        branches, sizes = (index, observed, trips), self._sizes(extents)
        return Shapes(inputs, program.answers + program.held, tensors, none, none, {}, branches, sizes, tuple(notes))

    def _variant(self, scenario: Scenario) -> tuple[int, DType, list[Note]]:
        """The program for this job, and the type that the weights had when it was observed."""
        recording, own = self._recording, self._recording.float_type
        variants = recording.variants.get(scenario.mode)
        if variants is None and scenario == Scenario():  # only the sizes are asked for
            variants = recording.variants["train"]
        if variants is None:
            where = recording.failures.get(scenario.mode, "its forward pass")
            remedy = "Capture it with the inputs that it takes in that mode, or give the whole script to vramplan run."
            raise Error(f"When it was captured, the module failed in {MODES[scenario.mode]} mode, in {where}. {remedy}")
        as_stored = HALF if own.bits == 16 else FULL
        wanted = AUTOCAST if scenario.autocast else HALF if (scenario.float_type or own).bits == 16 else FULL
        if wanted not in variants:
            text = f"The module's code did not run in {scenario.precision}, so its casts are taken from {own}."
            return variants[as_stored], own, [Note(text, guess=True, setting="precision")]
        if variants[wanted] == variants[as_stored]:
            return variants[wanted], own, []
        return variants[wanted], BFLOAT16 if wanted == HALF else FLOAT32, []

    def _sizes(self, extents: Mapping[str, int]) -> Sizes:
        batch, sequence = (extents[axis] if axis in self._free else None for axis in ("batch", "sequence"))
        image = self._axes["image"]
        return Sizes(batch, tuple(extents[axis] for axis in image) if self._free.issuperset(image) else None, sequence)

    def _asked(self, scenario: Scenario) -> dict[str, int]:
        inputs = described(self.inputs)
        remedy = f"Its inputs are: {inputs}. For other sizes, capture it with inputs of those."
        asked = free_extents(self.inputs, scenario.shapes, remedy)
        if scenario.context:
            raise Error(f"A captured model has no context to set. Leave it out. {remedy}")
        for control, axes in self._axes.items():
            if size := getattr(scenario, control):
                given = on_axes(axes, size, inputs)
                if not (self._free.issuperset(axes) or given.items() <= self._recording.example.items()):
                    raise Error(f"The module did not run alike at another {control} size, or has none. {remedy}")
                asked |= given
        return asked

    def _size_notes(self, program: ForwardPass, asked: Mapping[str, int], mode: str) -> Iterator[Note]:
        example = self._recording.example
        for control, axes in self._axes.items():
            if self._free.issuperset(axes) and axes[-1] not in asked:
                size = "×".join(f"{example[axis]:,}" for axis in axes)
                yield Note(f"No {control} was given, so the example's {control} of {size} was taken.", setting=control)
        for axis in program.free:
            if axis not in asked and axis not in chain(*self._axes.values()):
                yield Note(f"The axis {axis} is the example's, {example[axis]:,}.", setting="shapes")
        for axis, extent in asked.items():
            if extent != example[axis] and axis not in program.free:
                cause = f"In {MODES[mode]} mode, the module did not run alike at another {axis}."
                raise Error(f"{cause} Leave it at {example[axis]:,}, or capture it at {extent:,}.")
            if (extent - example[axis]) % (step := program.free.get(axis, 1)):
                text = f"The module was seen to run only where {axis} changes in steps of {step} from {example[axis]}."
                yield Note(f"{text} It may refuse {extent}.", guess=True)
        if asked.get("batch", example.get("batch")) != example.get("batch"):
            for name, shape, *_ in program.inputs:
                if shape and "batch" not in shape and name not in chain(*program.samples):
                    yield Note(f"The input {name} is taken to be as large as the example at any batch.", guess=True)


def _observed(program: ForwardPass, axis: str, example: Mapping[str, int]) -> int:
    """A batch of one is observed as two, since it can't be told from an axis that is broadcast."""
    return max(example[axis], 2) if axis == "batch" and axis in program.free else example[axis]


def _inputs(program: ForwardPass, tensors: Mapping[str, TensorInfo], batch: int) -> dict[str, TensorInfo]:
    """A list with an item for each sample is cut short, or gets more items like its last."""
    inputs = {each.name: tensors[each.name] for each in program.inputs}
    if surplus := {*chain(*program.samples[batch:])}:
        for name in surplus.difference(*(step.inputs for step in program.steps)):
            del inputs[name]
    elif program.samples:
        further = range(1, batch - len(program.samples) + 1)
        inputs |= {f"{name} (batch +{count})": inputs[name] for count in further for name in program.samples[-1]}
    return inputs


def _tensors(program: ForwardPass, axes: Mapping[str, int], retyped: Mapping[DType, DType]) -> dict[str, TensorInfo]:
    extents, guessed = dict(axes), set[str]()
    for name, formula in program.formulas.items():
        extents[name] = formula.value(extents)
        if not (formula.exact and guessed.isdisjoint(chain(*formula.terms))):
            extents[name] = max(extents[name], 1)
            guessed.add(name)
    alike: dict[object, TensorInfo] = {}

    def info(result: Result) -> TensorInfo:
        _, symbolic, dtype, _ = result
        if (known := alike.get((symbolic, dtype))) is None:
            shape = evaluated(symbolic, extents)
            if any(extent < 1 for each, extent in zip(symbolic, shape, strict=True) if isinstance(each, str)):
                raise CannotRun(f"At these sizes nothing is left of {result.name}. Give larger ones.")
            known = alike[symbolic, dtype] = TensorInfo(shape, retyped.get(dtype, dtype), guessed.isdisjoint(symbolic))
        return known

    return {each.name: info(each) for each in chain(program.inputs, *(step.outputs for step in program.steps))}
