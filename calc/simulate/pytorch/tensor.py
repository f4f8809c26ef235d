"""Tensors without values. As in PyTorch, memory is freed when the last reference to it goes."""

import sys
from math import prod
from typing import TYPE_CHECKING, final

from calc.allocators.events import Event, Part
from calc.dtypes import DType, Shape
from calc.simulate.pytorch import strides as layout
from calc.simulate.pytorch.runtime import Runtime

if TYPE_CHECKING:
    from calc.simulate.pytorch.autograd import Edge


class Storage:
    __slots__ = ("buffer", "gpu", "runtime", "size")

    def __init__(self, runtime: Runtime, size: int, gpu: int) -> None:
        self.runtime, self.size, self.gpu = runtime, size, gpu
        self.buffer = runtime.allocate(size, runtime.part, gpu) if size else None

    def reacquire(self, part: Part) -> None:
        if self.size and not self.buffer:
            self.buffer = self.runtime.allocate(self.size, part, self.gpu)

    def release(self) -> None:
        if self.buffer:
            self.runtime.devices[self.gpu].append(Event(self.buffer, False, self.runtime.moment))
            self.buffer = None

    __del__ = release

    def relabel(self, part: Part) -> None:
        if self.buffer:
            self.buffer.part = part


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
        return self.dtype.bytes_for(prod(self.shape))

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
        return empty(self.storage.runtime, shape, dtype or self.dtype, strides, self.storage.gpu)

    def like(self, dtype: DType | None = None) -> "Tensor":
        """A new tensor with the same order of axes in memory."""
        strides = self.strides if self.is_dense else layout.elementwise(((self.shape, self.strides),))[1]
        return self.new(self.shape, dtype, strides)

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
        return self if self.has_strides(strides) else self.new(self.shape, strides=strides)

    def to(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else self.like(dtype)


def empty(runtime: Runtime, shape: Shape, dtype: DType, strides: Shape | None = None, gpu: int | None = None) -> Tensor:
    storage = Storage(runtime, (prod(shape) * dtype.bits + 7) // 8, runtime.gpu if gpu is None else gpu)
    return Tensor(storage, shape, strides or layout.contiguous(shape), dtype)


def pointwise(*operands: Tensor, dtype: DType | None = None) -> Tensor:
    """The result of an elementwise kernel."""
    shape, strides = layout.elementwise(tuple([(each.shape, each.strides) for each in operands]))
    return operands[0].new(shape, dtype or result_type(*operands), strides)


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
