"""Sums, means, extrema and sorting."""

from collections.abc import Collection, Sequence

from calc.core.dtypes import FLOAT32, INT64, Shape
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel, pointwise, reduce


@rule("ReduceMean")
def mean_layer(call: Call, x: Tensor) -> Tensor:
    return mean(x, _axes(call, x), call.shape)


def mean(x: Tensor, axes: Collection[int], shape: Shape) -> Tensor:
    """Backward divides the broadcast gradient, which makes it as large as the input."""
    return record(reduce(x, axes, shape), [x], lambda grad, edges: [pointwise(_broadcast(grad, axes, edges[0].shape))])


@rule("ReduceSum")
def total(call: Call, x: Tensor) -> Tensor:
    return summed(x, _axes(call, x), call.shape)


def summed(x: Tensor, axes: Collection[int], shape: Shape) -> Tensor:
    """Backward only broadcasts."""
    dtype = FLOAT32 if x.process.autocast and x.dtype.floating else None
    return record(reduce(x, axes, shape, dtype), [x], lambda grad, edges: [_broadcast(grad, axes, edges[0].shape)])


@rule("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "ReduceLogSum", "ReduceLogSumExp")
def norm(call: Call, x: Tensor) -> Tensor:
    def backward(grad: Tensor, edges: Sequence[Edge], x: Tensor, result: Tensor) -> Gradients:
        quotient = x.result_like(result.dtype)
        return [quotient.result_like()]

    output = reduce(x, _axes(call, x), call.shape, FLOAT32 if call.process.autocast and x.dtype.floating else None)
    return record(output, [x], backward, saved=[x, output])


@rule("ReduceMax", "ReduceMin")
def extremum(call: Call, x: Tensor) -> Tensor:
    """As `max(dim)`, which keeps where each one was."""
    output = reduce(x, _axes(call, x), call.shape)
    return record(output, [x], saved=[output.result_like(INT64)])


@rule("ArgMax", "ArgMin")
def position(call: Call, x: Tensor) -> Tensor:
    output = x.new_empty(call.shape, call.dtype())
    kernel(output, x)
    return output


@rule("TopK")
def top(call: Call, x: Tensor) -> Sequence[Tensor]:
    values, indices = x.new_empty(call.shape), x.new_empty(call.shape, INT64)
    kernel(values, indices, x)
    return record(values, [x], saved=[indices]), indices


@rule("CumSum")
def cumulative_sum(call: Call, x: Tensor) -> Tensor:
    x = aten.to_float(x)
    return record(x.new_result(x.shape), [x])


def _axes(call: Call, x: Tensor) -> Collection[int]:
    axes = call.attribute("axes")
    return {axis % max(x.rank, 1) for axis in axes} if axes else range(x.rank)


def _broadcast(grad: Tensor, axes: Collection[int], shape: Shape) -> Tensor:
    return grad.reshape(tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))).expand(shape)
