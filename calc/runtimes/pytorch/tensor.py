"""Tensors without values. As in PyTorch, memory is freed when the last reference to it goes.

A call that makes a tensor also records the kernel that fills it. Only `empty` and its kin leave that to the caller.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from math import gcd, isqrt, prod
from typing import final

from calc.core.dtypes import DType, Shape
from calc.devices.kernels import shapes
from calc.devices.kernels.reduction import reduction_scratch
from calc.devices.kernels.work import ELEMENTWISE, IN_VECTORS, REDUCTION, STRIDED, TRANSPOSING, Work
from calc.runtimes.pytorch import strides as layout
from calc.runtimes.pytorch.process import Process
from calc.traces.events import Part


class Storage:
    __slots__ = ("buffer", "gpu", "process", "size")

    def __init__(self, process: Process, size: int, gpu: int) -> None:
        self.process, self.size, self.gpu = process, size, gpu
        self.buffer = process.allocate(size, process.part, gpu) if size else None

    def reacquire(self, part: Part) -> None:
        if self.size and self.buffer is None:
            self.buffer = self.process.allocate(self.size, part, self.gpu)

    def release(self) -> None:
        if self.buffer is not None:
            self.process.logs[self.gpu] += ~self.buffer, self.process.moment
            self.buffer = None

    __del__ = release

    def relabel(self, part: Part) -> None:
        if self.buffer is not None:
            self.process.buffers.parts[self.buffer] = part


@final
class Tensor:
    """The methods here record nothing for backward; those in `aten` do."""

    __slots__ = ("dtype", "edge", "is_view", "shape", "storage", "strides")

    def __init__(self, storage: Storage, shape: Shape, strides: Shape, dtype: DType, is_view: bool = False) -> None:
        self.storage, self.shape, self.strides, self.dtype, self.is_view = storage, shape, strides, dtype, is_view
        self.edge: Edge | None = None  # where its gradient goes, if it needs one

    @property
    def process(self) -> Process:
        return self.storage.process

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

    def new_empty(self, shape: Shape, dtype: DType | None = None, strides: Shape | None = None) -> "Tensor":
        """Memory on the same GPU, which nothing has written yet."""
        dtype, source = dtype or self.dtype, self.storage
        storage = Storage(source.process, (prod(shape) * dtype.bits + 7) // 8, source.gpu)
        return Tensor(storage, shape, strides or layout.contiguous(shape), dtype)

    def empty_like(self, dtype: DType | None = None) -> "Tensor":
        """With the same order of axes in memory."""
        return self.new_empty(self.shape, dtype, layout.preserved(self.shape, self.strides))

    def new_empty_formatted(self, shape: Shape, channels_last: bool, dtype: DType | None = None) -> "Tensor":
        return self.new_empty(shape, dtype, layout.channels_last(shape) if channels_last else None)

    def new_result(self, shape: Shape, dtype: DType | None = None, strides: Shape | None = None) -> "Tensor":
        """The result of a kernel that takes each element from somewhere in this tensor."""
        output = self.new_empty(shape, dtype, strides)
        if elements := prod(shape):
            read = min(elements * self.dtype.bits // 8, self.storage.size)
            work = ELEMENTWISE if not self.shape else TRANSPOSING if _transposes(output, self) else STRIDED
            launch(work, 2 * elements, read + output.storage.size, (output, self))
        return output

    def result_like(self, dtype: DType | None = None) -> "Tensor":
        """The result of an elementwise kernel or a cast, with the same order of axes in memory."""
        output = self.empty_like(dtype)
        if output.dtype.bits < self.dtype.bits and output.strides == self.strides:  # only narrowing loads vectors
            kernel(output, self, work=IN_VECTORS)
        else:
            elementwise_kernel(output, self)
        return output

    def new_result_formatted(self, shape: Shape, channels_last: bool) -> "Tensor":
        return self.new_result(shape, strides=layout.channels_last(shape) if channels_last else None)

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
        return self.new_result(shape) if strides is None else self.view(shape, strides)

    def contiguous(self, channels_last: bool = False) -> "Tensor":
        strides = layout.channels_last(self.shape) if channels_last else layout.contiguous(self.shape)
        return (
            self
            if strides == self.strides or self.has_strides(strides)
            else self.new_result(self.shape, strides=strides)
        )

    def to(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else self.result_like(dtype)


Gradients = Sequence[Tensor | None]
# Called with the output's gradient, the inputs' edges (None where no gradient is wanted), and what was saved.
# It must close over no tensor: whatever it needs is saved, so that it is counted and freed.
Backward = Callable[..., Gradients]


class Function:
    """One node of the tape."""

    __slots__ = ("backward", "gpu", "gradients", "inputs", "moment", "order", "recompute", "saved", "several")

    def __init__(self, process: Process, backward: Backward, inputs: Sequence["Edge | None"], outputs: int) -> None:
        self.backward, self.inputs, self.moment, self.gpu = backward, inputs, process.moment, process.gpu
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


def empty(process: Process, shape: Shape, dtype: DType, strides: Shape | None = None, gpu: int | None = None) -> Tensor:
    storage = Storage(process, (prod(shape) * dtype.bits + 7) // 8, process.gpu if gpu is None else gpu)
    return Tensor(storage, shape, strides or layout.contiguous(shape), dtype)


def pointwise(*operands: Tensor, dtype: DType | None = None) -> Tensor:
    """The result of an elementwise kernel."""
    shape, strides = layout.elementwise(tuple([(each.shape, each.strides) for each in operands]))
    output = operands[0].new_empty(shape, dtype or result_type(*operands), strides)
    elementwise_kernel(output, *operands)
    return output


def elementwise_kernel(output: Tensor, *operands: Tensor) -> None:
    """It loads whole vectors only where all its tensors are laid out alike. In place, `output` is an operand too."""
    size = output.storage.size
    for each in operands:
        if each.storage.size != size or each.strides != output.strides or each.shape != output.shape:
            transposes = any(_transposes(output, operand) for operand in operands)
            return kernel(output, *operands, work=TRANSPOSING if transposes else STRIDED)
    return launch(ELEMENTWISE, 0, size * (1 + len(operands)), (output, *operands))


def _transposes(output: Tensor, x: Tensor) -> bool:
    """Whether the axis along which `output` is packed is one that `x` has gaps in."""
    if output.shape != x.shape:
        return output.strides[-1:] == (1,) and x.strides[-1:] > (1,) and output.elements == x.elements
    return any(
        own == 1 < other and extent > 1 for own, other, extent in zip(output.strides, x.strides, x.shape, strict=False)
    )


def kernel(first: Tensor, *others: Tensor | None, work: Work = STRIDED, flops: float | None = None) -> None:
    """One that reads or writes each of these once. A tensor that it passes over twice is named twice."""
    elements, moved, tensors = 0, 0, (first, *others)
    for each in tensors:
        if each:
            count = prod(each.shape)
            elements = count if count > elements else elements
            moved += min(count * each.dtype.bits // 8, each.storage.size)  # a broadcast is read from the cache
    launch(work, 2 * elements if flops is None else flops, moved, tensors)


def launch(work: Work, flops: float, moved: float, tensors: Sequence[Tensor | None]) -> None:
    """Record a kernel with the tensors that it touches, of which the first is no None."""
    assert tensors[0]
    process = tensors[0].storage.process
    if process.dataflow is not None:
        work = Work(*work)  # an object of its own, by which its row is known again
        buffers = [each.storage.buffer for each in tensors if each and each.storage.buffer is not None]
        process.dataflow.append((len(process.kernels.log), process.moment, work, buffers))
    process.kernels.log += process.moment, work, flops, moved


def cublas_kernel(output: Tensor, a: Tensor, b: Tensor) -> None:
    """A matrix product, or a batch of them. The sizes tell the work, however the operands are transposed."""
    output.storage.process.use_cublas()
    strides = output.strides[-2:] + a.strides[-2:] + b.strides[-2:]
    launch(*_product_cost(output.shape, a.shape, b.shape, strides, a.dtype, output.dtype), (output, a, b))


@lru_cache(maxsize=4096)
def _product_cost(
    output: Shape, a: Shape, b: Shape, strides: Shape, dtype: DType, output_type: DType
) -> tuple[Work, int, int]:
    batch = prod(output[:-2]) if len(b) > 2 else 1
    volume = isqrt(prod(output + a + b) // max(batch, 1))  # each extent is in two of the three
    moved = dtype.bytes_for(prod(a) + prod(b)) + output_type.bytes_for(prod(output))
    alignment = gcd(shapes.VECTOR_BYTES, *(dtype.bytes_for(each) for each in strides if each > 1))
    outputs = batch, prod(output[:-1]) // max(batch, 1), prod(output[-1:])
    return shapes.product(dtype, outputs, volume // max(prod(output), 1), alignment), 2 * volume, moved


def reduce(x: Tensor, axes: Collection[int], shape: Shape, dtype: DType | None = None) -> Tensor:
    """The result of a sum or a mean."""
    output = x.new_empty(shape, dtype)
    kernel(output, x, work=REDUCTION)
    if x.elements:
        scratch = reduction_scratch(x.shape, x.strides, x.dtype.bits // 8 or 1, frozenset(axes))
        x.process.scratch(*scratch, gpu=x.storage.gpu)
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
