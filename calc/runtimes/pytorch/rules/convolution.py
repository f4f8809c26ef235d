"""Convolutions (aten/src/ATen/native/Convolution.cpp)."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from calc.core.dtypes import BFLOAT16, FLOAT16, DType, Shape
from calc.devices import Convolution
from calc.devices.kernels import shapes
from calc.devices.kernels.convolution import Direction
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel, launch, reduce

_Kernel = tuple[Work, int, int]  # with its operations and the bytes that it moves

_IMAGE_AXES = 2
_BACKWARD: tuple[Direction, ...] = ("input-gradient", "weight-gradient")
_TRANSPOSED: dict[Direction, Direction] = {
    "forward": "input-gradient",
    "input-gradient": "forward",
    "weight-gradient": "weight-gradient",
}


@rule("Conv", "ConvTranspose")
def convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A channels-last input makes everything channels-last; any other is made contiguous for each kernel."""
    bias, weight, x = aten.to_half(bias), aten.to_half(weight), aten.to_half(x)
    process, shape, transposed = call.process, call.shape, call.layer.kind == "ConvTranspose"
    last = x.is_channels_last or weight.is_channels_last
    groups, ones = call.attribute("group", 1), (1,) * (x.rank - 2)
    last = last or (process.convolves_channels_last and len(ones) == _IMAGE_AXES)
    steps = tuple(call.attribute("strides") or ones), tuple(call.attribute("dilations") or ones)
    ends = (shape, x.shape) if transposed else (x.shape, shape)
    geometry = ends[0], weight.shape, ends[1], groups, *steps, x.dtype.bits // 8, last, x.dtype == BFLOAT16
    native = groups == x.shape[1] > 1 and not transposed and not last and not _suits_cudnn(x, weight, steps[0])

    dtype = x.dtype

    def convolve(direction: Direction, *tensors: Tensor | None) -> None:
        convolved, kernels = _described(dtype, _TRANSPOSED[direction] if transposed else direction, geometry, native)
        for each in kernels:
            launch(*each, tensors)
        if not native:
            process.use_cudnn(convolved)

    def backward(grad: Tensor, edges: Sequence[Edge | None], x: Tensor, weight: Tensor) -> Gradients:
        operands = weight.contiguous(last), x.contiguous(last), grad.contiguous(last)
        gradients: list[Tensor | None] = [None, None, None]
        for index, direction in enumerate(_BACKWARD):
            if edge := edges[index]:
                gradients[index] = grad.new_empty_formatted(edge.shape, last)
                convolve(direction, gradients[index], *operands)
        del operands
        if edges[2]:
            gradients[2] = reduce(grad, (0, *range(2, grad.rank)), edges[2].shape)
        return gradients

    operands = x.contiguous(last), weight.contiguous(last)
    output = x.new_empty_formatted(shape, last)
    convolve("forward", output, *operands)
    if bias and not native:
        kernel(output, output)
    del operands
    return record(output, [x, weight, bias], backward, saved=[x, weight])


@lru_cache(maxsize=1024)
def _described(
    dtype: DType, direction: Direction, geometry: tuple[Any, ...], native: bool
) -> tuple[Convolution, Sequence[_Kernel]]:
    """Each direction multiplies as much. Tensor cores want channels last, unless it is a plain matrix product."""
    call = Convolution(direction, *geometry)
    work, moved = shapes.convolution(call, dtype, native), sum(call.tensor_bytes)
    product = work, 2 * prod(call.output) * prod(call.weight[1:]), moved
    as_it_is = not shapes.has_odd_channels(call) if call.channels_last else shapes.is_plain_product(call)
    if call.depthwise or as_it_is:
        return call, [product]
    copied = moved - call.tensor_bytes[2] * (call.channels_last and work.kind == KernelKind.DIRECT_CONVOLUTION)
    return call, [
        (Work(KernelKind.RELAYOUT, dtype, launches=2, dispatch=0), copied // call.element_bytes, 2 * copied),
        product,
    ]


def _suits_cudnn(x: Tensor, weight: Tensor, strides: Shape) -> bool:
    """Other depthwise convolutions run PyTorch's own kernels, which take no workspace."""
    common = x.dtype == FLOAT16 and x.shape[1] >= 32 and weight.shape[-1] in (1, 3, 5)
    return common and (strides[-1] == 1 or x.shape[0] == 1 or x.shape[-1] <= 7)
