"""scaled_dot_product_attention, with the kernel that PyTorch picks (ATen/native/transformers/cuda/sdp_utils.cpp)."""

from collections.abc import Sequence

from calc.allocators.allocator import round_up
from calc.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT8, Shape
from calc.simulate.pytorch import aten
from calc.simulate.pytorch.autograd import Edge, Gradients, needs_grad, record
from calc.simulate.pytorch.rules.dispatch import one_kernel
from calc.simulate.pytorch.rules.elementwise import dropout
from calc.simulate.pytorch.rules.linear import matmul
from calc.simulate.pytorch.rules.normalisation import softmax
from calc.simulate.pytorch.rules.registry import Call, rule
from calc.simulate.pytorch.tensor import Tensor, pointwise

_HEADS_FIRST = (0, 2, 1, 3)  # the kernels write (batch, tokens, heads, width), and return that transposed
_MASK_ALIGNMENT = 8


@rule("Attention")
def attention(call: Call, *inputs: Tensor | None) -> Tensor | Sequence[Tensor]:
    query, key, value, mask, *cache = [*inputs, None, None, None]
    if not (query and key and value) or any(cache) or len(call.layer.outputs) > 1 or key.rank != query.rank:
        return one_kernel(call, *inputs)  # ONNX's own operator, with packed weights or a cache
    if heads := call.attribute("q_num_heads") if query.rank == 3 else None:
        query, key, value = _split(query, heads), *(_split(x, call.attribute("kv_num_heads")) for x in (key, value))
        return aten.reshape(aten.permute(_attend(call, query, key, value, mask), _HEADS_FIRST), call.shape)
    return _attend(call, query, key, value, mask)


def _split(x: Tensor, heads: int) -> Tensor:
    return aten.permute(aten.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _HEADS_FIRST)


def _attend(call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    drops = call.attribute("dropout", False)
    if call.attribute("eager"):
        return _eager(query, key, value, mask, drops)
    mask, value, key, query = (aten.to_half(mask), *(aten.to_half(x) for x in (value, key, query)))
    if mask and mask.dtype == BOOL:
        mask = mask.new(mask.shape, query.dtype)
    capability, width = call.runtime.hardware.capability, query.shape[-1]
    half = query.dtype in (FLOAT16, BFLOAT16)
    if query.rank == 4 and all(x.strides[-1] == 1 for x in (query, key, value)):
        if not call.runtime.hardware.is_gpu:
            return _efficient(query, key, value, None)
        if half and capability >= (8, 0) and mask is None and width <= 256 and width == value.shape[-1]:
            return _flash(query, key, value)
        aligned = not width % (8 if half else 4) and not value.shape[-1] % (8 if half else 4)
        if capability >= ((8, 0) if query.dtype == BFLOAT16 else (5, 0)) and aligned:
            mask = mask and _aligned(mask)
            return _efficient(query, key, value, mask)
    return _math(query, key, value, mask, drops)


def _flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch, heads, tokens, width = query.shape

    def backward(grad: Tensor, edges: Sequence[Edge | None], *saved: Tensor) -> Gradients:
        query, key, value, output, _ = saved
        packed = grad.permute(_HEADS_FIRST).contiguous(), output.permute(_HEADS_FIRST).contiguous()
        gradients = [x.like() for x in (query, key, value)]
        rows = batch * heads * round_up(tokens, 128)
        grouped = [grad.dtype.bytes_for(batch * heads * key.shape[2] * width)] * 2 * (key.shape[1] != heads)
        grad.runtime.scratch(4 * rows, 4 * rows * round_up(width, 32), *grouped)
        del packed
        return [gradient.view(gradient.shape, gradient.strides) for gradient in gradients]

    output, sums = query.like(), query.new((batch, heads, tokens), FLOAT32)
    return record(output, [query, key, value], backward, saved=[query, key, value, output, sums])


def _aligned(mask: Tensor) -> Tensor:
    """Its rows are padded where they don't start at a multiple of eight."""
    if not any(stride % _MASK_ALIGNMENT for stride in mask.strides[:-1]):
        return mask
    padded = mask.new((*mask.shape[:-1], round_up(mask.shape[-1] + 1, _MASK_ALIGNMENT)))
    return record(padded.view(mask.shape, padded.strides), [mask])


def _efficient(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    batch, heads, tokens, width = query.shape

    def backward(grad: Tensor, edges: Sequence[Edge | None], *saved: Tensor) -> Gradients:
        query, key, value, *_ = saved
        packed = grad.permute(_HEADS_FIRST).contiguous()
        gradients = [_tokens_first(grad, (batch, heads, *x.shape[2:])) for x in (query, key, value)]
        bias = edges[3] and grad.new((batch, heads, tokens, round_up(key.shape[2], 16)))
        if grad.dtype == FLOAT32:  # (grad * output).sum(-1), transposed
            products = packed.like()
            sums = [products.new((batch, tokens, heads)), products.new((batch, heads, tokens))][1]
            del products
        else:
            sums = packed.new((batch, heads, tokens), FLOAT32)
        tiles = round_up(tokens, 64) // 64 * (round_up(width, 64) // 64)
        sums.new((batch * heads * tiles * (4 * 64 * 64 + 16),), UINT8)
        if key.shape[1] != heads:
            gradients[1:] = [_tokens_first(grad, x.shape) for x in (key, value)]
        return [*gradients, bias and bias.view((batch, heads, tokens, key.shape[2]), bias.strides)]

    output = _tokens_first(query, (batch, heads, tokens, value.shape[-1]))
    trains = any(map(needs_grad, (query, key, value)))
    sums = query.new((batch, heads, round_up(tokens, 32) * trains), FLOAT32)
    return record(output, [query, key, value, mask], backward, saved=[query, key, value, mask, output, sums])


def _math(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drops: bool) -> Tensor:
    """The fallback is eager attention in float32."""
    runtime = query.runtime
    autocast, runtime.autocast = runtime.autocast, None
    wide = [aten.cast(x, FLOAT32) if x.dtype.bits < 32 else x for x in (query, key, value)]
    output = aten.cast(_eager(wide[0], wide[1], wide[2], mask, drops), query.dtype)
    runtime.autocast = autocast
    return output


def _eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drops: bool) -> Tensor:
    if query.rank == 4 and key.shape[1] not in (1, query.shape[1]):
        key, value = (record(x.new((*query.shape[:2], *x.shape[2:])), [x]) for x in (key, value))
    scores = matmul(query, aten.transpose(key))
    scores = record(pointwise(scores), [scores])
    if mask:
        scores = record(pointwise(scores, mask), [scores, mask], aten.pass_through)
    scores = softmax(scores, widen=query.runtime.autocast is not None)
    return matmul(dropout(scores) if drops else scores, value)


def _tokens_first(like: Tensor, shape: Shape) -> Tensor:
    return like.new(tuple(shape[axis] for axis in _HEADS_FIRST)).permute(_HEADS_FIRST)
