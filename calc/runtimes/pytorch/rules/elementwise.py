"""Activations and arithmetic. What each keeps, and its backward's temporaries, follow PyTorch's derivatives.yaml."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Literal, NamedTuple

from calc.core.dtypes import BOOL, FLOAT32
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import needs_grad, record
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, elementwise_kernel, kernel, pointwise

Edges = Sequence[Edge | None]


class Unary(NamedTuple):
    keeps: Literal["input", "output", "nothing"]
    temporaries: int = 0  # of the input's size, alive beside the gradient
    in_float32: bool = False  # under autocast


_UNARY = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh"), Unary("output")),
    **dict.fromkeys(("Gelu", "Silu", "Mish", "Clip", "HardSwish", "HardSigmoid"), Unary("input")),
    **dict.fromkeys(("LeakyRelu", "Elu", "Selu", "Celu", "ThresholdedRelu", "Shrink"), Unary("input")),
    **dict.fromkeys(("Swish", "FastGelu", "QuickGelu"), Unary("input")),
    **dict.fromkeys(("Neg", "Floor", "Ceil", "Round", "Sign", "Trilu"), Unary("nothing")),
    **dict.fromkeys(("Abs", "Sin"), Unary("input", 1)),
    **dict.fromkeys(("Cos", "Erf", "Atan", "Asinh", "Acosh", "Atanh", "Softsign"), Unary("input", 2)),
    **dict.fromkeys(("Sinh", "Cosh", "Asin", "Acos", "Tan"), Unary("input", 1, in_float32=True)),
    "Sqrt": Unary("output", 1),
    "Exp": Unary("output", in_float32=True),
    "Log": Unary("input", in_float32=True),
    "Softplus": Unary("input", in_float32=True),
    "Rsqrt": Unary("output", 2, in_float32=True),
    "Reciprocal": Unary("output", 2, in_float32=True),
}
_RECOVERABLE_FROM_OUTPUT = ("LeakyRelu", "Elu", "Selu")


def _chain(temporaries: int, grad: Tensor, _: Edges, kept: Tensor | None = None) -> Gradients:
    steps = [pointwise(kept or grad) for _ in range(temporaries)]
    return [pointwise(grad, *steps[-1:] or filter(None, [kept]))]


_CHAINS = [partial(_chain, temporaries) for temporaries in range(5)]


@rule(*_UNARY)
def unary(call: Call, x: Tensor, *_: Tensor | None) -> Tensor:
    """In place, a kernel that needs its input for backward copies it first."""
    if not call.layer.in_place:
        return apply(call.layer.kind, x)
    keeps, temporaries, in_float32 = _UNARY[call.layer.kind]
    x = aten.to_float(x) if in_float32 else x
    output = x.detach()
    copies = keeps == "input" and call.layer.kind not in _RECOVERABLE_FROM_OUTPUT and needs_grad(x)
    elementwise_kernel(x, x)
    temporaries += 2 * x.is_view  # backward copies the base's gradient, and then the view's part of it
    return record(output, [x], _CHAINS[temporaries], saved=[x.result_like() if copies else output])


def apply(kind: str, x: Tensor) -> Tensor:
    keeps, temporaries, in_float32 = _UNARY[kind]
    x = aten.to_float(x) if in_float32 else x
    output = pointwise(x)
    kept = x if keeps == "input" else output if keeps == "output" else None
    return record(output, [x], _CHAINS[temporaries], saved=[kept])


def plus(*operands: Tensor) -> Tensor:
    """With one operand, the other is a Python number. So it is for `times`."""
    return record(pointwise(*operands), operands, aten.pass_through)


def minus(a: Tensor, b: Tensor) -> Tensor:
    return record(pointwise(a, b), [a, b], _of_a_difference)


def times(a: Tensor, b: Tensor | None = None) -> Tensor:
    return _product(pointwise(a, b) if b else pointwise(a), a, b)


def square(x: Tensor) -> Tensor:
    x = aten.to_float(x)
    return record(pointwise(x), [x], _CHAINS[2], saved=[x])


def _of_a_difference(grad: Tensor, edges: Edges) -> Gradients:
    return [grad, edges[1] and pointwise(grad)]


def add(call: Call, *operands: Tensor | None) -> Tensor:
    if len(operands) > 2:
        return reduce(lambda total, operand: add(call, total, operand), operands[2:], add(call, *operands[:2]))
    tensors = _tensors(call, operands)
    first = tensors[0]
    if not (call.layer.in_place and first.shape == call.shape):
        return record(pointwise(*tensors), tensors, aten.pass_through)
    elementwise_kernel(first, *tensors)
    return record(first.detach(), tensors, aten.pass_through)


rule("Add", "Sum")(add)  # as a decorator it would hide that `add` returns one tensor


@rule("Sub")
def subtract(call: Call, a: Tensor | None, b: Tensor | None) -> Tensor:
    return record(pointwise(*_tensors(call, (a, b))), [a, b], _of_a_difference)


@rule("Mul")
def multiply(call: Call, a: Tensor | None, b: Tensor | None) -> Tensor:
    return _product(pointwise(*_tensors(call, (a, b))), a, b)


def _product(output: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
    """Each factor is kept only if the other needs a gradient."""
    return record(output, [a, b], _of_a_product, saved=[a if needs_grad(b) else None, b if needs_grad(a) else None])


def _of_a_product(grad: Tensor, edges: Edges, a: Tensor | None, b: Tensor | None) -> Gradients:
    second = edges[1] and pointwise(grad, *filter(None, [a]))
    return [edges[0] and pointwise(grad, *filter(None, [b])), second]


@rule("Div")
def divide(call: Call, a: Tensor | None, b: Tensor | None) -> Tensor:
    def backward(grad: Tensor, edges: Edges, a: Tensor | None, b: Tensor | None) -> Gradients:
        second = None
        if edges[1] and b:  # -grad * ((a / b) / b)
            quotient = pointwise(a or b, b)
            steps = pointwise(quotient, b), pointwise(grad)
            second = pointwise(*steps[::-1])
            del quotient, steps
        return [edges[0] and pointwise(grad, *filter(None, [b])), second]

    output = pointwise(*_tensors(call, (a, b)))
    return record(output, [a, b], backward, saved=[a if needs_grad(b) else None, b])


@rule("Pow")
def power(call: Call, base: Tensor | None, exponent: Tensor | None) -> Tensor:
    x, *others = (aten.to_float(tensor) for tensor in _tensors(call, (base, exponent)))
    return record(pointwise(x, *others), [x], _CHAINS[2], saved=[x])


@rule("Max", "Min", "Mod", "Mean", "PRelu")
def extremum(call: Call, *operands: Tensor | None) -> Tensor:
    tensors = _tensors(call, operands)
    if call.layer.kind == "PRelu":
        tensors = [aten.to_half(tensor) for tensor in tensors]
    return record(pointwise(*tensors), tensors, _one_kernel_each, saved=tensors)


@rule("Where")
def where(call: Call, condition: Tensor | None, a: Tensor | None, b: Tensor | None) -> Tensor:
    values = [tensor for tensor in (a, b) if tensor]
    dtype = max((tensor.dtype for tensor in values), key=lambda dtype: dtype.bits, default=call.dtype())
    output = pointwise(*values, *_tensors(call, [condition]), dtype=dtype)
    return record(output, [a, b], _one_kernel_each, saved=[condition])


@rule("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "IsNaN", "IsInf")
def logical(call: Call, *operands: Tensor | None) -> Tensor:
    return pointwise(*_tensors(call, operands), dtype=BOOL)


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift")
def bitwise(call: Call, *operands: Tensor) -> Tensor:
    return pointwise(*operands)


@rule("Cast", "CastLike")
def cast(call: Call, x: Tensor) -> Tensor:
    return aten.cast(x, call.dtype())


@rule("Upcast")
def upcast(call: Call, x: Tensor) -> Tensor:
    return x if x.dtype.bits >= FLOAT32.bits else aten.cast(x, FLOAT32)


@rule("UpcastUnlessAutocast")
def upcast_unless_autocast(call: Call, x: Tensor) -> Tensor:
    return x if call.process.autocast else aten.cast(x, FLOAT32)


@rule("Downcast")
def downcast(call: Call, x: Tensor, original: Tensor) -> Tensor:
    return aten.cast(x, original.dtype)


@rule("ToLinearType")
def to_linear_type(call: Call, x: Tensor) -> Tensor:
    """Back to what the model's Linear layers give."""
    return aten.cast(x, call.process.autocast or call.process.float_type)


@rule("Dropout")
def dropout_layer(call: Call, x: Tensor) -> Tensor:
    return dropout(x) if call.process.training else x


def dropout(x: Tensor) -> Tensor:
    """The fused kernel keeps a mask of one byte an element."""
    mask, output = x.empty_like(BOOL), x.empty_like()
    kernel(output, x, mask)
    return record(output, [x], _masked, saved=[mask])


def _masked(grad: Tensor, _: Edges, mask: Tensor) -> Gradients:
    result = grad.empty_like()
    kernel(result, grad, mask)
    return [result]


@rule("Glu")
def gated_linear_unit(call: Call, x: Tensor) -> Tensor:
    return record(x.new_result(call.shape), [x], saved=[x])


def _one_kernel_each(grad: Tensor, edges: Edges, *_: object) -> Gradients:
    return [edge and pointwise(grad) for edge in edges]


def _tensors(call: Call, operands: Sequence[Tensor | None]) -> list[Tensor]:
    """Without the Python numbers; where all are numbers, they become a tensor."""
    return [operand for operand in operands if operand] or [call.new_result()]
