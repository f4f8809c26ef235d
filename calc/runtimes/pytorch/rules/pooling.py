"""Pooling and resampling."""

from collections.abc import Sequence
from math import ceil, prod

from calc.core.dtypes import INT64
from calc.devices.kernels.work import POOLING, STRIDED, KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.reductions import mean
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel

_THREADS = 1024  # of a block
# What an element costs on an H200, against the forward kernel's over a contiguous tensor.
_FROM_INDICES, _FROM_WINDOWS, _CHANNELS_LAST = 0.6, 1.3, 4.0


@rule("MaxPool", "GlobalMaxPool")
def max_pool(call: Call, x: Tensor) -> Sequence[Tensor]:
    """The kernel writes an int64 index beside each maximum, even without gradients."""
    output, indices = (x.new_empty_formatted(call.shape, x.is_channels_last, dtype) for dtype in (x.dtype, INT64))
    kernel(x.contiguous(x.is_channels_last), output, indices, work=POOLING, flops=output.elements)
    return record(output, [x], _spread, saved=[x, indices]), indices


@rule("AveragePool", "LpPool", "GlobalLpPool")
def average_pool(call: Call, x: Tensor) -> Tensor:
    output = x.new_empty_formatted(call.shape, x.is_channels_last)
    kernel(x.contiguous(x.is_channels_last), output, work=POOLING, flops=output.elements)
    return record(output, [x], _spread, saved=[x])


@rule("GlobalAveragePool")
def global_average_pool(call: Call, x: Tensor) -> Tensor:
    """Adaptive pooling to one element is a mean."""
    return mean(x, range(2, x.rank), call.shape)


@rule("Resize", "Upsample")
def interpolate(call: Call, x: Tensor) -> Tensor:
    """Backward needs only the sizes."""
    x = aten.to_float(x)
    doubles = call.shape[-1:] == tuple(2 * each for each in x.shape[-1:])  # earlier captures don't tell the mode
    blends = call.attribute("mode", "nearest" if doubles else "linear") != "nearest"

    def backward(grad: Tensor, edges: Sequence[Edge]) -> Gradients:
        result = grad.new_empty_formatted(edges[0].shape, grad.is_channels_last)
        queue = (grad.elements / max(result.elements, 1)) ** 0.5  # of neighbours that add to the same element
        kernel(result, grad, work=Work(KernelKind.SCATTER, overhead=queue) if blends else STRIDED)
        grad.contiguous(grad.is_channels_last)
        return [result]

    output = x.new_empty_formatted(call.shape, x.is_channels_last)
    if x.is_channels_last:
        work = Work(KernelKind.INTERPOLATION, overhead=_CHANNELS_LAST)
    else:  # a thread for each pixel, which loops over the batch and the channels
        work = Work(KernelKind.INTERPOLATION, blocks=ceil(prod(call.shape[2:]) / _THREADS) or 1)
    kernel(output, x, work=work if blends else STRIDED)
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
    cost = result.elements * (_FROM_INDICES if indices else _FROM_WINDOWS)
    kernel(result, packed[1], *indices, work=POOLING, flops=cost)  # after the one that fills it with zeros
    return [result]
