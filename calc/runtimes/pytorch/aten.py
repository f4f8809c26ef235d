"""The differentiable calls that rules are built from, autocast's casts among them."""

from typing import Any, TypeVar

from calc.core.dtypes import FLOAT32, FLOAT64, DType, Shape
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.tensor import Tensor
from calc.traces.events import Part

Operand = TypeVar("Operand", Tensor, Tensor | None)


def pass_through(grad: Tensor, edges: Any, *_: object) -> list[Tensor]:
    """The backward of copies, casts, sums and broadcasts: the engine does what is left to do."""
    return [grad] * len(edges)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else record(x.result_like(dtype), [x], pass_through)


def clone(x: Tensor) -> Tensor:
    return record(x.result_like(), [x], pass_through)


def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous else record(x.contiguous(), [x], pass_through)


def expand(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else record(x.expand(shape), [x], pass_through)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    return record(x.reshape(shape), [x], lambda grad, edges: [grad.reshape(edges[0].shape)])


def permute(x: Tensor, order: Shape) -> Tensor:
    back = tuple(map(order.index, range(x.rank)))
    return record(x.permute(order), [x], lambda grad, _: [grad.permute(back)])


def transpose(x: Tensor) -> Tensor:
    """Of the last two axes."""
    *leading, rows, columns = range(x.rank)
    return permute(x, (*leading, columns, rows))


def to_half(x: Operand) -> Operand:
    """An operand of a call that autocast runs in half precision. A parameter's copy is kept until autocast ends."""
    if x is None or not x.dtype.floating:
        return x
    process = x.storage.process
    if process.autocast is None or x.dtype == FLOAT64:
        return x
    if x.edge is None or x.edge.function.inputs or x.dtype != FLOAT32:
        return cast(x, process.autocast)
    if x not in process.autocast_cache:
        process.autocast_cache[x] = cast(x, process.autocast)
        process.autocast_cache[x].storage.relabel(Part.WEIGHTS)
    copy: Tensor = process.autocast_cache[x]
    return copy


def to_float(x: Operand) -> Operand:
    """An operand of a call that autocast runs in float32."""
    if x is None or x.storage.process.autocast is None or not x.dtype.floating or x.dtype == FLOAT64:
        return x
    return cast(x, FLOAT32)
