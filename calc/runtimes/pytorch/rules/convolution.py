"""Convolutions (aten/src/ATen/native/Convolution.cpp)."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from calc.allocators.allocator import round_up
from calc.core.dtypes import BFLOAT16, FLOAT16, DType, Shape
from calc.devices import Convolution
from calc.devices.kernels.convolution import Direction
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel, reduce

_Kernel = tuple[Work, int, int]  # with its operations and the bytes that it moves

_TILE_INPUTS, _TILE_OUTPUTS = 8, 32  # channels: fewer are padded to the smallest tile that tensor cores multiply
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
    steps = tuple(call.attribute("strides") or ones), tuple(call.attribute("dilations") or ones)
    ends = (shape, x.shape) if transposed else (x.shape, shape)
    geometry = ends[0], weight.shape, ends[1], groups, *steps, x.dtype.bits // 8, last, x.dtype == BFLOAT16
    native = groups == x.shape[1] > 1 and not transposed and not last and not _suits_cudnn(x, weight, steps[0])

    dtype = x.dtype

    def launch(direction: Direction) -> None:
        convolved, kernels = _cudnn_call(dtype, _TRANSPOSED[direction] if transposed else direction, geometry)
        for each in kernels:
            process.launch(*each)
        if not native:
            process.use_cudnn(convolved)

    def backward(grad: Tensor, edges: Sequence[Edge | None], x: Tensor, weight: Tensor) -> Gradients:
        operands = weight.contiguous(last), x.contiguous(last), grad.contiguous(last)
        gradients: list[Tensor | None] = [None, None, None]
        for index, direction in enumerate(_BACKWARD):
            if edge := edges[index]:
                gradients[index] = grad.new_empty_formatted(edge.shape, last)
                launch(direction)
        del operands
        if edges[2]:
            gradients[2] = reduce(grad, (0, *range(2, grad.rank)), edges[2].shape)
        return gradients

    operands = x.contiguous(last), weight.contiguous(last)
    output = x.new_empty_formatted(shape, last)
    launch("forward")
    if bias and not native:
        kernel(output, output)
    del operands
    return record(output, [x, weight, bias], backward, saved=[x, weight])


@lru_cache(maxsize=1024)
def _cudnn_call(dtype: DType, direction: Direction, geometry: tuple[Any, ...]) -> tuple[Convolution, Sequence[_Kernel]]:
    """Each direction multiplies as much. Tensor cores want channels last, unless it is a plain matrix product."""
    call = Convolution(direction, *geometry)
    outputs, inputs, area = call.weight[0] // call.groups, call.weight[1], prod(call.weight[2:])
    flops, moved = 2 * prod(call.output) * inputs * area, sum(call.tensor_bytes)
    if call.depthwise:
        return call, [(Work(KernelKind.DEPTHWISE, dtype), flops, moved)]
    padding = round_up(inputs, _TILE_INPUTS) * round_up(outputs, _TILE_OUTPUTS) / max(inputs * outputs, 1)
    product = Work(KernelKind.CONVOLUTION, dtype, padding), flops, moved
    if call.channels_last or (direction == "forward" and call.pointwise):
        return call, [product]
    return call, [(Work(KernelKind.RELAYOUT, dtype, launches=0), 0, 2 * moved), product]


def _suits_cudnn(x: Tensor, weight: Tensor, strides: Shape) -> bool:
    """Other depthwise convolutions run PyTorch's own kernels, which take no workspace."""
    common = x.dtype == FLOAT16 and x.shape[1] >= 32 and weight.shape[-1] in (1, 3, 5)
    return common and (strides[-1] == 1 or x.shape[0] == 1 or x.shape[-1] <= 7)
