"""Norms keep their input and two small statistics; softmax keeps its output."""

from collections.abc import Sequence

from calc.core.dtypes import FLOAT16, FLOAT32, Shape
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, elementwise_kernel, kernel

Edges = Sequence[Edge | None]


@rule("BatchNormalization")
def batch_norm(call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Tensor | None) -> Tensor:
    """cuDNN wants a packed input and keeps that copy. It takes neither bfloat16 nor half-precision weights."""
    cudnn = weight is not None and weight.dtype == FLOAT32 and x.dtype in (FLOAT32, FLOAT16) and x.rank > 2
    last = x.is_channels_last

    def backward(grad: Tensor, edges: Edges, x: Tensor, *_: Tensor) -> Gradients:
        packed = grad.contiguous(last) if cudnn else grad
        result = x.empty_like() if edges[0] or cudnn else None
        kernel(x, packed, x, packed, result)  # one pass for the sums, and one for the gradient
        return [result, *_blank_gradients(packed, edges[1:])]

    kept = x.contiguous(last) if cudnn else x
    output = kept.empty_like()
    kernel(output, kept, kept if call.process.training else None)
    statistics = _statistics(x, x.shape[1:2]) if call.process.training or not cudnn else []
    return record(output, [x, weight, bias], backward, saved=[kept, *statistics])


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(
    call: Call, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *_: object
) -> Sequence[Tensor]:
    """An input that is not contiguous is copied for the kernel, in backward again."""
    x = aten.to_float(x)
    packed = x.contiguous()
    output = packed.empty_like()
    kernel(output, packed)
    statistics = _statistics(x, x.shape[: call.attribute("axis", -1)])
    return [record(output, [x, weight, bias], _from_packed, saved=[x, *statistics]), *statistics]


@rule("GroupNormalization", "InstanceNormalization")
def group_norm(call: Call, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    if call.layer.kind == "GroupNormalization":
        x = aten.to_float(x)
    x = aten.contiguous(x)
    output = x.empty_like()
    kernel(output, x, x)
    statistics = _statistics(x, (x.shape[0], call.attribute("num_groups", x.shape[1])))
    if call.layer.kind == "InstanceNormalization":  # it is BatchNorm over a batch of one, reshaped
        output = output.view(output.shape, output.strides)
    return record(output, [x, weight, bias], _from_packed, saved=[x, *statistics])


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax_layer(call: Call, x: Tensor) -> Tensor:
    widen = call.process.autocast is not None or call.attribute("in_float32", False)
    return softmax(x, widen=widen, logarithm=call.layer.kind == "LogSoftmax")


def softmax(x: Tensor, *, widen: bool, logarithm: bool = False) -> Tensor:
    """The kernel can read float16 and write float32; bfloat16 is cast first."""

    def backward(grad: Tensor, edges: Sequence[Edge], output: Tensor) -> Gradients:
        weighted = grad if logarithm else grad.empty_like()  # grad * output
        if not logarithm:
            elementwise_kernel(weighted, grad, output)
        packed = weighted.contiguous()
        result = packed.empty_like(edges[0].dtype)
        kernel(result, packed, output)
        return [result]

    if widen and x.dtype != FLOAT16 and x.dtype.bits < FLOAT32.bits:
        x = aten.cast(x, FLOAT32)
    output = x.new_result(x.shape, FLOAT32 if widen and x.dtype == FLOAT16 else None)
    x.contiguous()
    return record(output, [x], backward, saved=[output])


@rule("LRN", "LpNormalization", "MeanVarianceNormalization")
def stepwise_norm(call: Call, x: Tensor) -> Tensor:
    """Written in Python: a square, a sum, a root and a division."""
    steps = [x.result_like() for _ in range(3 if call.layer.kind == "LRN" else 0)]
    return record(x.result_like(), [x], saved=[x, *steps])


def _statistics(x: Tensor, shape: Shape) -> list[Tensor]:
    return [x.new_empty(shape, FLOAT32), x.new_empty(shape, FLOAT32)]


def _from_packed(grad: Tensor, edges: Edges, x: Tensor, *_: Tensor) -> Gradients:
    packed = x.contiguous(), grad.contiguous()
    gradients = _blank_gradients(packed[1], edges)
    if edges[0]:
        kernel(*packed, gradients[0])
    if any(edges[1:]):
        kernel(*packed)
    return gradients


def _blank_gradients(grad: Tensor, edges: Edges) -> Gradients:
    return [edge and grad.new_empty(edge.shape, edge.dtype) for edge in edges]
