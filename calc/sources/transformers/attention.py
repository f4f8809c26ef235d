"""A layer's ways to mix tokens: attention, DeepSeek's latent attention, Qwen's linear attention, and Mamba 2.

Each returns its result, and what its caller gets beside that and holds on to.
"""

from collections.abc import Sequence
from typing import NamedTuple

from calc.core.dtypes import FLOAT32
from calc.network.builder import Extents
from calc.network.layers import NUMBER
from calc.sources.transformers.decoder import LatentAttention, LinearAttention
from calc.sources.transformers.writer import Keys, Writer, batch_if_cached


class Positions(NamedTuple):
    """What the model works out once for all the layers of a kind."""

    mask: str
    table: Sequence[str]  # cosines and sines
    window: int


def attention(net: Writer, x: str, layer: int, positions: Positions) -> tuple[str, ...]:
    decoder, mixer, gate = net.decoder, net.decoder.mixers[layer], ""
    kv_heads, head_dim = decoder.heads_of(mixer)
    queries, keys = decoder.heads * head_dim, kv_heads * head_dim
    table = () if layer in decoder.unrotated else positions.table
    if decoder.fused_qkv:
        net.hold(fused := net.linear("qkv_proj", x, queries + 2 * keys))
        query, key, value = (
            net.call("Slice", fused, shape=(*net.shape(x)[:2], each)) for each in (queries, keys, keys)
        )
        query, key = net.heads(query, decoder.heads), net.heads(key, kv_heads)
    else:
        query = net.linear("q_proj", x, queries * (1 + decoder.gated_attention), bias=decoder.qkv_bias)
        if decoder.gated_attention:
            query, gate = net.split(query, queries, queries)
            net.hold(gate := net.call("Contiguous", gate))
        query = _normed_heads(net, "q_norm", query, decoder.heads)
        if decoder.shares_keys(layer):
            query = net.several("Rotary", query, NUMBER, *table, shapes=[net.shape(query)], style=decoder.rotary)[0]
            return _projected(net, query, *net.last_keys[mixer], positions=positions, gate=gate)
        value = net.linear("k_proj", x, keys, bias=decoder.qkv_bias)
        key = _normed_heads(net, "k_norm", value, kv_heads)
        if not (decoder.keys_are_values and mixer == "full_attention"):
            value = net.linear("v_proj", x, keys, bias=decoder.qkv_bias)
    value = net.heads(value, kv_heads)
    value = net.norm("v_norm", value, weighted=False) if decoder.full_heads else value
    query, key = _rotated(net, query, key, positions) if table else (query, key)
    if table and decoder.qk_norm == "unweighted":
        query, key = (net.norm("qk_norm", each, weighted=False) for each in (query, key))
    net.last_keys[mixer] = key, value = _cached(net, key, value, positions.window)
    return _projected(net, query, key, value, positions=positions, gate=gate)


def _projected(net: Writer, query: str, key: str, value: str, *, positions: Positions, gate: str) -> tuple[str, ...]:
    mixed, probabilities = _attended(net, query, key, value, positions)
    if gate:
        mixed = net.call("Mul", mixed, net.call("Sigmoid", gate))
    return net.linear("o_proj", mixed, net.decoder.hidden, bias=net.decoder.output_bias), probabilities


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
    values = linear.heads * linear.width
    if linear.fused:
        net.hold(fused := net.linear("in_proj_qkvz", x, linear.channels + values))
        mixed, gate = (net.call("Contiguous", each) for each in net.split(fused, linear.channels, values))
        rates = net.split(net.linear("in_proj_ba", x, 2 * linear.heads), linear.heads, linear.heads)
    else:
        mixed, gate = net.linear("in_proj_qkv", x, linear.channels), net.linear("in_proj_z", x, values)
        rates = net.linear("in_proj_b", x, linear.heads), net.linear("in_proj_a", x, linear.heads)
    mixed = _convolved(net, mixed, linear)
    learnt = (net.parameter(name, (linear.heads,)) for name in ("A_log", "dt_bias"))
    shape, state = ("batch", "sequence", linear.heads, linear.width), (linear.heads, linear.key_width, linear.width)
    output, piece = _with_state(net, "GatedDeltaRule", (mixed, *rates, *learnt), [shape, shape], state)
    net.hold(mixed, gate, piece)
    with net.module("norm"):
        output = net.call("GatedRMSNorm", output, gate, net.parameter("weight", (linear.width,)), shape=net.shape(gate))
    return (net.linear("out_proj", output, net.decoder.hidden),)


def mamba(net: Writer, x: str, linear: LinearAttention) -> tuple[str, ...]:
    if net.variant.padding is not False:
        net.hold(x := net.call("Mul", x, NUMBER))
    values = linear.heads * linear.width
    net.hold(projected := net.linear("in_proj", x, values + linear.channels + linear.heads))
    gate, mixed, steps = net.split(projected, values, linear.channels, linear.heads)
    mixed = _convolved(net, mixed, linear)
    net.parameter("conv1d.bias", (linear.channels,), unused=True)  # the kernel adds it; its gradient is negligible
    net.hold(mixed)
    learnt = (net.parameter(name, (linear.heads,)) for name in ("A_log", "dt_bias", "D"))
    shape, state = ("batch", "sequence", linear.heads, linear.width), (linear.heads, linear.width, linear.key_width)
    (output,) = _with_state(net, "MambaScan", (mixed, steps, *learnt), [shape], state)
    with net.module("norm"):
        output = net.call("MambaNorm", output, gate, net.parameter("weight", (values,)), shape=net.shape(gate))
    return (net.linear("out_proj", output, net.decoder.hidden),)


def _convolved(net: Writer, x: str, linear: LinearAttention) -> str:
    with net.module("conv1d"):
        weight = net.parameter("weight", (linear.channels, 1, linear.kernel))
        return _with_state(net, "CausalConv", (x, weight), [net.shape(x)], (linear.channels, linear.kernel))[0]


def _with_state(net: Writer, kind: str, inputs: Sequence[str], shapes: list[Extents], state: Extents) -> Sequence[str]:
    """A layer that keeps a state of fixed size in the cache, where there is a cache."""
    linear = net.decoder.linear
    assert linear
    attributes = {"key_heads": linear.key_heads, "key_width": linear.key_width, "chunk": linear.mamba_chunk}
    if not net.variant.cache:
        return net.several(kind, *inputs, shapes=shapes, **attributes)
    past = net.cache("state", (batch_if_cached, *state), None if kind == "CausalConv" else FLOAT32)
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
        ("batch", net.shape(query)[2], decoder.heads * net.width(value)),
        ("batch", decoder.heads, net.shape(query)[2], Keys(positions.window)),
    ]
    options = {"eager": variant.eager, "softcap": decoder.attention_softcap, "dropout": variant.dropout}
    return net.several("DecoderAttention", query, key, value, positions.mask, *sinks, shapes=shapes, **options)
