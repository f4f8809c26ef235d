"""Matrix products (aten/src/ATen/native/Linear.cpp and LinearAlgebra.cpp)."""

import re
from collections.abc import Sequence
from math import prod

import numpy

from calc.core.dtypes import Shape
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import needs_grad, record
from calc.runtimes.pytorch.rules.dispatch import one_kernel
from calc.runtimes.pytorch.rules.quantised import quantised_linear
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, cublas_kernel, elementwise_kernel


@rule("Linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    axis = call.attribute("outputs_axis")
    if not weight.dtype.floating and x.dtype.floating:
        if call.attribute("own_kernel"):  # such as Marlin, which expands the weight as it multiplies
            return call.new_result()
        stored = call.architecture.state_dict.get(call.layer.inputs[1])
        return quantised_linear(x, weight, weight.shape[axis], stored.quantised if stored else None)
    return project(x, weight, bias, axis)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None, axis: int = 0) -> Tensor:
    """The leading axes are folded into one, which copies an input that is not contiguous."""
    shape = (*x.shape[:-1], weight.shape[axis])
    bias, weight, x = aten.to_half(bias), aten.to_half(weight), aten.to_half(x)
    matrix = aten.transpose(weight) if axis == 0 else weight
    rows = aten.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
    if bias is None or x.rank == 2 or x.is_contiguous:
        return aten.reshape(product(rows, matrix, bias), shape)
    output = aten.reshape(product(rows, matrix), shape)
    del rows
    elementwise_kernel(output, output, bias)
    return record(output.detach(), [output, bias], aten.pass_through)


@rule("MatMul")
def matmul_layer(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return aten.reshape(matmul(a, b), call.shape)


@rule("Gemm")
def gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    c, b, a = aten.to_half(c), aten.to_half(b), aten.to_half(a)
    if a.rank != 2 or b.rank != 2:
        return aten.reshape(matmul(a, b), call.shape)
    a, b = (aten.transpose(x) if call.attribute(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    return product(a, b, c)


@rule("Einsum")
def einsum(call: Call, *operands: Tensor) -> Sequence[Tensor]:
    """Two operands are rearranged for one batched product. Any other equation counts as one kernel."""
    terms = re.fullmatch(r"(\w+),(\w+)->(\w+)", str(call.attribute("equation")).replace(" ", ""))
    if not terms:
        return one_kernel(call, *operands)
    left, right, result = terms.groups()
    batch = [axis for axis in result if axis in left and axis in right]
    rows, columns = ([axis for axis in result if axis not in other] for other in (right, left))
    inner = [axis for axis in left if axis not in result]
    if sorted(left) != sorted(batch + rows + inner) or sorted(right) != sorted(batch + inner + columns):
        return one_kernel(call, *operands)

    def as_matrices(x: Tensor, axes: str, *groups: list[str]) -> Tensor:
        shape = tuple(prod(x.shape[axes.index(axis)] for axis in group) for group in groups)
        return aten.reshape(aten.permute(x, tuple(axes.index(axis) for group in groups for axis in group)), shape)

    a, b = map(aten.to_half, operands)
    output = product(as_matrices(a, left, batch, rows, inner), as_matrices(b, right, batch, inner, columns))
    order = batch + rows + columns
    output = aten.reshape(output, tuple(call.shape[result.index(axis)] for axis in order))
    return [aten.permute(output, tuple(map(order.index, result)))]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Broadcast operands and those whose leading axes can't be folded are copied, and the copies are what is kept."""
    b, a = aten.to_half(b), aten.to_half(a)
    if a.rank == 1:
        a = aten.reshape(a, (1, *a.shape))
    if b.rank == 1:
        b = aten.reshape(b, (*b.shape, 1))
    if b.rank == 2 and (a.rank == 2 or a.is_contiguous or b.edge):
        rows = aten.reshape(a, (prod(a.shape[:-1]), a.shape[-1]))
        return aten.reshape(product(rows, b), (*a.shape[:-1], b.shape[-1]))
    batch = numpy.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.shape[:-2] != b.shape[:-2] else a.shape[:-2]
    left, right = (aten.reshape(aten.expand(x, batch + x.shape[-2:]), (prod(batch), *x.shape[-2:])) for x in (a, b))
    return aten.reshape(product(left, right), (*batch, a.shape[-2], b.shape[-1]))


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """mm, addmm or bmm. Each operand is kept only if the other needs a gradient."""

    def backward(grad: Tensor, edges: Sequence[Edge | None], a: Tensor | None, b: Tensor | None) -> Gradients:
        if grad.rank == 3 or not edges[2]:
            second = edges[1] and a and _gradient(edges[1], grad, a)
            return [edges[0] and b and _gradient(edges[0], grad, b), second]
        return [edges[0] and b and _gradient(edges[0], grad, b), edges[1] and a and _gradient(edges[1], grad, a), grad]

    output = _gemm((*a.shape[:-1], b.shape[-1]), None, a, b)
    if bias:
        output.process.use_cublaslt()
    return record(output, [a, b, bias], backward, saved=[a if needs_grad(b) else None, b if needs_grad(a) else None])


def _gradient(edge: Edge, grad: Tensor, other: Tensor) -> Tensor:
    """A transposed matrix gets a transposed gradient, so that a weight's needs no copy."""
    transposed = len(edge.shape) == 2 and edge.strides == (1, edge.shape[0])
    result = _gemm(edge.shape, edge.strides if transposed else None, grad, other)
    return result.view(result.shape, result.strides) if result.rank == 3 else result  # matmul reshapes its operands


def _gemm(shape: Shape, strides: Shape | None, a: Tensor, b: Tensor) -> Tensor:
    output = a.new_empty(shape, strides=strides)
    copies = [x.new_result(x.shape) for x in (a, b) if not _suits_cublas(x)]
    cublas_kernel(output, a, b)
    del copies
    return output


def _suits_cublas(x: Tensor) -> bool:
    """It takes matrices by rows or by columns, with any gap between them."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows) or x.is_contiguous
