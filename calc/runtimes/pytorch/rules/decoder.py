"""The norm, the mask, the cache and the attention of transformers' language models, which are written in Python."""

from collections.abc import Sequence

from calc.core.dtypes import BOOL, FLOAT32, INT64
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.attention import attend
from calc.runtimes.pytorch.rules.elementwise import apply, dropout, minus, plus, square, times
from calc.runtimes.pytorch.rules.linear import matmul
from calc.runtimes.pytorch.rules.normalisation import softmax
from calc.runtimes.pytorch.rules.reductions import mean
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.rules.views import cat, narrow
from calc.runtimes.pytorch.tensor import Tensor, kernel

_HEADS_FIRST = (0, 2, 1, 3)
_WIDEST_GROUPED = 256  # beyond it, transformers repeats keys and values itself


@rule("RMSNorm")
def rms_norm(call: Call, x: Tensor, weight: Tensor | None) -> Tensor:
    """Llama casts back and then multiplies by the weight. Others multiply in float32."""
    if weight is None:
        return aten.cast(normalised(x), x.dtype)
    if call.attribute("weighs_in_float32"):
        return aten.cast(times(normalised(x), aten.cast(weight, FLOAT32)), x.dtype)
    wide = normalised(x)
    return times(weight, aten.cast(wide, x.dtype))


def normalised(x: Tensor) -> Tensor:
    wide = aten.cast(x, FLOAT32)
    variance = mean(square(wide), (x.rank - 1,), (*x.shape[:-1], 1))
    return times(wide, apply("Rsqrt", plus(variance)))


@rule("SplitHeads")
def split_heads(call: Call, x: Tensor) -> Tensor:
    batch, heads, tokens, width = call.shape
    return aten.permute(aten.reshape(x, (batch, tokens, heads, width)), _HEADS_FIRST)


@rule("CausalMask")
def causal_mask(call: Call, x: Tensor) -> Tensor:
    """Empty where the fused kernel can do without one: there is no padding, and no key lies outside the window."""
    batch, _, queries, keys = call.shape
    padded, window, eager = (call.attribute(name) for name in ("padding", "window", "eager"))
    if padded is None:
        padded = batch > 1 and not eager and call.process.assumptions.in_worst_case("batches with padding")
    if not (padded or eager or (window and keys >= window)):
        return x.new_result((0,), BOOL)
    _conditions = [x.new_result((queries, keys), BOOL) for _ in range(2 if window else padded)]
    mask = x.new_result(call.shape, BOOL)
    del _conditions
    return x.new_result(call.shape) if eager else mask


@rule("CacheUpdate")
def cache_update(call: Call, past_key: Tensor, past_value: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
    """DynamicCache concatenates. A sliding layer keeps a view of the result, and so all of it."""
    longer = []
    for past, new, shape in zip((past_key, past_value), (key, value), call.shapes, strict=True):
        longer.append(record(new.new_empty(shape), [new]))
        kernel(longer[-1], past, new)
        if not call.attribute("sliding"):
            past.storage.release()
    return longer


@rule("DecoderAttention")
def decoder_attention(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor | None = None
) -> Sequence[Tensor]:
    """The result with its heads joined, and the probabilities: only the eager code has any, and it returns them."""
    drops = call.attribute("dropout") and call.process.training
    if call.attribute("eager"):
        key, value = _repeated(key, query), _repeated(value, query)
        probabilities = probabilities_of(query, key, mask, sinks, call.attribute("softcap"))
        probabilities = dropout(probabilities) if drops else probabilities
        return joined(matmul(probabilities, value)), probabilities
    shape = (*query.shape[:3], value.shape[-1])
    if mask.elements or not key.shape[-1] == value.shape[-1] <= _WIDEST_GROUPED:
        if query.shape[2] == 1:  # a group's heads stand in for positions
            query = aten.reshape(query, (*key.shape[:2], query.shape[1] // key.shape[1], query.shape[3]))
        key, value = _repeated(key, query), _repeated(value, query)
    causal = not mask.elements and query.shape[2] == key.shape[2]
    output = attend(query, key, value, mask if mask.elements else None, drops, causal)
    return joined(aten.reshape(output, shape)), query.new_result((0,))


def probabilities_of(query: Tensor, key: Tensor, mask: Tensor | None, sinks: Tensor | None, softcap: bool) -> Tensor:
    scores = times(matmul(query, aten.transpose(key)))
    if softcap:
        scores = times(scores)
        scores = apply("Tanh", scores)
        scores = times(scores)
    scores = plus(scores, mask) if mask else scores
    if not sinks:
        return aten.cast(softmax(scores, widen=True), query.dtype)
    column = (*scores.shape[:-1], 1)
    logits = cat([scores, aten.expand(aten.reshape(sinks, (1, sinks.elements, 1, 1)), column)])
    logits = minus(logits, record(logits.new_result(column), [logits], saved=[logits.new_result(column, INT64)]))
    return narrow(softmax(logits, widen=False), scores.shape[-1])


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    """repeat_kv, which copies unless there is one head to repeat."""
    (batch, shared, *rest), heads = x.shape, query.shape[1]
    if shared == heads:
        return x
    spread = aten.expand(aten.reshape(x, (batch, shared, 1, *rest)), (batch, shared, heads // shared, *rest))
    return aten.reshape(spread, (batch, heads, *rest))


def joined(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return aten.reshape(aten.contiguous(aten.permute(x, _HEADS_FIRST)), (batch, tokens, heads * width))
