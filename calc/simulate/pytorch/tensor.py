"""Tensors without values. As in PyTorch, memory is freed when the last reference to it goes."""

import sys
from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import final

from calc.devices.reduction import reduction_scratch
from calc.dtypes import DType, Shape
from calc.simulate.pytorch import strides as layout
from calc.simulate.pytorch.runtime import Runtime
from calc.traces.events import Part


class Storage:
    __slots__ = ("buffer", "gpu", "runtime", "size")

    def __init__(self, runtime: Runtime, size: int, gpu: int) -> None:
        self.runtime, self.size, self.gpu = runtime, size, gpu
        self.buffer = runtime.allocate(size, runtime.part, gpu) if size else None

    def reacquire(self, part: Part) -> None:
        if self.size and self.buffer is None:
            self.buffer = self.runtime.allocate(self.size, part, self.gpu)

    def release(self) -> None:
        if self.buffer is not None:
            self.runtime.logs[self.gpu] += ~self.buffer, self.runtime.moment
            self.buffer = None

    __del__ = release

    def relabel(self, part: Part) -> None:
        if self.buffer is not None:
            self.runtime.buffers.parts[self.buffer] = part


@final
class Tensor:
    """The methods here record nothing for backward; those in `aten` do."""

    __slots__ = ("dtype", "edge", "is_view", "shape", "storage", "strides")

    def __init__(self, storage: Storage, shape: Shape, strides: Shape, dtype: DType, is_view: bool = False) -> None:
        self.storage, self.shape, self.strides, self.dtype, self.is_view = storage, shape, strides, dtype, is_view
        self.edge: Edge | None = None  # where its gradient goes, if it needs one

    @property
    def runtime(self) -> Runtime:
        return self.storage.runtime

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return (prod(self.shape) * self.dtype.bits + 7) // 8

    @property
    def is_dense(self) -> bool:
        return layout.is_dense(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(layout.contiguous(self.shape))

    @property
    def is_channels_last(self) -> bool:
        return layout.suggests_channels_last(self.shape, self.strides)

    @property
    def is_sole_owner(self) -> bool:
        """Whether no other tensor shares its memory. A view counts as sharing with its base."""
        return not self.is_view and _references(self) == _REFERENCES_OF_ONE_OWNER

    def has_strides(self, strides: Shape) -> bool:
        return self.strides == strides or layout.equivalent(self.shape, self.strides, strides)

    def new(self, shape: Shape, dtype: DType | None = None, strides: Shape | None = None) -> "Tensor":
        dtype, source = dtype or self.dtype, self.storage
        storage = Storage(source.runtime, (prod(shape) * dtype.bits + 7) // 8, source.gpu)
        return Tensor(storage, shape, strides or layout.contiguous(shape), dtype)

    def like(self, dtype: DType | None = None) -> "Tensor":
        """A new tensor with the same order of axes in memory."""
        return self.new(self.shape, dtype, layout.preserved(self.shape, self.strides))

    def formatted(self, shape: Shape, channels_last: bool, dtype: DType | None = None) -> "Tensor":
        return self.new(shape, dtype, layout.channels_last(shape) if channels_last else None)

    def detach(self) -> "Tensor":
        return Tensor(self.storage, self.shape, self.strides, self.dtype, self.is_view)

    def view(self, shape: Shape, strides: Shape) -> "Tensor":
        return Tensor(self.storage, shape, strides, self.dtype, is_view=True)

    def permute(self, order: Shape) -> "Tensor":
        return self.view(tuple([self.shape[axis] for axis in order]), tuple([self.strides[axis] for axis in order]))

    def expand(self, shape: Shape) -> "Tensor":
        return self.view(shape, layout.broadcast(self.shape, self.strides, shape))

    def reshape(self, shape: Shape) -> "Tensor":
        strides = layout.viewed(self.shape, self.strides, shape)
        return self.new(shape) if strides is None else self.view(shape, strides)

    def contiguous(self, channels_last: bool = False) -> "Tensor":
        strides = layout.channels_last(self.shape) if channels_last else layout.contiguous(self.shape)
        return self if strides == self.strides or self.has_strides(strides) else self.new(self.shape, strides=strides)

    def to(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else self.like(dtype)


Gradients = Sequence[Tensor | None]
# Called with the output's gradient, the inputs' edges (None where no gradient is wanted), and what was saved.
# It must close over no tensor: whatever it needs is saved, so that it is counted and freed.
Backward = Callable[..., Gradients]


class Function:
    """One node of the tape."""

    __slots__ = ("backward", "gpu", "gradients", "inputs", "moment", "order", "recompute", "saved", "several")

    def __init__(self, runtime: Runtime, backward: Backward, inputs: Sequence["Edge | None"], outputs: int) -> None:
        self.backward, self.inputs, self.moment, self.gpu = backward, inputs, runtime.moment, runtime.gpu
        self.gradients: list[Tensor | None] = [None] * outputs
        self.saved: Sequence[Tensor | None] = ()
        self.several = outputs > 1
        self.order = 0  # the engine runs the latest first; 0 for a parameter that this pass has not used yet
        self.recompute: Callable[[], Gradients] | None = None  # stands for `saved` under checkpointing


@final
class Edge:
    """A tensor as the tape knows it: no memory, only where its gradient goes and what that looks like."""

    __slots__ = ("dtype", "function", "index", "shape", "strides")

    def __init__(self, function: Function, index: int, tensor: Tensor) -> None:
        self.function, self.index = function, index
        self.shape, self.strides, self.dtype = tensor.shape, tensor.strides, tensor.dtype


def empty(runtime: Runtime, shape: Shape, dtype: DType, strides: Shape | None = None, gpu: int | None = None) -> Tensor:
    storage = Storage(runtime, (prod(shape) * dtype.bits + 7) // 8, runtime.gpu if gpu is None else gpu)
    return Tensor(storage, shape, strides or layout.contiguous(shape), dtype)


def pointwise(*operands: Tensor, dtype: DType | None = None) -> Tensor:
    """The result of an elementwise kernel."""
    shape, strides = layout.elementwise(tuple([(each.shape, each.strides) for each in operands]))
    return operands[0].new(shape, dtype or result_type(*operands), strides)


def reduce(x: Tensor, axes: Collection[int], shape: Shape, dtype: DType | None = None) -> Tensor:
    """The result of a sum or a mean."""
    output = x.new(shape, dtype)
    if x.elements and (scratch := reduction_scratch(x.shape, x.strides, x.dtype.bits // 8 or 1, frozenset(axes))):
        x.runtime.scratch(*scratch, gpu=x.storage.gpu)
    return output


def result_type(*operands: Tensor) -> DType:
    """The widest type of the highest kind. A tensor without axes counts for its kind alone."""
    dtype = operands[0].dtype
    for each in operands:
        if each.dtype != dtype:
            return max(operands, key=lambda each: (each.dtype.floating, bool(each.shape), each.dtype.bits)).dtype
    return dtype


def _references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.storage)


# Measured, since what getrefcount itself adds differs between versions of Python.
_REFERENCES_OF_ONE_OWNER = _references(Tensor(object(), (), (), DType("", 0)))  # type: ignore[arg-type]
