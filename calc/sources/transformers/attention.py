"""A layer's ways to mix tokens: attention, DeepSeek's latent attention, and Qwen3.5's linear attention.

Each returns its result, and what its caller gets beside that and holds on to.
"""

from collections.abc import Sequence
from typing import NamedTuple

from calc.core.dtypes import FLOAT32
from calc.network.builder import Extents
from calc.sources.transformers.decoder import LatentAttention, LinearAttention
from calc.sources.transformers.writer import Keys, Writer, batch_if_cached


class Positions(NamedTuple):
    """What the model works out once for all the layers of a kind."""

    mask: str
    table: Sequence[str]  # cosines and sines
    window: int


def attention(net: Writer, x: str, positions: Positions) -> tuple[str, ...]:
    decoder = net.decoder
    queries, keys = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    gate = ""
    if decoder.fused_projections:
        net.hold(fused := net.linear("qkv_proj", x, queries + 2 * keys))
        query, key, value = (
            net.call("Slice", fused, shape=(*net.shape(x)[:2], each)) for each in (queries, keys, keys)
        )
        query, key = net.heads(query, decoder.heads), net.heads(key, decoder.kv_heads)
    else:
        query = net.linear("q_proj", x, queries * (1 + decoder.gated_attention), bias=decoder.qkv_bias)
        if decoder.gated_attention:
            query, gate = net.split(query, queries, queries)
            net.hold(gate := net.call("Contiguous", gate))
        query = _normed_heads(net, "q_norm", query, decoder.heads)
        key = _normed_heads(net, "k_norm", net.linear("k_proj", x, keys, bias=decoder.qkv_bias), decoder.kv_heads)
        value = net.linear("v_proj", x, keys, bias=decoder.qkv_bias)
    value = net.heads(value, decoder.kv_heads)
    query, key = _rotated(net, query, key, positions)
    key, value = _cached(net, key, value, positions.window)
    mixed, probabilities = _attended(net, query, key, value, positions)
    if gate:
        mixed = net.call("Mul", mixed, net.call("Sigmoid", gate))
    return net.linear("o_proj", mixed, decoder.hidden, bias=decoder.output_bias), probabilities


def latent_attention(net: Writer, x: str, positions: Positions, latent: LatentAttention) -> tuple[str, ...]:
    """The cache holds one short vector for each token, from which every pass expands all the keys and values."""
    decoder, bias = net.decoder, net.decoder.qkv_bias
    heads, rotary = decoder.heads, decoder.rotary_width
    width = latent.plain_width + rotary
    if latent.query_rank:
        compressed = net.norm("q_a_layernorm", net.linear("q_a_proj", x, latent.query_rank, bias=bias))
        whole = net.linear("q_b_proj", compressed, heads * width)
    else:
        whole = net.linear("q_proj", x, heads * width)
    plain_query, query = net.split(net.heads(whole, heads), latent.plain_width, rotary)
    compressed, key = net.split(
        projected := net.linear("kv_a_proj_with_mqa", x, latent.rank + rotary, bias=bias), latent.rank, rotary
    )
    compressed = net.heads(net.norm("kv_a_layernorm", compressed), 1)
    query, key = _rotated(net, query, net.heads(key, 1), positions)
    compressed, key = _cached(net, compressed, key, positions.window)
    net.hold(whole, projected, query, compressed, key)
    query = net.call("Concat", plain_query, query, shape=(*net.shape(query)[:3], width))
    batch, _, tokens, _ = net.shape(compressed)
    compressed = net.call("Reshape", compressed, shape=(batch, tokens, latent.rank))
    expanded = net.heads(net.linear("kv_b_proj", compressed, heads * (latent.plain_width + latent.value_width)), heads)
    plain_key, value = net.split(expanded, latent.plain_width, latent.value_width)
    key = net.call("Expand", key, shape=(batch, heads, tokens, rotary))
    key = net.call("Concat", plain_key, key, shape=(batch, heads, tokens, width))
    mixed, probabilities = _attended(net, query, key, value, positions)
    return net.linear("o_proj", mixed, decoder.hidden, bias=bias), probabilities


def linear_attention(net: Writer, x: str, linear: LinearAttention) -> tuple[str, ...]:
    if net.variant.padding is not False:  # padded positions are zeroed
        net.hold(x := net.call("Mul", x, ""))
    mixed, gate = net.linear("in_proj_qkv", x, linear.channels), net.linear("in_proj_z", x, linear.heads * linear.width)
    rates = net.linear("in_proj_b", x, linear.heads), net.linear("in_proj_a", x, linear.heads)
    with net.module("conv1d"):
        weight = net.parameter("weight", (linear.channels, 1, linear.kernel))
        (mixed,) = _with_state(net, "CausalConv", (mixed, weight), [net.shape(mixed)], (linear.channels, linear.kernel))
    learnt = (net.parameter(name, (linear.heads,)) for name in ("A_log", "dt_bias"))
    shape, state = ("batch", "sequence", linear.heads, linear.width), (linear.heads, linear.key_width, linear.width)
    output, piece = _with_state(net, "GatedDeltaRule", (mixed, *rates, *learnt), [shape, shape], state)
    net.hold(mixed, gate, piece)
    with net.module("norm"):
        output = net.call("GatedRMSNorm", output, gate, net.parameter("weight", (linear.width,)), shape=net.shape(gate))
    return (net.linear("out_proj", output, net.decoder.hidden),)


def _with_state(net: Writer, kind: str, inputs: Sequence[str], shapes: list[Extents], state: Extents) -> Sequence[str]:
    """A layer that keeps a state of fixed size in the cache, where there is a cache."""
    assert net.decoder.linear
    attributes = {"key_heads": net.decoder.linear.key_heads, "key_width": net.decoder.linear.key_width}
    if not net.variant.cache:
        return net.several(kind, *inputs, shapes=shapes, **attributes)
    past = net.cache("state", (batch_if_cached, *state), FLOAT32 if kind == "GatedDeltaRule" else None)
    *results, kept = net.several(kind, *inputs, past, shapes=[*shapes, ("batch", *state)], **attributes)
    net.carried[kept] = past
    return results


def _normed_heads(net: Writer, name: str, x: str, heads: int) -> str:
    x = net.heads(net.norm(name, x) if net.decoder.qk_norm == "all heads" else x, heads)
    return net.norm(name, x) if net.decoder.qk_norm == "each head" else x


def _rotated(net: Writer, query: str, key: str, positions: Positions) -> tuple[str, ...]:
    shapes = [net.shape(query), net.shape(key)]
    return net.several("Rotary", query, key, *positions.table, shapes=shapes, style=net.decoder.rotary)


def _cached(net: Writer, key: str, value: str, window: int) -> tuple[str, ...]:
    if not net.variant.cache:
        return key, value

    def holding(tokens: Keys) -> list[Extents]:
        return [(*net.shape(each)[:2], tokens, net.width(each)) for each in (key, value)]

    past = [*map(net.cache, ("past_keys", "past_values"), holding(Keys(window, new=False)))]
    present = net.several("CacheUpdate", *past, key, value, shapes=holding(Keys(window)), sliding=bool(window))
    net.carried.update(zip(present, past, strict=True))
    return present


def _attended(net: Writer, query: str, key: str, value: str, positions: Positions) -> tuple[str, ...]:
    decoder, variant = net.decoder, net.variant
    net.hold(query, key, value)
    sinks = [net.parameter("sinks", (decoder.heads,))] if decoder.sinks else []
    shapes: list[Extents] = [
        ("batch", "sequence", decoder.heads * net.width(value)),
        ("batch", decoder.heads, "sequence", Keys(positions.window)),
    ]
    options = {"eager": variant.eager, "softcap": decoder.attention_softcap, "dropout": variant.dropout}
    return net.several("DecoderAttention", query, key, value, positions.mask, *sinks, shapes=shapes, **options)
