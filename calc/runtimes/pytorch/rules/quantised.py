"""Linear layers with quantised weights (bitsandbytes/autograd/_functions.py). The weights take no gradient."""

from collections.abc import Sequence

from calc.core.dtypes import FLOAT32, INT8, INT32, DType, Shape
from calc.devices.kernels.work import ELEMENTWISE, KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, cublas_kernel, kernel
from calc.runtimes.pytorch.weights import FORMATS

_FEW_ROWS = 4  # up to so many, a 4-bit kernel multiplies without expanding the weight
# A guess: each of its calls passes through a custom Function and ctypes, which takes as long as a few launches.
_THROUGH_PYTHON = Work(KernelKind.STRIDED, launches=4)
# LLM.int8 seeks its input's outliers, gathers their columns and the weight's, and adds their product: a kernel each.
_SPLITTING_OUTLIERS = Work(KernelKind.STRIDED, launches=14)


def quantised_linear(x: Tensor, weight: Tensor, width: int, layout: str | None) -> Tensor:
    shape = (*x.shape[:-1], width)
    if weight.dtype.bits == 8:
        return _in_8_bits(x, weight, shape)
    compute = _compute_type(x.process) if layout in (None, "int4", "int4-double") else x.dtype
    return aten.cast(_in_4_bits(aten.cast(x, compute), weight, shape, layout == "int4-double"), x.dtype)


def _compute_type(process: Process) -> DType:
    half = process.half_type
    text = (
        f"4-bit layers are taken to compute in {half}. Pass bnb_4bit_compute_dtype=torch.{half}, or they use float32."
    )
    process.note(text)
    return (
        FLOAT32
        if not process.autocast and process.assumptions.in_worst_case("4-bit layers that compute in float32")
        else half
    )


def _in_4_bits(x: Tensor, weight: Tensor, shape: Shape, double: bool) -> Tensor:
    """The weight is expanded for the product, and again for backward. Nothing is kept in between."""
    extents, blocks = weight.shape, weight.elements // FORMATS["int4"].block

    def expanded(like: Tensor) -> Tensor:
        _scales = [like.new_result((blocks,), FLOAT32) for _ in range(2)][1] if double else None
        return _dequantised(like, extents, bits=4)

    def backward(grad: Tensor, edges: Sequence[Edge]) -> Gradients:
        whole, packed = expanded(grad), grad.contiguous()
        result = grad.new_empty(edges[0].shape)
        cublas_kernel(result, packed, whole)
        return [result]

    if x.elements <= _FEW_ROWS * x.shape[-1]:
        x.process.launch(_THROUGH_PYTHON, 0, weight.bytes)
        return record(x.new_empty(shape), [x], backward)
    whole, packed = expanded(x), x.contiguous()
    output = x.new_empty(shape)
    cublas_kernel(output, packed, whole)
    return record(output, [x], backward)


def _in_8_bits(x: Tensor, weight: Tensor, shape: Shape) -> Tensor:
    """The input is quantised too, and sums are int32. Backward expands the weight."""
    extents = weight.shape

    def backward(grad: Tensor, edges: Sequence[Edge], _: Tensor) -> Gradients:
        whole, result = _dequantised(grad, extents, bits=8), grad.new_empty(edges[0].shape)
        kernel(whole, whole)  # it is cast, and then scaled
        cublas_kernel(result, grad, whole)
        return [result]

    rounded, _scales, sums = x.result_like(INT8), x.new_result(x.shape[:-1], FLOAT32), x.new_empty(shape, INT32)
    output = x.new_empty(shape)
    cublas_kernel(sums, rounded, weight)
    kernel(output, sums, work=_THROUGH_PYTHON)
    # abs, a comparison, and `any` twice
    kernel(x, x, x, rounded, rounded, rounded, work=_SPLITTING_OUTLIERS, flops=6 * x.elements)
    x.process.launch(ELEMENTWISE, 0, 4 * output.bytes)  # addmm copies the output, and adds to the copy
    return record(output, [x], backward, saved=[x])


def _dequantised(like: Tensor, extents: Shape, bits: int) -> Tensor:
    whole = like.new_empty(extents)
    like.process.launch(_THROUGH_PYTHON, whole.elements, whole.bytes + whole.elements * bits // 8)
    return whole
