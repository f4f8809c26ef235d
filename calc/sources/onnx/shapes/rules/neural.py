"""Convolutions, pooling, matrix products, normalisation and recurrent layers."""

from collections.abc import Sequence

from calc.core.dtypes import FLOAT32, INT32, INT64, Shape
from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.shapes.rules.call import Mismatch, NodeCall, axis_in, broadcast, cannot, rule
from calc.sources.onnx.shapes.rules.libraries import from_libraries


@rule("Conv", "com.microsoft.FusedConv")
def conv(call: NodeCall) -> TensorInfo:
    return call.like(convolved(call, call[0].shape, call[1].shape))


@rule("ConvInteger")
def conv_integer(call: NodeCall) -> TensorInfo:
    return TensorInfo(convolved(call, call[0].shape, call[1].shape), INT32)


def convolved(call: NodeCall, x: Shape, weight: Shape) -> Shape:
    if len(x) != len(weight) or len(x) < 2 or x[1] != weight[1] * call.int_attribute("group", 1):
        raise cannot("convolve", x, "with weights of", weight)
    return (x[0], weight[0], *windows(call, x, weight[2:]))


@rule("AveragePool", "LpPool", "MaxPool")
def pool(call: NodeCall) -> list[TensorInfo]:
    x = call[0].shape
    shape = (*x[:2], *windows(call, x, call.ints_attribute("kernel_shape")))
    return [call.like(shape), TensorInfo(shape, INT64)]


def windows(call: NodeCall, x: Shape, kernel: Sequence[int]) -> list[int]:
    """How many times the kernel fits along each spatial axis."""
    attributes, rank = call.attributes, len(kernel)
    strides, dilations = call.ints_attribute("strides", (1,) * rank), call.ints_attribute("dilations", (1,) * rank)
    padding, no_pads = call.string_attribute("auto_pad"), (0,) * 2 * rank
    pads = no_pads if padding == "VALID" else call.ints_attribute("pads", no_pads)
    if len(x) != rank + 2:
        raise cannot("slide a window of", tuple(kernel), "over", x)
    if min(len(strides), len(dilations), len(pads) // 2) < rank or 0 in strides:
        raise Mismatch(
            f"can't slide a window over {format_shape(x)} "
            f"with strides {list(strides)}, dilations {list(dilations)} and pads {list(pads)}"
        )
    counts = []
    for axis, extent in enumerate(x[2:]):
        stride = strides[axis]
        room = extent + pads[axis] + pads[axis + rank] - dilations[axis] * (kernel[axis] - 1) - 1
        if padding.startswith("SAME"):
            count = -(-extent // stride)
        elif attributes.get("ceil_mode"):  # the last window may hang over the end, but must start inside
            count = -(-room // stride) + 1
            count -= (count - 1) * stride >= extent + pads[axis]
        elif "Pool" in call.node.op and -stride < room < 0:  # runtimes round towards zero, and some models need it
            count = 1
        else:
            count = room // stride + 1
        if count < 1:
            raise cannot("fit a window of", tuple(kernel), "in", x)
        counts.append(count)
    return counts


@rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(call: NodeCall) -> TensorInfo:
    x = call[0].shape
    return call.like(x[:2] + (1,) * (len(x) - 2))


@rule("MatMul", "com.microsoft.DynamicQuantizeMatMul")
def matmul(call: NodeCall) -> TensorInfo:
    return call.like(_product(call[0].shape, call[1].shape))


@rule("com.microsoft.FusedMatMul", "com.microsoft.FusedMatMulActivation", "com.microsoft.TransposeMatMul")
def transposing_matmul(call: NodeCall) -> TensorInfo:
    def operand(shape: Shape, letter: str) -> Shape:
        if shape and call.attributes.get(f"transBatch{letter}"):  # its first axis is the rows
            shape = (*shape[1:-1], shape[0], shape[-1])
        return shape[:-2] + shape[-2:][:: -1 if call.attributes.get(f"trans{letter}") else 1]

    return call.like(_product(operand(call[0].shape, "A"), operand(call[1].shape, "B")))


@rule("MatMulInteger")
def matmul_integer(call: NodeCall) -> TensorInfo:
    return TensorInfo(_product(call[0].shape, call[1].shape), INT32)


@rule("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(call: NodeCall) -> TensorInfo:
    return TensorInfo(_product(call[0].shape, call[1].shape), call[2].dtype)


@rule("com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4")
def matmul_packed(call: NodeCall) -> TensorInfo:
    return call.like(_product(call[0].shape, (call.int_attribute("K"), call.int_attribute("N"))))


def _product(left: Shape, right: Shape) -> Shape:
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise cannot("multiply", left, "by", right)
    try:
        return broadcast(left[:-2], right[:-2]) + left[-2:-1] + (right[-1:] if len(right) > 1 else ())
    except Mismatch:
        raise cannot("multiply", left, "by", right) from None


@rule("Gemm", "com.microsoft.FusedGemm")
def gemm(call: NodeCall) -> TensorInfo | list[TensorInfo]:
    left = call[0].shape[:: -1 if call.attributes.get("transA") else 1]
    right = call[1].shape[:: -1 if call.attributes.get("transB") else 1]
    if len(left) == len(right) == 2:
        return call.like(_product(left, right))
    return from_libraries(call)  # only recent opsets allow other ranks


@rule("com.microsoft.GatherBlockQuantized")
def gather_packed(call: NodeCall) -> TensorInfo:
    table, bits = call[0], call.int_attribute("bits", 4)
    axis = axis_in(len(table.shape), call.int_attribute("gather_axis", 0))
    if bits < 1:
        raise Mismatch(f"can't unpack elements of {bits} bits")
    per_element = table.dtype.bits // bits
    shape = (*table.shape[:-1], table.shape[-1] * per_element)
    return TensorInfo(shape[:axis] + call[1].shape + shape[axis + 1 :], call[2].dtype)


@rule("BatchNormalization", "InstanceNormalization")
def channel_norm(call: NodeCall) -> list[TensorInfo]:
    x, scale = call.shape(0, 2 if call.node.op == "InstanceNormalization" else 0), call[1]
    if len(x) > 1 and x[1:2] != scale.shape[:1]:
        raise cannot("normalise", x, "with weights of", scale.shape)
    return [call.like(x)] + [TensorInfo(scale.shape, scale.dtype)] * 4


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(call: NodeCall) -> list[TensorInfo]:
    x = call[0].shape
    axis = call.axis(len(x), -1)
    if broadcast(x, call[1].shape) != x:
        raise cannot("normalise", x, "with weights of", call[1].shape)
    statistic = TensorInfo(x[:axis] + (1,) * (len(x) - axis), FLOAT32)
    return [call.like(x), statistic, statistic]


@rule("GRU", "LSTM", "RNN", "com.microsoft.DynamicQuantizeLSTM")
def recurrent(call: NodeCall) -> list[TensorInfo]:
    features = 1 if call.node.domain else 2  # the weight's axis: ONNX Runtime's quantised one is transposed
    x, weight = call[0].shape, call.shape(1, min_rank=features + 1)
    if len(x) != 3 or x[2] != weight[features]:
        raise cannot("read", x, "with weights of", weight)
    directions, hidden = weight[0], call.int_attribute("hidden_size", 0) or call.shape(2, min_rank=3)[2]
    if call.attributes.get("layout"):
        output, state = (x[0], x[1], directions, hidden), (x[0], directions, hidden)
    else:
        output, state = (x[0], directions, x[1], hidden), (directions, x[1], hidden)
    for initial in filter(None, (call.optional(5), call.optional(6))):
        if initial.shape != state:
            raise Mismatch(f"needs a state of {format_shape(state)}, not {format_shape(initial.shape)}")
    return [call.like(output), call.like(state), call.like(state)]
