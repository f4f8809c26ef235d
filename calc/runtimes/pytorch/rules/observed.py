"""Calls that only a captured module has, and the rule for those whose derivative was observed when it was captured.

An observed layer's attributes refer to its operands by position: first its inputs, then its outputs.

    keeps      the operands that are saved for backward
    copies     pairs of (operand, bits): further saved tensors, each of that operand's shape
    backward   such pairs for what backward allocates, in order; (~n, 0) frees the nth of them
    scratch    the same for the temporaries of its forward
    oversized  whether its scalar result keeps memory for every element of the first operand
    gradients  for each input, which of those allocations is its gradient, or PASSED_ON, or NO_GRADIENT
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod

from calc.core.dtypes import FLOAT32, DType, Shape
from calc.devices.kernels.work import KernelKind, Work
from calc.network.layers import NO_GRADIENT, PASSED_ON, SCALAR
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch import strides as layout
from calc.runtimes.pytorch.autograd import needs_grad, record, record_several
from calc.runtimes.pytorch.rules.dispatch import from_any_gradient
from calc.runtimes.pytorch.rules.elementwise import dropout
from calc.runtimes.pytorch.rules.linear import linear, product
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, elementwise_kernel, empty, kernel, pointwise, reduce

_LONGEST_MASKED_ROW = 1024

# Products that have no rule of their own: where the first factor is, and the multiplications by the operands' shapes.
_PRODUCTS: dict[str, tuple[int, Callable[..., int]]] = {
    **dict.fromkeys(("mv", "dot", "vdot"), (0, lambda a, *_: prod(a))),
    "addmv": (1, lambda a, *_: prod(a)),
    "addbmm": (1, lambda a, b, *_: prod(a) * b[-1]),
    "_grouped_mm": (0, lambda a, b, *_: prod(a[-len(b) :]) * b[-1]),
    "_euclidean_dist": (0, lambda a, b, *_: prod(a) * b[-2]),
    "_trilinear": (0, lambda a, weight, *_: prod(a[:-1]) * prod(weight)),  # nn.Bilinear
}

rule("Affine")(linear)  # F.linear on a computed weight, which LoRA and quantising leave alone


@rule("Observed")
def observed(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    first, multiplications = _PRODUCTS.get(call.attribute("operator"), (0, None))
    cost = _product_cost(call, inputs[first:], multiplications) if multiplications else None
    if cost:
        outputs = [empty(call.process, call.shape, call.dtype())]
        call.process.launch(*cost)
    else:
        outputs = _outputs(call, inputs)
    if call.attribute("cublas"):
        call.process.use_cublas()
    operands = [*inputs, *outputs]
    shapes = {index: each.shape for index, each in enumerate(operands) if each} | {SCALAR: ()}
    _replay(call.attribute("scratch", ()), shapes, outputs[0])
    if not any(map(needs_grad, inputs)):
        return outputs
    events, gradients = call.attribute("backward", ()), call.attribute("gradients")

    def backward(grads: Tensor | Gradients, edges: Sequence[Edge | None], *_: object) -> Gradients:
        grad = grads if isinstance(grads, Tensor) else next(filter(None, grads))
        for edge in edges[first : first + 2]:
            if cost and edge:
                grad.process.launch(*cost)
        if not gradients:
            return from_any_gradient(grad, edges)
        made = _replay(events, shapes, grad)
        sources = [grad if index == PASSED_ON else None if index == NO_GRADIENT else made[index] for index in gradients]
        return [edge and each and _as_gradient(each, edge) for edge, each in zip(edges, sources, strict=False)]

    saved = [operands[index] for index in call.attribute("keeps", ())]
    saved += [_new(outputs[0], shapes[operand], bits) for operand, bits in _pairs(call.attribute("copies", ()))]
    return record_several(outputs, inputs, backward, saved)


def _product_cost(
    call: Call, factors: Sequence[Tensor | None], multiplications: Callable[..., int]
) -> tuple[Work, int, int]:
    tensors = [each for each in factors if each]
    moved = sum(each.bytes for each in tensors) + call.dtype().bytes_for(prod(call.shape))
    return Work(KernelKind.GEMM, tensors[0].dtype), 2 * multiplications(*(each.shape for each in tensors)), moved


def _outputs(call: Call, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    tensors = [each for each in inputs if each]
    if results := call.attribute("results"):  # of a custom Function, whose forward has run as layers of its own
        return [each.detach() for each in tensors[-results:]]
    if call.layer.in_place:
        elementwise_kernel(tensors[0], *tensors)
        return [tensors[0].detach()]
    if call.attribute("oversized"):
        return [tensors[0].result_like(call.dtype()).view((), ())]
    if view := call.attribute("view"):
        gap = 1 if view == "packed" else 2
        return [
            Tensor(
                tensors[0].storage, shape, tuple(gap * each for each in layout.contiguous(shape)), call.dtype(), True
            )
            for shape in call.shapes
        ]
    if call.attribute("pointwise") and tensors:
        return [pointwise(*tensors, dtype=call.dtype(index)) for index in range(len(call.shapes))]
    if axes := call.attribute("axes"):
        first = reduce(tensors[0], {axis % max(tensors[0].rank, 1) for axis in axes}, call.shape, call.dtype())
        return [first, *map(call.new_result, range(1, len(call.shapes)))]
    return [call.new_result(index) for index in range(len(call.shapes))]


def _replay(events: Sequence[int], shapes: Mapping[int, Shape], beside: Tensor) -> list[Tensor | None]:
    """Each allocation, or None where it has been freed."""
    made: list[Tensor | None] = []
    for operand, bits in _pairs(events):
        if bits:
            made.append(_new(beside, shapes[operand], bits))
        else:
            made[~operand] = None
    return made


def _pairs(flat: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _new(beside: Tensor, shape: Shape, bits: int) -> Tensor:
    dtype = beside.dtype if beside.dtype.bits == bits else DType("", bits)
    return beside.result_like(dtype) if shape == beside.shape else beside.new_result(shape, dtype)


def _as_gradient(x: Tensor, edge: Edge) -> Tensor:
    strides = x.strides if x.shape == edge.shape else layout.contiguous(edge.shape)
    return Tensor(x.storage, edge.shape, strides, edge.dtype, x.is_view or x.elements != prod(edge.shape))


@rule("Identity", "Carry")  # the second is a loop's state, as its first iteration gets it
def identity(call: Call, x: Tensor) -> Tensor:
    return x


@rule("Detach")
def detach(call: Call, x: Tensor) -> Tensor:
    return x.detach()


@rule("Clone")
def clone(call: Call, x: Tensor) -> Tensor:
    """With a format and without `always`, it is `contiguous`."""
    if (form := call.attribute("format")) is None:
        return aten.clone(x)
    last = form == "channels_last"
    copy = x.new_result_formatted(x.shape, last) if call.attribute("always") else x.contiguous(last)
    return x if copy is x else record(copy, [x], aten.pass_through)


@rule("Overwrite")
def overwrite(call: Call, x: Tensor, source: Tensor | None) -> Tensor:
    elementwise_kernel(x, source or x)
    return record(x.detach(), [source], aten.pass_through)


@rule("ToHalf")
def to_half(call: Call, x: Tensor) -> Tensor:
    return aten.to_half(x)


@rule("ActiveDropout")
def active_dropout(call: Call, x: Tensor) -> Tensor:
    """One that was seen to drop, whatever the model's mode."""
    return dropout(x)


@rule("MaskedSoftmax")
def masked_softmax(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    """Long rows fall back to masked_fill and softmax (aten/src/ATen/native/cuda/SoftMax.cu)."""
    output = x.empty_like()
    packed = mask.contiguous()
    if x.shape[-1] > _LONGEST_MASKED_ROW:
        _filled, output = x.result_like(), x.empty_like()
    kernel(output, x, packed)
    return record(output, [x], saved=[output, mask])


@rule("BatchedGemm")
def batched_gemm(call: Call, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    wide_c, b, a = aten.to_half(c), aten.to_half(b), aten.to_half(a)
    output = product(a, b)
    scaled = call.attribute("scaled")
    return record(output.detach(), [output, wide_c], lambda grad, _: [grad.result_like() if scaled else grad, grad])


@rule("Stack")
def stack(call: Call, *pieces: Tensor) -> Tensor:
    axis = call.attribute("axis")

    def backward(grad: Tensor, edges: Sequence[Edge | None]) -> Gradients:
        return [edge and grad.view(edge.shape, grad.strides[:axis] + grad.strides[axis + 1 :]) for edge in edges]

    return record(call.new_result(), pieces, backward)


@rule("Unbind")
def unbind(call: Call, x: Tensor) -> Sequence[Tensor]:
    axis = call.attribute("axis")
    pieces = [x.view(shape, x.strides[:axis] + x.strides[axis + 1 :]) for shape in call.shapes]
    return record_several(pieces, [x], from_any_gradient)


@rule("FusedCell")
def fused_cell(
    call: Call, gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Tensor | None
) -> Sequence[Tensor]:
    """What LSTMCell and GRUCell do after their two products (aten/src/ATen/native/cuda/RNN.cu)."""
    is_lstm = len(call.shapes) == 3

    def backward(grads: Tensor | Gradients, edges: Sequence[Edge | None], gates: Tensor, *_: object) -> Gradients:
        first = gates.result_like()
        second = first if is_lstm else gates.result_like()
        sums = [edge and reduce(first, (0,), edge.shape) for edge in edges[3:]]
        return [first, second, gates.new_result(state_shape), *sums]

    state_shape = state.shape
    outputs = [state.new_empty(shape) for shape in call.shapes]  # the last is a workspace
    kernel(gates, hidden_gates, state, *outputs)
    saved = [gates, hidden_gates, state, *outputs[1:]]
    return record_several(outputs, [gates, hidden_gates, state, *biases], backward, saved)


@rule("FusedRMSNorm")
def rms_norm(call: Call, x: Tensor, weight: Tensor | None) -> Tensor:
    x = aten.to_float(x)
    packed = x.contiguous()
    return record(packed.result_like(), [x, weight], saved=[x, x.new_empty(x.shape[: call.attribute("axis")], FLOAT32)])
