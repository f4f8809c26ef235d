"""Norms keep their input and two small statistics; softmax keeps its output."""

from collections.abc import Sequence
from functools import partial
from math import inf, prod

from calc.core.dtypes import FLOAT16, FLOAT32, Shape
from calc.devices.kernels.shapes import row_norm
from calc.devices.kernels.work import REDUCTION, STRIDED, KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, elementwise_kernel, kernel

Edges = Sequence[Edge | None]

_BACKWARD_PASSES = 2.4  # a batch norm's backward kernel against its forward one, on an H200
_WITHOUT_CUDNN = 1.35  # PyTorch's own batch norm kernels against cuDNN's
# In inference, by whether the channels are last: the inverse deviations, and then the tensor.
_NORMALISING = [Work(KernelKind.STRIDED, overhead=overhead, launches=2) for overhead in (0.85, 0.6)]
_CACHED_ROW = 4096  # a softmax reads a longer row twice


@rule("BatchNormalization")
def batch_norm(call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Tensor | None) -> Tensor:
    """cuDNN wants a packed input and keeps that copy. It takes neither bfloat16 nor half-precision weights."""
    cudnn = weight is not None and weight.dtype == FLOAT32 and x.dtype in (FLOAT32, FLOAT16) and x.rank > 2
    last = x.is_channels_last
    # Unless the channels are last, each has one block, so few channels leave most of the card idle.
    work = REDUCTION if last else Work(KernelKind.CHANNEL_NORM, blocks=prod(x.shape[1:2]) or inf)
    work = work._replace(overhead=1 if cudnn else _WITHOUT_CUDNN)

    def backward(grad: Tensor, edges: Edges, x: Tensor, *_: Tensor) -> Gradients:
        packed = grad.contiguous(last) if cudnn else grad
        result = x.empty_like() if edges[0] or cudnn else None
        # One pass for the sums, and one for the gradient.
        kernel(x, packed, x, packed, result, work=work, flops=2 * _BACKWARD_PASSES * x.elements)
        return [result, *_blank_gradients(packed, edges[1:])]

    kept = x.contiguous(last) if cudnn else x
    output = kept.empty_like()
    if call.process.training:
        kernel(output, kept, kept, work=work)
    else:
        kernel(output, kept, work=_NORMALISING[last])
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
    forward, backward = row_norm(prod(x.shape[call.attribute("axis", -1) :]))
    kernel(output, packed, work=forward)
    statistics = _statistics(x, x.shape[: call.attribute("axis", -1)])
    return [record(output, [x, weight, bias], partial(_from_packed, backward), saved=[x, *statistics]), *statistics]


@rule("GroupNormalization", "InstanceNormalization")
def group_norm(call: Call, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    if call.layer.kind == "GroupNormalization":
        x = aten.to_float(x)
    x = aten.contiguous(x)
    output = x.empty_like()
    groups = x.shape[0], call.attribute("num_groups", x.shape[1])
    kernel(x, work=Work(KernelKind.CHANNEL_NORM, overhead=0.5, blocks=prod(groups) or inf))
    kernel(output, x)
    statistics = _statistics(x, groups)
    if call.layer.kind == "InstanceNormalization":  # it is BatchNorm over a batch of one, reshaped
        output = output.view(output.shape, output.strides)
    return record(output, [x, weight, bias], partial(_from_packed, STRIDED), saved=[x, *statistics])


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
        kernel(result, packed, output, packed if prod(packed.shape[-1:]) > _CACHED_ROW else None)
        return [result]

    if widen and x.dtype != FLOAT16 and x.dtype.bits < FLOAT32.bits:
        x = aten.cast(x, FLOAT32)
    output = x.new_empty(x.shape, FLOAT32 if widen and x.dtype == FLOAT16 else None)
    kernel(output, x, x if prod(x.shape[-1:]) > _CACHED_ROW else None)
    x.contiguous()
    return record(output, [x], backward, saved=[output])


@rule("LRN", "LpNormalization", "MeanVarianceNormalization")
def stepwise_norm(call: Call, x: Tensor) -> Tensor:
    """Written in Python: a square, a sum, a root and a division."""
    steps = [x.result_like() for _ in range(3 if call.layer.kind == "LRN" else 0)]
    return record(x.result_like(), [x], saved=[x, *steps])


def _statistics(x: Tensor, shape: Shape) -> list[Tensor]:
    return [x.new_empty(shape, FLOAT32), x.new_empty(shape, FLOAT32)]


def _from_packed(work: Work, grad: Tensor, edges: Edges, x: Tensor, *_: Tensor) -> Gradients:
    packed = x.contiguous(), grad.contiguous()
    gradients = _blank_gradients(packed[1], edges)
    if edges[0]:
        kernel(*packed, *packed, gradients[0], work=work)  # the sums first
    if any(edges[1:]):
        kernel(*packed, work=work)
    return gradients


def _blank_gradients(grad: Tensor, edges: Edges) -> Gradients:
    return [edge and grad.new_empty(edge.shape, edge.dtype) for edge in edges]
