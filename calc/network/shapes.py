"""A model's tensors at the sizes asked."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

from numpy.typing import NDArray

from calc.core.dtypes import DType, Shape
from calc.core.errors import Error, did_you_mean
from calc.core.notes import Note
from calc.core.units import format_shape


@dataclass(frozen=True, slots=True)
class TensorInfo:
    shape: Shape
    dtype: DType
    exact: bool = True  # otherwise the shape is a bound or an assumption
    value: NDArray[Any] | None = field(default=None, compare=False)  # where small, and known from the model and sizes
    largest: int | None = None  # of a run of positions, which may be too long to have a value
    items: "tuple[TensorInfo, ...] | None" = None  # of a list of tensors, whose shape is then (all their elements,)
    borrowed: bool = False  # no shape rule had an answer, so the shape need not suit the operator at all

    @property
    def known(self) -> bool:
        """Whether it has a value that rests on no guess."""
        return self.exact and self.value is not None

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_for(prod(self.shape))


@dataclass(frozen=True, slots=True)
class Input:
    """A tensor that the caller feeds, as the model declares it."""

    name: str
    dtype: DType
    axes: tuple[int | str, ...]  # an extent, or the name of a free axis ("?" where it has none)


@dataclass(frozen=True)
class Sizes:
    """The size controls that a model has, and their values. One that it lacks is None."""

    batch: int | None = None
    image: Shape | None = None  # height and width, after the depth of a volume or the frames of a clip
    sequence: int | None = None
    context: int | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in ("batch", "image", "sequence", "context") if getattr(self, name) is not None)


def described(inputs: Sequence[Input]) -> str:
    return ", ".join(f"{each.name} ({'×'.join(map(str, each.axes))})" for each in inputs)


def free_extents(inputs: Sequence[Input], shapes: Mapping[str, Shape], remedy: str) -> dict[str, int]:
    """What shapes that were given outright make of the inputs' free axes."""
    declared, extents = {each.name: each.axes for each in inputs}, dict[str, int]()
    for name, shape in shapes.items():
        if name not in declared:
            raise Error(f"The model has no input {name!r}.{did_you_mean(name, declared)} {remedy}")
        pairs = list(zip(declared[name], shape, strict=False))
        if len(shape) != len(declared[name]) or any(axis != extent for axis, extent in pairs if isinstance(axis, int)):
            raise Error(f"{name!r} can't be {format_shape(shape)}. {remedy}")
        extents |= {axis: extent for axis, extent in pairs if isinstance(axis, str)}
    return extents


def on_axes(axes: Sequence[str], size: int | Shape, inputs: str) -> dict[str, int]:
    """A size control's extents by axis. A height and a width alone leave a volume's depth as it is."""
    extents = size if isinstance(size, tuple) else (size,)
    if len(extents) > len(axes):
        raise Error(
            f"The model's images have no depth, so image can't be {format_shape(extents)}. Give height by width, "
            f"without channels, or set shapes. Its inputs are: {inputs}."
        )
    return dict(zip(axes[-len(extents) :], extents, strict=True))


@dataclass(frozen=True, eq=False)
class Shapes:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tensors: Mapping[str, TensorInfo]  # every input, weight and result
    cache_inputs: frozenset[str]  # the inputs that carry a KV cache or a recurrent state
    cache_outputs: frozenset[str]
    trip_counts: Mapping[str, int]  # of each loop, by its name
    branches: Hashable  # equal wherever the same layers run
    sizes: Sizes
    notes: tuple[Note, ...]
    carried: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # the input that a cache output becomes
    # Where the source has them. Tensors with equal ones have equal shapes at every size.
    formulas: Mapping[str, Hashable] = field(default_factory=dict, kw_only=True)


class CannotRun(Error):
    """The model can't run at the sizes asked, though it may at others."""

    def __init__(self, cause: str, find_remedy: Callable[[], str] = str) -> None:
        super().__init__(cause)
        self._find_remedy = find_remedy

    @cached_property
    def _message(self) -> str:
        """Looking for sizes that work takes many passes, which a search that only catches the error is spared."""
        return f"{self.args[0]} {self._find_remedy()}".strip()

    def __str__(self) -> str:
        return self._message

    def __reduce__(self) -> tuple[type["CannotRun"], tuple[str]]:
        return CannotRun, (str(self),)
