"""Pooling and resampling."""

from collections.abc import Sequence

from calc.core.dtypes import INT64
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.reductions import mean
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel


@rule("MaxPool", "GlobalMaxPool")
def max_pool(call: Call, x: Tensor) -> Sequence[Tensor]:
    """The kernel writes an int64 index beside each maximum, even without gradients."""
    output, indices = (x.new_empty_formatted(call.shape, x.is_channels_last, dtype) for dtype in (x.dtype, INT64))
    kernel(x.contiguous(x.is_channels_last), output, indices)
    return record(output, [x], _spread, saved=[x, indices]), indices


@rule("AveragePool", "LpPool", "GlobalLpPool")
def average_pool(call: Call, x: Tensor) -> Tensor:
    output = x.new_empty_formatted(call.shape, x.is_channels_last)
    kernel(x.contiguous(x.is_channels_last), output)
    return record(output, [x], _spread, saved=[x])


@rule("GlobalAveragePool")
def global_average_pool(call: Call, x: Tensor) -> Tensor:
    """Adaptive pooling to one element is a mean."""
    return mean(x, range(2, x.rank), call.shape)


@rule("Resize", "Upsample")
def interpolate(call: Call, x: Tensor) -> Tensor:
    """Backward needs only the sizes."""
    x = aten.to_float(x)

    def backward(grad: Tensor, edges: Sequence[Edge]) -> Gradients:
        result = grad.new_result_formatted(edges[0].shape, grad.is_channels_last)
        grad.contiguous(grad.is_channels_last)
        return [result]

    output = x.new_result_formatted(call.shape, x.is_channels_last)
    x.contiguous(x.is_channels_last)
    return record(output, [x], backward)


@rule("GridSample", "RoiAlign", "MaxRoiPool", "MaxUnpool", "DeformConv")
def sample(call: Call, *inputs: Tensor | None) -> Tensor:
    x, *others = (aten.to_float(tensor) for tensor in inputs)
    assert x
    return record(x.new_result(call.shape), [x, *others], saved=[x, *others])


def _spread(grad: Tensor, edges: Sequence[Edge], x: Tensor, *indices: Tensor) -> Gradients:
    last = x.is_channels_last
    result = grad.new_result_formatted(x.shape, last)
    packed = x.contiguous(last), grad.contiguous(last)
    kernel(result, packed[1], *indices)  # after the one that fills it with zeros
    return [result]
