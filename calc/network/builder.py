"""Write a network down as its code would run, with no file.

net = Builder()
x = net.input("input", ("batch", 784), FLOAT32)
net.outputs = (net.linear("fc", x, 10),)
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from calc.core.assumptions import Assumptions
from calc.core.dtypes import FLOAT32, DType, Shape
from calc.core.errors import Error
from calc.core.notes import Note
from calc.network.calls import Running, whole
from calc.network.draft import Draft, Hold
from calc.network.layers import NUMBER, Layer, ParameterOrBuffer
from calc.network.model import Model
from calc.network.shapes import Input, Shapes, Sizes, TensorInfo, described, free_extents
from calc.scenario import Scenario

Extent = int | str | Callable[[Sizes], int]  # a number, a field of Sizes, or a formula over them
Extents = tuple[Extent, ...]


class Symbolic(NamedTuple):
    shape: Extents
    dtype: DType


class Builder:
    def __init__(self, dtype: DType = FLOAT32) -> None:
        self.dtype = dtype  # of the weights
        self.layers: list[Layer] = []
        self.state_dict: dict[str, ParameterOrBuffer] = {}
        self.tensors: dict[str, Symbolic] = {}
        self.inputs: list[str] = []
        self.outputs: tuple[str, ...] = ()
        self.carried: dict[str, str] = {}  # the cache input that each of these results is in the next pass
        self.locals: list[tuple[str, tuple[str, ...]]] = []  # tensors that a module holds until it returns
        self._scope: tuple[str, ...] = ()
        self._calls: Counter[str] = Counter()

    def path(self, name: str) -> str:
        return f"{self._scope[-1]}.{name}" if self._scope else name

    @contextmanager
    def module(self, name: str) -> Iterator[None]:
        self._scope += (self.path(name),)
        yield
        self._scope = self._scope[:-1]

    def width(self, tensor: str) -> int:
        extent = self.tensors[tensor].shape[-1]
        assert isinstance(extent, int)
        return extent

    def input(self, name: str, shape: Extents, dtype: DType) -> str:
        self.inputs.append(name)
        self.tensors[name] = Symbolic(shape, dtype)
        return name

    def parameter(
        self, name: str, shape: Shape, dtype: DType | None = None, *, buffer: bool = False, **more: Any
    ) -> str:
        """`more` are further fields of `ParameterOrBuffer`."""
        path = self.path(name)
        self.state_dict[path] = ParameterOrBuffer(path, shape, dtype or self.dtype, parameter=not buffer, **more)
        self.tensors[path] = Symbolic(shape, dtype or self.dtype)
        return path

    def call(
        self,
        kind: str,
        *inputs: str,
        shape: Extents | None = None,
        dtype: DType | None = None,
        named: str = "",
        in_place: bool = False,
        **attributes: Any,
    ) -> str:
        """One layer. Its result is like its first input, unless `shape` or `dtype` says otherwise."""
        name = self._unique(kind)
        first = next((self.tensors[each] for each in inputs if each), Symbolic((), self.dtype))
        output = named or name
        self.tensors[output] = Symbolic(first.shape if shape is None else shape, dtype or first.dtype)
        self.layers.append(Layer(name, kind, inputs, (output,), self._scope, attributes, in_place=in_place))
        return output

    def several(self, kind: str, *inputs: str, shapes: Sequence[Extents], **attributes: Any) -> tuple[str, ...]:
        """One layer with a result of each of these shapes."""
        name = self._unique(kind)
        outputs = tuple(f"{name}:{index}" for index in range(len(shapes)))
        self.tensors.update(zip(outputs, (Symbolic(shape, self.dtype) for shape in shapes), strict=True))
        self.layers.append(Layer(name, kind, inputs, outputs, self._scope, attributes))
        return outputs

    def cache(self, name: str, shape: Extents, dtype: DType | None = None) -> str:
        """An input that the last pass left. `carried` says which result it was there."""
        self.tensors[self.path(name)] = Symbolic(shape, dtype or self.dtype)
        return self.path(name)

    def shape(self, tensor: str) -> Extents:
        return self.tensors[tensor].shape

    def linear(self, name: str, x: str, width: int, *, bias: bool = False, named: str = "") -> str:
        with self.module(name):
            weight = self.parameter("weight", (width, self.width(x)))
            offset = self.parameter("bias", (width,)) if bias else NUMBER
            shape = (*self.tensors[x].shape[:-1], width)
            return self.call("Linear", x, weight, offset, shape=shape, named=named, outputs_axis=0)

    def hold(self, *tensors: str) -> None:
        """They are variables of the module that is running, and live until it returns."""
        self.locals += [(tensor, self._scope) for tensor in tensors]

    def _unique(self, kind: str) -> str:
        name = f"{self._scope[-1]}/{kind}" if self._scope else kind
        self._calls[name] += 1
        return name if self._calls[name] == 1 else f"{name}_{self._calls[name] - 1}"


@dataclass(eq=False, kw_only=True)
class _Built(Draft):
    locals: list[tuple[str, tuple[str, ...]]]

    def variables(self, running: Running) -> Iterator[Hold]:
        last = {call.module: call.stop - 1 for calls in (*running, [whole(self.layers)]) for call in calls}
        return ((tensor, last[module]) for tensor, scope in self.locals if (module := "".join(scope[-1:])) in last)


class _Evaluated(Mapping[str, TensorInfo]):
    """Shapes are worked out when they are asked for, and once for all the tensors that are alike."""

    def __init__(self, symbolic: Mapping[str, Symbolic], sizes: Sizes) -> None:
        self._symbolic, self._sizes = symbolic, sizes
        self._known: dict[Symbolic, TensorInfo] = {}

    def __getitem__(self, name: str) -> TensorInfo:
        symbolic = self._symbolic[name]
        if (info := self._known.get(symbolic)) is None:
            info = self._known[symbolic] = TensorInfo(tuple(map(self._extent, symbolic.shape)), symbolic.dtype)
        return info

    def _extent(self, extent: Extent) -> int:
        if isinstance(extent, str):
            return int(getattr(self._sizes, extent))
        return extent if isinstance(extent, int) else extent(self._sizes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._symbolic)

    def __len__(self) -> int:
        return len(self._symbolic)


def shapes_of(net: Builder, sizes: Sizes, notes: tuple[Note, ...] = (), branches: object = ()) -> Shapes:
    tensors, caches = _Evaluated(net.tensors, sizes), (frozenset(net.carried.values()), frozenset(net.carried))
    return Shapes(
        tuple(net.inputs), net.outputs, tensors, *caches, {}, branches, sizes, notes,
        carried=net.carried, formulas=net.tensors,
    )  # fmt: skip


def draft_of(net: Builder, shapes: Shapes, worst_case: bool) -> Draft:
    layers = [*map(copy, net.layers)]
    return _Built(
        shapes, layers, dict(net.state_dict), net.outputs, assumptions=Assumptions(worst_case), locals=net.locals
    )


def inputs_of(net: Builder) -> tuple[Input, ...]:
    symbolic = ((name, net.tensors[name]) for name in net.inputs)
    return tuple(
        Input(name, dtype, tuple("?" if callable(extent) else extent for extent in shape))
        for name, (shape, dtype) in symbolic
    )


def sizes_asked(model: Model, scenario: Scenario) -> tuple[Sizes, tuple[Note, ...]]:
    """The scenario's sizes, else those of the shapes that it gives, else the model's own with a note."""
    own = {name: size for name, size in asdict(model.default_sizes).items() if size is not None}
    asked = {name: size for name in asdict(Sizes()) if (size := getattr(scenario, name)) is not None}
    inputs = f"Its inputs are: {described(model.inputs)}."
    if lacking := [name for name in asked if name not in own and (name, asked[name]) != ("context", 0)]:
        remedy = f"Leave {lacking[0]} out, and set {' or '.join([*own, 'shapes'])}."
        raise Error(f"The model has no such size, so {lacking[0]} doesn't apply. {inputs} {remedy}")
    asked = free_extents(model.inputs, scenario.shapes, inputs) | asked
    chosen = [(name, size) for name, size in own.items() if name not in asked and size]
    notes = tuple(Note(f"No {name} was given, so {name} {size:,} was chosen.", setting=name) for name, size in chosen)
    return replace(model.default_sizes, **{name: asked[name] for name in asked.keys() & own}), notes


class BuiltModel(Model):
    """One whose layers are the same for every job."""

    def __init__(self, name: str, net: Builder, default_sizes: Sizes) -> None:
        super().__init__(name, inputs_of(net))
        self._net, self._default_sizes = net, default_sizes

    @property
    def default_sizes(self) -> Sizes:
        return self._default_sizes

    def shapes(self, scenario: Scenario) -> Shapes:
        return shapes_of(self._net, *sizes_asked(self, scenario))

    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        return draft_of(self._net, shapes, worst_case)
