"""scaled_dot_product_attention, with the kernel that PyTorch picks (ATen/native/transformers/cuda/sdp_utils.cpp)."""

from collections.abc import Sequence
from math import prod

from calc.allocators.allocator import round_up
from calc.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT8, Shape
from calc.devices.kernels.attention import CudnnAttention
from calc.devices.kernels.shapes import attention as attention_work
from calc.devices.kernels.work import KernelKind
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import needs_grad, record
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.rules.dispatch import one_kernel
from calc.runtimes.pytorch.rules.elementwise import dropout
from calc.runtimes.pytorch.rules.linear import matmul
from calc.runtimes.pytorch.rules.normalisation import softmax
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel, pointwise

_HEADS_FIRST = (0, 2, 1, 3)  # the kernels write (batch, tokens, heads, width), and return that transposed
_MASK_ALIGNMENT = _FLASH_ALIGNMENT = 8
_HALVES = (FLOAT16, BFLOAT16)
# The releases from which the call takes grouped keys and values, and from which the memory-efficient kernel does.
_GROUPED_CALL, _GROUPED_EFFICIENT = (2, 5), (2, 14)
# The releases whose usual wheel has a cuDNN above 9.15, which PyTorch then prefers, and that revise what it takes.
_PREFERS_CUDNN, _REVISED_CUDNN = (2, 11), (2, 14)
_CUDNN_MOST_BATCH, _CUDNN_FLAGS_BYTES = 65_535, 256
_MOST_SPLITS = 200  # of the keys, over all heads and samples, in the memory-efficient kernel's backward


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
    drops, causal = call.attribute("dropout", False), call.attribute("is_causal")
    if call.attribute("eager"):
        return _eager(query, key, value, mask, drops)
    return attend(query, key, value, mask, drops, causal)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drops: bool, causal: bool) -> Tensor:
    process = query.process
    mask, value, key, query = (aten.to_half(mask), *(aten.to_half(x) for x in (value, key, query)))
    if mask and mask.dtype == BOOL:
        mask = mask.new_result(mask.shape, query.dtype)
    if key.shape[-3:-2] < query.shape[-3:-2] and (process.torch_version or _GROUPED_CALL) < _GROUPED_CALL:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    if query.rank == 4 and all(x.strides[-1] == 1 for x in (query, key, value)):
        if not process.has("gpu"):
            return _efficient(query, key, value, None, causal)
        if _suits_cudnn(query, key, value, mask, drops):
            return _cudnn(query, key, value, mask, causal)
        if mask is None and _suits_flash(query, key, value, drops, causal):
            return _padded_flash(query, key, value, causal)
        if _suits_efficient(query, key, value):
            mask = mask and _aligned(mask)
            return _efficient(query, key, value, mask, causal)
    return _math(query, key, value, mask, drops, causal)


def _suits_cudnn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drops: bool) -> bool:
    process, widths = query.process, (query.shape[-1], value.shape[-1])
    version = process.torch_version or _REVISED_CUDNN
    if query.dtype not in _HALVES or version < _PREFERS_CUDNN or (mask and needs_grad(mask)):
        return False
    if any(width % 8 for width in widths) or key.shape[2] == 1 or query.shape[0] > _CUDNN_MOST_BATCH:
        return False
    if max(widths) > 256 or (drops and version >= _REVISED_CUDNN):  # then only in sixteenths, which 0.1 is not
        return False
    if max(widths) <= 128 or widths == (192, 128):
        return process.has("cudnn attention")
    if version < _REVISED_CUDNN:
        return process.has("only hopper")
    trains = any(map(needs_grad, (query, key, value)))
    return (widths == (256, 256) or not trains) and process.has("cudnn attention")


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, drops: bool, causal: bool) -> bool:
    process, width = query.process, query.shape[-1]
    if query.dtype not in _HALVES or (causal and query.shape[2] != key.shape[2]) or not process.has("ampere"):
        return False
    backward_is_wide = width > 192 and (drops or width <= 224) and any(map(needs_grad, (query, key, value)))
    return width == value.shape[-1] <= 256 and not (backward_is_wide and process.has("little shared memory"))


def _suits_efficient(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Tensor cores want rows of whole 16 bytes. They came with Volta for float16, and with Ampere for the rest."""
    process = query.process
    if query.dtype not in (FLOAT32, *_HALVES) or not process.has("ampere" if query.dtype == BFLOAT16 else "maxwell"):
        return False
    unaligned = any(x.shape[-1] * x.dtype.bits % 128 for x in (query, value))
    if unaligned and process.has("volta" if query.dtype == FLOAT16 else "ampere"):
        return False
    return key.shape[1] == query.shape[1] or _efficient_takes_groups(query.process)


def _efficient_takes_groups(process: Process) -> bool:
    if process.torch_version is None:
        text = (
            "PyTorch is taken to be 2.14 or later. Before that, this grouped-query attention has no fused kernel here."
        )
        process.note(text, setting="torch_version")
        return not process.assumptions.in_worst_case("a PyTorch before 2.14")
    version = "{}.{}".format(*process.torch_version)
    text = (
        f"PyTorch is {version}. Before 2.14, this grouped-query attention has no fused kernel here, and needs far more."
    )
    process.note(text, guess=False, setting="torch_version")
    return process.torch_version >= _GROUPED_EFFICIENT


def _fused(kind: KernelKind, causal: bool, tensors: Gradients, *, backward: bool = False) -> None:
    """The query, the key and the value come first. Backward computes the scores again, and so takes five products."""
    query, key, value, *others = filter(None, tensors)
    scores, widths = prod(query.shape[:-1]) * key.shape[-2], (query.shape[-1], value.shape[-1])
    inner = 3 * widths[0] + 2 * widths[1] if backward else sum(widths)
    square = query.shape[-2], key.shape[-2]
    masked = square[1] != widths[1] and any(each.shape[-2:] == square for each in others)
    work = attention_work(kind, query.dtype, square, widths[0], causal, masked)
    kernel(query, key, value, *others, work=work, flops=2 * scores * inner)


def _cudnn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Unlike the other kernels, it takes a mask as it is, and results keep the layout of their operands."""
    batch, heads, tokens, width = query.shape

    def backward(grad: Tensor, edges: Sequence[Edge | None], *saved: Tensor) -> Gradients:
        query, key, value, *_ = saved
        gradients = [x.empty_like() for x in (query, key, value)]
        _fused(KernelKind.FLASH_ATTENTION, causal, (*saved, grad, *gradients), backward=True)
        float_sums = 4 * batch * heads * tokens * (width + 1)  # the query's gradient, and a sum for each row
        # As in FlashAttention, shared keys and values get a gradient for each head, to be summed.
        grouped = sum(x.bytes * heads // x.shape[1] for x in (key, value) if x.shape[1] != heads)
        grad.process.scratch(float_sums + grouped + _CUDNN_FLAGS_BYTES)
        return [*gradients, None]

    query.process.note("PyTorch runs this attention in cuDNN's kernel on this card.", guess=False)
    output = (
        query.empty_like() if value.shape[-1] == width else _tokens_first(query, (*query.shape[:3], value.shape[-1]))
    )
    _fused(KernelKind.FLASH_ATTENTION, causal, (query, key, value, mask, output))
    sums = query.new_empty((batch, heads, tokens * any(map(needs_grad, (query, key, value)))), FLOAT32)
    query.process.scratch(CudnnAttention(batch, heads, tokens, key.shape[2], value.shape[-1]))
    return record(output, [query, key, value, mask], backward, saved=[query, key, value, mask, output, sums])


def _padded_flash(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """A head size that 8 doesn't divide is padded in copies, and the result is a slice."""

    if not query.shape[-1] % _FLASH_ALIGNMENT:
        return _flash(query, key, value, causal)
    width = round_up(query.shape[-1], _FLASH_ALIGNMENT)
    padded = [record(x.new_result((*x.shape[:-1], width)), [x]) for x in (query, key, value)]
    output = _flash(padded[0], padded[1], padded[2], causal)
    del padded
    return record(output.view(query.shape, output.strides), [output])


def _flash(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    batch, heads, tokens, width = query.shape

    def backward(grad: Tensor, edges: Sequence[Edge | None], *saved: Tensor) -> Gradients:
        query, key, value, output, _ = saved
        packed = grad.permute(_HEADS_FIRST).contiguous(), output.permute(_HEADS_FIRST).contiguous()
        gradients = [x.empty_like() for x in (query, key, value)]
        _fused(KernelKind.FLASH_ATTENTION, causal, (*saved, grad, *gradients), backward=True)
        rows = batch * heads * round_up(tokens, 128)
        grouped = [grad.dtype.bytes_for(batch * heads * key.shape[2] * width)] * 2 * (key.shape[1] != heads)
        grad.process.scratch(4 * rows, 4 * rows * round_up(width, 32 if width <= 128 else 64), *grouped)
        del packed
        return [gradient.view(gradient.shape, gradient.strides) for gradient in gradients]

    output, sums = query.empty_like(), query.new_empty((batch, heads, tokens), FLOAT32)
    _fused(KernelKind.FLASH_ATTENTION, causal, (query, key, value, output))
    return record(output, [query, key, value], backward, saved=[query, key, value, output, sums])


def _aligned(mask: Tensor) -> Tensor:
    """Its rows are padded where they don't start at a multiple of eight."""
    if not any(stride % _MASK_ALIGNMENT for stride in mask.strides[:-1]):
        return mask
    padded = mask.new_result((*mask.shape[:-1], round_up(mask.shape[-1] + 1, _MASK_ALIGNMENT)))
    return record(padded.view(mask.shape, padded.strides), [mask])


def _efficient(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    batch, heads, tokens, width = query.shape

    def backward(grad: Tensor, edges: Sequence[Edge | None], *saved: Tensor) -> Gradients:
        query, key, value, *_ = saved
        packed = grad.permute(_HEADS_FIRST).contiguous()
        gradients = [_tokens_first(grad, x.shape) for x in (query, key, value)]
        repeated = [grad.new_result((batch, heads, *x.shape[2:])) for x in (key, value) if x.shape[1] != heads]
        bias = edges[3] and grad.new_result((batch, heads, tokens, round_up(key.shape[2], 16)))
        if grad.dtype == FLOAT32:  # (grad * output).sum(-1), transposed
            products = packed.result_like()
            sums = [products.new_result((batch, tokens, heads)), products.new_result((batch, heads, tokens))][1]
            del products
        else:
            sums = packed.new_result((batch, heads, tokens), FLOAT32)
        tiles = round_up(tokens, 64) // 64 * (round_up(width, 64) // 64)
        workspace = tiles * (4 * 64 * 64 + 16)
        if grad.dtype in _HALVES and width > 128:  # the other two gradients are summed in float32 too, in splits
            splits = max(min(round_up(key.shape[2], 64) // 64, _MOST_SPLITS // (batch * heads)), 1)
            workspace += splits * 2 * 4 * 64 * round_up(width, 128)
        sums.new_empty((batch * heads * workspace,), UINT8)
        _fused(KernelKind.EFFICIENT_ATTENTION, causal, (*saved, grad, *gradients), backward=True)
        del repeated
        return [*gradients, bias and bias.view((batch, heads, tokens, key.shape[2]), bias.strides)]

    output = _tokens_first(query, (batch, heads, tokens, value.shape[-1]))
    trains = any(map(needs_grad, (query, key, value)))
    sums = query.new_empty((batch, heads, round_up(tokens, 32) * trains), FLOAT32)
    _fused(KernelKind.EFFICIENT_ATTENTION, causal, (query, key, value, mask, output))
    if query.dtype in _HALVES and max(width, value.shape[-1]) > 128:  # too wide to be summed in registers
        output.empty_like(FLOAT32)
    return record(output, [query, key, value, mask], backward, saved=[query, key, value, mask, output, sums])


def _math(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drops: bool, causal: bool) -> Tensor:
    """The fallback is step by step in float32, and also casts the probabilities back, to return them."""
    process, dtype = query.process, query.dtype
    process.note(
        "No fused kernel takes this attention here, so PyTorch falls back to one that holds every score.", guess=False
    )
    autocast, process.autocast = process.autocast, None
    wide = [aten.cast(x, FLOAT32) if x.dtype.bits < 32 else x for x in (query, key, value)]
    scaled = record(pointwise(wide[0]), wide[:1])
    if causal:
        mask = scaled.new_result((query.shape[-2], key.shape[-2]))
    key, value = (_for_each_head(x, query) for x in wide[1:])
    scores = matmul(scaled, record(pointwise(aten.transpose(key)), [aten.transpose(key)]))
    scores = record(scores.detach(), [scores, mask], aten.pass_through)
    probabilities = softmax(scores, widen=False)
    scores.result_like(BOOL)  # which are minus infinity
    del scores
    probabilities = dropout(probabilities) if drops else probabilities
    _returned = probabilities.to(dtype)
    output = aten.cast(matmul(probabilities, value), dtype)
    process.autocast = autocast
    return output


def _eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drops: bool) -> Tensor:
    if key.shape[-3:-2] != (1,):
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = matmul(query, aten.transpose(key))
    scores = record(pointwise(scores), [scores])
    if mask:
        scores = record(pointwise(scores, mask), [scores, mask], aten.pass_through)
    scores = softmax(scores, widen=query.process.autocast is not None)
    return matmul(dropout(scores) if drops else scores, value)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values that a group of queries shares, repeated."""
    shared = x.rank == 4 and x.shape[1] != query.shape[1]
    return record(x.new_result((*query.shape[:2], *x.shape[2:])), [x]) if shared else x


def _tokens_first(like: Tensor, shape: Shape) -> Tensor:
    return like.new_empty(tuple(shape[axis] for axis in _HEADS_FIRST)).permute(_HEADS_FIRST)
