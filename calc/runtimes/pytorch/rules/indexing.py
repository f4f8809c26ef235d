"""Lookups, scatters, and tensors made from nothing."""

from collections.abc import Sequence

from calc.core.dtypes import FLOAT32, INT64
from calc.devices.kernels.work import STRIDED
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.dispatch import one_kernel
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel

# aten/src/ATen/native/cuda/Embedding.cu and EmbeddingBackwardKernel.cu
_MOST_INDICES_UNSORTED = 3072
_ROWS_PER_PARTIAL_SUM = 10


@rule("Embedding")
def embedding(call: Call, table: Tensor, indices: Tensor) -> Tensor:
    """The gradient is dense. With many indices, backward sorts them and sums each row's share in pieces."""

    def backward(grad: Tensor, edges: Sequence[Edge], indices: Tensor) -> Gradients:
        packed = indices.contiguous(), grad.contiguous()
        result = _summed_by_row(grad, edges[0], indices.elements, indices.elements > _MOST_INDICES_UNSORTED)
        del packed
        return [result]

    flat = indices.contiguous()
    return record(table.new_result((*flat.shape, table.shape[1])), [table], backward, saved=[indices])


@rule("EmbeddingBag")
def embedding_bag(call: Call, table: Tensor, indices: Tensor, offsets: Tensor) -> Sequence[Tensor]:
    def backward(grad: Tensor, edges: Sequence[Edge], indices: Tensor, *_: Tensor) -> Gradients:
        return [_summed_by_row(grad.contiguous(), edges[0], indices.elements, sorts=True)]

    bags = [call.new_result(index) for index in range(1, len(call.shapes))]
    output = table.new_empty(call.shape)
    _rows_kernel(output, indices.elements)
    return record(output, [table], backward, saved=[indices, offsets, *bags]), *bags


def _rows_kernel(x: Tensor, count: int) -> None:
    """One that reads a row for each of `count` indices, and writes their sums to `x`."""
    elements = count * x.shape[-1] + x.elements
    x.process.launch(STRIDED, elements, x.dtype.bytes_for(elements))


def _summed_by_row(grad: Tensor, table: Edge, count: int, sorts: bool) -> Tensor:
    rows, width = table.shape
    sorted_indices = [grad.new_result((count,), INT64) for _ in range(2 * sorts)]
    result = grad.new_result((rows, width))
    if sorted_indices:
        partial_sums = count // _ROWS_PER_PARTIAL_SUM + min(count, rows)
        _rows_kernel(grad.new_empty((partial_sums, width), FLOAT32), count)
    return result


@rule("Gather", "GatherElements", "GatherND", "Compress")
def gather(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    kept = [indices, x] if call.layer.kind == "GatherElements" else [indices]
    return record(x.new_result(call.shape), [x], saved=kept)


@rule("Scatter", "ScatterElements", "ScatterND")
def scatter(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return record(x.new_result(x.shape), [x, updates], saved=[indices])


@rule("Assign")
def assign(call: Call, x: Tensor, values: Tensor) -> Tensor:
    """It writes in place. Backward copies the whole gradient, and then the part that was written."""

    def backward(grad: Tensor, edges: Sequence[Edge | None]) -> Gradients:
        whole, part = grad.result_like(), edges[1] and grad.new_result(edges[1].shape)
        return [whole, part and part.result_like()]

    kernel(values, values)
    return record(x.detach() if x.is_dense else x.result_like(), [x, values], backward)


@rule("Shape", "Size", "Range", "ConstantOfShape", "EyeLike", "OneHot", "NonZero", "NonMaxSuppression")
@rule("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
def create(call: Call, *_: Tensor | None) -> Tensor:
    return call.new_result()


rule("Unique")(one_kernel)
