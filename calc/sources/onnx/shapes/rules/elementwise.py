"""Operators that work on each element, and reductions."""

from calc.core.dtypes import BOOL, FLOAT32, INT64, UINT8
from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import element_type
from calc.sources.onnx.shapes.rules.call import NodeCall, axis_in, broadcast, rule


@rule(
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Celu", "Clip", "Cos", "Cosh",
    "CumSum", "Elu", "Erf", "Exp", "Floor", "Gelu", "GroupNormalization", "HardSigmoid", "HardSwish", "Hardmax", "LRN",
    "LeakyRelu", "Log", "LogSoftmax", "LpNormalization", "MeanVarianceNormalization", "Mish", "Neg", "Not", "PRelu",
    "Reciprocal", "Relu", "Round", "ScatterElements", "ScatterND", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softmax",
    "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh", "ThresholdedRelu", "Trilu",
    "Affine", "ImageScaler", "MemcpyFromHost", "MemcpyToHost", "Scale",
    "com.microsoft.BiasSoftmax", "com.microsoft.Trilu",
)  # fmt: skip
def same_as_input(call: NodeCall) -> TensorInfo:
    return call.like(call[0].shape)


@rule("Identity")
def identity(call: NodeCall) -> TensorInfo:
    return call[0]


@rule("Dropout")
def dropout(call: NodeCall) -> list[TensorInfo]:
    x = call[0]
    return [call.like(x.shape), TensorInfo(x.shape, BOOL if call.operation.opset >= 10 else x.dtype)]


@rule(
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Or",
    "Pow", "Sub", "Sum", "Xor",
)  # fmt: skip
def arithmetic(call: NodeCall) -> TensorInfo:
    if call.attributes.get("broadcast"):  # before opset 7, the second input stretches to the first
        return call.like(call[0].shape)
    return call.like(broadcast(call[0].shape, *[tensor.shape for tensor in call.given[1:]]))


@rule("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
def comparison(call: NodeCall) -> TensorInfo:
    return TensorInfo(broadcast(call[0].shape, call.given[-1].shape), BOOL)


@rule("Where")
def where(call: NodeCall) -> TensorInfo:
    return TensorInfo(broadcast(call[0].shape, call[1].shape, call[2].shape), call[1].dtype)


@rule("Cast")
def cast(call: NodeCall) -> TensorInfo:
    return TensorInfo(call[0].shape, element_type(call.int_attribute("to")))


@rule("CastLike")
def cast_like(call: NodeCall) -> TensorInfo:
    return TensorInfo(call[0].shape, call[1].dtype)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(call: NodeCall) -> TensorInfo:
    code, zero_point = call.int_attribute("output_dtype", 0), call.optional(2)
    return TensorInfo(call[0].shape, element_type(code) if code else zero_point.dtype if zero_point else UINT8)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(call: NodeCall) -> TensorInfo:
    code = call.int_attribute("output_dtype", 0)
    return TensorInfo(call[0].shape, element_type(code) if code else call[1].dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(call: NodeCall) -> list[TensorInfo]:
    return [TensorInfo(call[0].shape, UINT8), TensorInfo((), FLOAT32), TensorInfo((), UINT8)]


@rule(
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
def reduce(call: NodeCall) -> TensorInfo:
    return call.like(_reduced(call, reduced_axes(call)))


@rule("ArgMax", "ArgMin")
def arg_reduce(call: NodeCall) -> TensorInfo:
    return TensorInfo(tuple(_reduced(call, (call.axis(len(call[0].shape)),))), INT64)


def reduced_axes(call: NodeCall) -> tuple[int, ...]:
    rank = len(call[0].shape)
    axes = tuple(axis_in(rank, axis) for axis in call.integers(1, "axes"))
    return axes if axes or call.attributes.get("noop_with_empty_axes") else tuple(range(rank))


def _reduced(call: NodeCall, axes: tuple[int, ...]) -> list[int]:
    keep = call.attributes.get("keepdims", 1)
    return [1 if axis in axes else extent for axis, extent in enumerate(call[0].shape) if keep or axis not in axes]
