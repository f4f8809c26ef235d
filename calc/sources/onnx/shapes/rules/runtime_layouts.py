"""Operators that ONNX Runtime writes into a model that it has optimised for a CPU's memory layout."""

from collections.abc import Callable

from calc.core.dtypes import Shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.shapes.rules.call import NodeCall, cannot, rule
from calc.sources.onnx.shapes.rules.neural import convolved, global_pool, pool, windows

_WIDEST_BLOCK = 16  # floats in an AVX-512 vector

rule("com.microsoft.nchwc.AveragePool", "com.microsoft.nchwc.MaxPool")(pool)
rule("com.microsoft.nchwc.GlobalAveragePool", "com.microsoft.nchwc.GlobalMaxPool")(global_pool)


def _channels_first(shape: Shape) -> Shape:
    return (shape[0], shape[-1], *shape[1:-1])


def _channels_last(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1])


def _in_layout(call: NodeCall, compute: Callable[[Shape], Shape]) -> Shape:
    """`compute` has the channels first, wherever the node has them."""
    x, last = call.shape(0, min_rank=2), call.node.op.startswith("Nhwc") or call.attributes.get("channels_last")
    return _channels_last(compute(_channels_first(x))) if last else compute(x)


@rule("com.microsoft.NhwcConv")
def channels_last_conv(call: NodeCall) -> TensorInfo:
    return call.like(_in_layout(call, lambda x: convolved(call, x, _channels_first(call.shape(1, min_rank=2)))))


@rule("QLinearConv", "com.microsoft.QLinearConv")
def quantized_conv(call: NodeCall) -> TensorInfo:
    return TensorInfo(_in_layout(call, lambda x: convolved(call, x, call[3].shape)), call[7].dtype)


@rule("com.microsoft.NhwcMaxPool", "com.microsoft.QLinearAveragePool")
def quantized_pool(call: NodeCall) -> TensorInfo:
    kernel = call.ints_attribute("kernel_shape")
    return call.like(_in_layout(call, lambda x: (*x[:2], *windows(call, x, kernel))))


@rule("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_pool(call: NodeCall) -> TensorInfo:
    return call.like(_in_layout(call, lambda x: x[:2] + (1,) * (len(x) - 2)))


@rule("com.microsoft.nchwc.ReorderInput")
def into_blocks(call: NodeCall) -> TensorInfo:
    x = call.shape(0, min_rank=2)
    batch, channels, *spatial = _channels_first(x) if call.attributes.get("channels_last") else x
    if channels % _WIDEST_BLOCK:
        call.bound = "pads channels to a width that depends on the CPU"
    return call.like((batch, channels + -channels % _WIDEST_BLOCK, *spatial))


@rule("com.microsoft.nchwc.ReorderOutput")
def out_of_blocks(call: NodeCall) -> TensorInfo:
    x = call.shape(0, min_rank=2)
    shape = (x[0], call.int_attribute("channels"), *x[2:])
    return call.like(_channels_last(shape) if call.attributes.get("channels_last") else shape)


@rule("com.microsoft.nchwc.Conv")
def blocked_conv(call: NodeCall) -> TensorInfo:
    x, weight = call.shape(0, min_rank=2), call.shape(1, min_rank=2)
    return call.like((x[0], weight[0], *windows(call, x, weight[2:])))


@rule("com.microsoft.nchwc.Upsample")
def blocked_upsample(call: NodeCall) -> TensorInfo:
    x, scales = call.shape(0, min_rank=2), call.ints_attribute("scales")
    if len(scales) != len(x):
        raise cannot("scale", x, "by", tuple(scales))
    return call.like([extent * by for extent, by in zip(x, scales, strict=True)])
