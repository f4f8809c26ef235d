"""The forward pass of transformers' language models, with their module names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from calc.core.dtypes import BOOL, INT64
from calc.network.layers import NUMBER
from calc.sources.transformers.attention import Positions, attention, latent_attention, linear_attention, mamba
from calc.sources.transformers.decoder import ATTENDING, Decoder, Mixer, Tower
from calc.sources.transformers.feed_forward import feed_forward
from calc.sources.transformers.writer import Keys, Variant, Writer

GENERATING = ("text-generation", "image-text-to-text")
TASKS = (*GENERATING, "text-classification", "token-classification", "feature-extraction")


def causal_lm(decoder: Decoder, variant: Variant) -> Writer:
    net = Writer(decoder, variant)
    tokens = net.input("input_ids", ("batch", "sequence"), INT64)
    features = _seen(net, decoder.tower) if decoder.tower and variant.towers else []
    embedding, last_norm = ("embeddings", "norm_f") if decoder.one_branch else ("embed_tokens", "norm")
    with net.module(decoder.root if variant.towers else "model"):
        x, table = net.embedding(embedding, tokens, decoder.vocabulary, decoder.hidden), net.path(f"{embedding}.weight")
        x = net.call("MaskedScatter", x, *features) if features else x
        net.hold(x, *features)
        own_inputs = _per_layer_inputs(net, tokens, x) if decoder.per_layer_width else ""
        positions = _positions(net, x)
        for layer, mixer in enumerate(decoder.mixers):
            if variant.last_logits and layer == len(decoder.mixers) - decoder.sharing_layers:
                x = net.call("LastPosition", x, shape=("batch", 1, decoder.hidden))  # no later layer adds to the cache
                positions = _positions(net, x)
            with net.module(f"layers.{layer}"):
                x = (_one_branch if decoder.one_branch else _layer)(net, x, layer, positions.get(mixer))
                x = _with_own_input(net, x, own_inputs) if own_inputs else x
        x = net.norm(last_norm, x)
    net.outputs = (_head(net, x, table), *net.carried)
    return net


def _seen(net: Writer, tower: Tower) -> list[str]:
    """The image's tokens, then what is held with them. Without an image, only the tower's weights remain."""
    features = tower.write(net)
    net.tower_weights = {*net.state_dict}
    if net.variant.image:
        return features
    net.idle_linears = [layer.inputs[1] for layer in net.layers if layer.kind == "Linear"]
    net.state_dict = {name: replace(each, unused=True) for name, each in net.state_dict.items()}
    net.layers, net.locals, net.inputs = [], [], net.inputs[:1]
    return []


def _head(net: Writer, x: str, table: str) -> str:
    decoder, task = net.decoder, net.variant.task
    if task not in GENERATING:
        labelled = task.endswith("classification")
        return net.linear("score", x, decoder.labels, bias=task == "token-classification") if labelled else x
    with net.module("lm_head"):
        net.head = table if net.variant.tied else net.parameter("weight", (decoder.vocabulary, decoder.hidden))
        logits = net.call("Linear", x, net.head, shape=(*net.shape(x)[:2], decoder.vocabulary), outputs_axis=0)
    if decoder.logit_softcap:
        logits = net.call("Mul", net.call("Tanh", net.call("Mul", logits, NUMBER)), NUMBER)
    if decoder.one_branch:
        logits = net.call("Upcast", logits)
    return net.call("Mul", logits, NUMBER) if decoder.multipliers else logits


def _positions(net: Writer, x: str) -> dict[Mixer, Positions]:
    decoder, variant, tokens = net.decoder, net.variant, net.shape(x)[1]
    mixers = [mixer for mixer in dict.fromkeys(decoder.mixers) if mixer in ATTENDING]
    windows = [*map(decoder.window_of, mixers), *[1] * (decoder.spare_mask and not decoder.window)]
    both_ways = variant.image and decoder.tower and decoder.tower.both_ways  # which takes a mask, as padding does
    options: dict[str, Any] = {"eager": variant.eager, "padding": both_ways or variant.padding}
    masks = [
        net.call("CausalMask", x, shape=("batch", 1, tokens, Keys(window)), dtype=BOOL, window=window, **options)
        for window in windows
    ]
    tables = []
    with net.module("rotary_emb"):  # it reads no mask, but so a spare one is not pruned
        for mixer, _ in zip(mixers * 2, decoder.rotary_positions, strict=False):
            width = decoder.heads_of(mixer)[1] if decoder.full_heads else decoder.rotary_width
            width //= 2 if decoder.rotary == "halves" else 1
            shapes = [("batch" if variant.own_positions else 1, 1, tokens, width)] * 2
            tables.append(net.several("RotaryTable", x, *masks, shapes=shapes, in_float32=decoder.rotary == "float32"))
    net.hold(*masks, *(each for table in tables for each in table))
    return {
        mixer: Positions(mask, tables[index % len(tables)] if tables else (), decoder.window_of(mixer))
        for index, (mixer, mask) in enumerate(zip(mixers, masks, strict=False))
    }


def _layer(net: Writer, x: str, layer: int, positions: Positions | None) -> str:
    before_mixer, after_mixer, before_mlp, after_mlp = net.decoder.norms
    normed = net.norm(before_mixer, x) if before_mixer else x
    with net.module("self_attn" if positions else "linear_attn"):
        mixed, *returned = _mixed(net, normed, layer, positions)
    net.hold(*returned)
    x = _residual(net, x, mixed, after_mixer)
    return _residual(net, x, feed_forward(net, net.norm(before_mlp, x) if before_mlp else x, layer, x), after_mlp)


def _one_branch(net: Writer, x: str, layer: int, positions: Positions | None) -> str:
    normed = net.norm("norm", x)
    if net.decoder.mixers[layer] == "none":
        return net.call("Add", x, feed_forward(net, normed, layer, x))
    with net.module("mixer"):
        mixed = _mixed(net, normed, layer, positions)[0]
    return net.call("Add", x, mixed)


def _mixed(net: Writer, x: str, layer: int, positions: Positions | None) -> Sequence[str]:
    latent, linear = net.decoder.latent, net.decoder.linear
    if positions:
        return latent_attention(net, x, positions, latent) if latent else attention(net, x, layer, positions)
    assert linear
    return (mamba if linear.mamba_chunk else linear_attention)(net, x, linear)


def _residual(net: Writer, x: str, branch: str, norm: str) -> str:
    branch = net.norm(norm, branch) if norm else branch
    branch = net.call("Mul", branch, NUMBER) if net.decoder.multipliers else branch
    return net.call("Add", x, net.call("Dropout", branch) if net.decoder.residual_dropout else branch)


def _per_layer_inputs(net: Writer, tokens: str, x: str) -> str:
    """The small Gemma 4 models give each layer an embedding of its own."""
    decoder = net.decoder
    layers, width = len(decoder.mixers), decoder.per_layer_width
    shape = ("batch", "sequence", layers, width)
    looked_up = net.embedding("embed_tokens_per_layer", tokens, decoder.per_layer_vocabulary, layers * width)
    projected = net.call("Mul", net.linear("per_layer_model_projection", x, layers * width), NUMBER)
    projected = net.norm("per_layer_projection_norm", net.call("Reshape", projected, shape=shape))
    both = net.call("Mul", net.call("Add", projected, net.call("Reshape", looked_up, shape=shape)), NUMBER)
    net.hold(both)
    return both


def _with_own_input(net: Writer, x: str, inputs: str) -> str:
    gate = net.call("Gelu", net.linear("per_layer_input_gate", x, net.decoder.per_layer_width))
    gated = net.call("Mul", gate, net.call("LayerInput", inputs, shape=net.shape(gate)))
    projected = net.linear("per_layer_projection", gated, net.decoder.hidden)
    return net.call("Add", x, net.norm("post_per_layer_input_norm", projected))
