"""What a child times with PyTorch: a few large kernels of each kind, and the launching of empty ones."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn import functional

from calibrate.frameworks.cudnn import gradients_of
from calibrate.messages import Timed

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 3, 0.1, 40  # long enough for a card with little power to lower its clock
_PRODUCTS = ((768, 768), (768, 3072), (2048, 2048))  # inputs and outputs
_CONVOLUTIONS = ((64, 64, 3, 56), (256, 256, 3, 14), (512, 256, 1, 28))  # inputs, outputs, kernel and side
_DEPTHWISE = ((96, 96, 3, 56), (384, 384, 5, 14))
_CALLS = 20  # in a row, so that the one wait for the card is lost among them
_HEADS, _TOKENS, _HEAD_WIDTH = 8, 512, 64

Probe = tuple[str, int, int, Callable[[], object]]  # the kind, its operations, its bytes, and the call
Maker = Callable[..., Tensor]


def timings(device: str, tensor_bytes: int) -> Iterator[list[Timed]]:
    """Operations and bytes are counted as the simulation's rules count them."""
    major = torch.cuda.get_device_capability()[0] if device == "cuda" else 0
    dtypes = [torch.float32, *[torch.float16] * (major > 0), *[torch.bfloat16] * (major >= 8)]
    found = []
    for dtype in dtypes:
        make, name = partial(torch.randn, dtype=dtype, device=device), str(dtype).removeprefix("torch.")
        elements = tensor_bytes // (torch.finfo(dtype).bits // 8)
        attention = "flash attention" if major >= 8 and dtype != torch.float32 else "efficient attention"
        operand = elements // (2 if major else 8)  # on a card, enough to hide the launches
        groups = [_arithmetic(make, operand, attention)]
        groups += [_moving(make, elements), _launching(make)] if dtype == dtypes[-1] else []
        for kind, operations, moved, call in (probe for group in groups for probe in group):
            found.append(Timed(kind, name, operations, moved, _seconds(call, device)))
    yield found


def _arithmetic(make: Maker, elements: int, attention: str) -> Iterator[Probe]:
    for inputs, outputs in _PRODUCTS:
        x, weight = make(max(1, elements // inputs), inputs), make(outputs, inputs)
        yield "product", 6 * x.numel() * outputs, 0, _both_ways(functional.linear, x, weight)
    for kind, shapes in ("convolution", _CONVOLUTIONS), ("depthwise", _DEPTHWISE):
        for inputs, outputs, kernel, side in shapes:
            groups = inputs if kind == "depthwise" else 1
            x = make(max(1, elements // (inputs * side**2)), inputs, side, side)
            weight = make(outputs, inputs // groups, kernel, kernel)
            if x.is_cuda and groups == 1:  # cuDNN's changes of layout are counted apart
                x, weight = (each.to(memory_format=torch.channels_last) for each in (x, weight))
            convolve = partial(functional.conv2d, padding=kernel // 2, groups=groups)
            yield kind, 6 * len(x) * side**2 * weight.numel(), 0, _both_ways(convolve, x, weight)
    shape = max(1, elements // (_HEADS * _TOKENS * _HEAD_WIDTH)), _HEADS, _TOKENS, _HEAD_WIDTH
    attend = _both_ways(functional.scaled_dot_product_attention, make(shape), make(shape), make(shape))
    yield attention, 14 * prod(shape) * _TOKENS, 0, attend


def _moving(make: Maker, elements: int) -> Iterator[Probe]:
    x = make(max(1, elements // 64**3), 64, 64, 64)
    count, scale = x.numel(), make(64, 1, 1)
    yield "stream", 0, 2 * count * x.element_size(), x.clone
    yield "stream", 0, 2 * count * x.element_size(), x.relu_
    yield "strided", 2 * count, 0, lambda: x * scale
    yield "strided", 2 * count, 0, x.transpose(1, 2).contiguous
    yield "strided", 2 * count, 0, lambda: functional.layer_norm(x.view(-1, 1024), (1024,))
    yield "strided", 2 * count, 0, lambda: x.view(-1, 512).softmax(-1)
    yield "strided", 3 * count, 0, partial(nn.BatchNorm2d(64).to(x.device).requires_grad_(False), x)
    yield "strided", 3 * count // 2, 0, lambda: functional.max_pool2d(x, 2)


def _launching(make: Maker) -> Iterator[Probe]:
    """The usual layers, with nothing to do. Each launches one kernel."""
    layers = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()
    x = make(1, 8, 1, 8)
    yield "launch", len(layers), 0, partial(nn.Sequential(*layers).to(x).eval().requires_grad_(False), x)
    for _ in range(_ROUNDS):  # the quickest counts
        yield "elementwise call", _CALLS, 0, lambda: [functional.gelu(x).shape for _ in range(_CALLS)]


def _both_ways(function: Callable[..., Tensor], *operands: Tensor) -> Callable[[], object]:
    """Forward and backward, which for a product is three times the operations."""
    gradient = torch.randn_like(function(*operands))
    leaves = [each.requires_grad_() for each in operands]
    return lambda: gradients_of(function(*leaves), leaves, gradient)


def _seconds(call: Callable[[], object], device: str) -> float:
    def each_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    each_of(1)  # loads the kernels
    calls = min(_MOST_CALLS, 1 + int(_ROUND_SECONDS / each_of(1)))
    return median(each_of(calls) for _ in range(_ROUNDS))
