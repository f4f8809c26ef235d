"""What kernels take from the arena for the length of one call."""

from collections.abc import Callable, Sequence
from math import prod

from calc.core.dtypes import FLOAT32
from calc.devices.kernels.convolution import Convolution
from calc.network.registry import Registry
from calc.network.shapes import TensorInfo
from calc.runtimes.onnxruntime.program import Op

Tensors = Sequence[TensorInfo]
Rule = Callable[[Op, Tensors, Tensors], list[int]]  # from the inputs that are present, and the outputs
SCRATCH = Registry[Rule]()
rule = SCRATCH.register
CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv")
LEAST_TOKENS_FUSED_IN_FP32 = 256  # contrib_ops/cpu/bert/attention_common.h


def convolution(op: Op, inputs: Tensors, outputs: Tensors) -> Convolution:
    x, weight, y = inputs[0], inputs[1], outputs[0]
    ones = (1,) * (len(weight.shape) - 2)
    transposed = op.kind == "ConvTranspose"
    return Convolution(
        direction="input-gradient" if transposed else "forward",
        input=y.shape if transposed else x.shape,
        weight=weight.shape,
        output=x.shape if transposed else y.shape,
        groups=op.attributes.get("group", 1),
        strides=tuple(op.attributes.get("strides", ones)),
        dilations=tuple(op.attributes.get("dilations", ones)),
        element_bytes=x.dtype.bytes_for(1),
    )


@rule("Softmax", "LogSoftmax")
def _softmax(op: Op, inputs: Tensors, outputs: Tensors) -> list[int]:
    """The kernel works along the last axis: any other is transposed there and back."""
    x = inputs[0]
    return [] if op.attributes.get("axis", -1) in (-1, len(x.shape) - 1) else [x.bytes, x.bytes]


@rule("Resize", "Upsample")
def _resize(op: Op, inputs: Tensors, outputs: Tensors) -> list[int]:
    """A table says where each row and column comes from."""
    mode, shape = op.attributes.get("mode", "nearest"), outputs[0].shape
    return [8 * sum(shape) if mode == "nearest" else (24 if mode == "cubic" else 12) * sum(shape[-2:])]


@rule("Einsum")
def _einsum(op: Op, inputs: Tensors, outputs: Tensors) -> list[int]:
    """Each operand is copied into the order of a matrix product, and the product into the order asked."""
    return [tensor.bytes for tensor in (*inputs, *outputs)]


@rule("MatMulNBits", "MatMulBnb4")
def _dequantised(op: Op, inputs: Tensors, outputs: Tensors) -> list[int]:
    """One row is multiplied with the packed weight. For more, it is unpacked whole."""
    x, y = inputs[0], outputs[0]
    return [x.dtype.bytes_for(prod(x.shape[-1:]) * prod(y.shape[-1:]))] if prod(x.shape[:-1]) > 1 else []


@rule("Attention", "QAttention", "MultiHeadAttention")
def _attention(op: Op, inputs: Tensors, outputs: Tensors) -> list[int]:
    """Q, K and V are rearranged by head. Unless a fused kernel applies, the scores are held twice besides."""
    y = outputs[0]
    if not op.node.domain:  # the standard operator
        return [tensor.bytes for tensor in inputs[1:3]]
    heads = op.attributes.get("num_heads")
    if len(y.shape) != 3 or not isinstance(heads, int):
        return []
    batch, queries, _ = y.shape
    projects = op.kind != "MultiHeadAttention"
    has_cache = len(outputs) > 1 and len(outputs[1].shape) > 3
    keys = outputs[1].shape[-2] if has_cache else queries if projects or len(inputs) < 2 else prod(inputs[1].shape[1:2])
    masked = any(not tensor.dtype.floating for tensor in inputs)
    fused = not masked and (y.dtype != FLOAT32 or queries >= LEAST_TOKENS_FUSED_IN_FP32)
    scores = 0 if fused else y.dtype.bytes_for(batch * heads * queries * keys)
    rearranged = 3 * y.bytes if projects or not fused or len(inputs) > 3 else 0
    return [3 * y.bytes if projects else 0, rearranged + 2 * scores]


@rule("LSTM", "GRU", "RNN")
def _recurrent(op: Op, inputs: Tensors, outputs: Tensors) -> list[int]:
    """cuDNN wants the weights in one block, and likely holds every gate of every time step."""
    x, weight, recurrence = inputs[:3]
    gates = prod(x.shape[:-1]) * prod(weight.shape[:-1])
    return [weight.bytes + recurrence.bytes, x.dtype.bytes_for(gates)]
