"""AutoModelForCausalLM's forward pass, with its module names."""

from typing import Any

from calc.core.dtypes import BOOL, INT64
from calc.network.builder import Builder
from calc.network.layers import NUMBER
from calc.sources.transformers.attention import Positions, attention, latent_attention, linear_attention
from calc.sources.transformers.decoder import Decoder, Mixer
from calc.sources.transformers.feed_forward import mixture, mlp
from calc.sources.transformers.writer import Keys, Variant, Writer


def causal_lm(decoder: Decoder, variant: Variant) -> Builder:
    net = Writer(decoder, variant)
    tokens = net.input("input_ids", ("batch", "sequence"), INT64)
    with net.module(decoder.root):
        with net.module("embed_tokens"):
            table = net.parameter("weight", (decoder.vocabulary, decoder.hidden))
            x = net.call("Embedding", table, tokens, shape=("batch", "sequence", decoder.hidden))
            x = net.call("Mul", x, NUMBER) if decoder.scaled_embedding else x
        net.hold(x)
        positions = _positions(net, x)
        for layer, mixer in enumerate(decoder.mixers):
            with net.module(f"layers.{layer}"):
                x = _layer(net, x, positions.get(mixer), decoder.has_experts(layer))
        x = net.norm("norm", x)
    with net.module("lm_head"):
        head = table if variant.tied else net.parameter("weight", (decoder.vocabulary, decoder.hidden))
        logits = net.call("Linear", x, head, shape=("batch", "sequence", decoder.vocabulary), outputs_axis=0)
    if decoder.logit_softcap:
        logits = net.call("Mul", net.call("Tanh", net.call("Mul", logits, NUMBER)), NUMBER)
    for weight in decoder.tower if decoder.loads_tower else ():
        net.parameter(weight.name, weight.shape, unused=True)
    net.outputs = (logits, *net.carried)
    return net


def _positions(net: Writer, x: str) -> dict[Mixer, Positions]:
    decoder, variant = net.decoder, net.variant
    mixers = [mixer for mixer in dict.fromkeys(decoder.mixers) if mixer != "linear_attention"]
    windows = [*map(decoder.window_of, mixers), *[1] * (decoder.spare_mask and not decoder.window)]
    options: dict[str, Any] = {"eager": variant.eager, "padding": variant.padding}
    masks = [
        net.call("CausalMask", x, shape=("batch", 1, "sequence", Keys(window)), dtype=BOOL, window=window, **options)
        for window in windows
    ]
    width = decoder.rotary_width // 2 if decoder.rotary == "halves" else decoder.rotary_width
    shapes = [("batch" if variant.own_positions else 1, 1, "sequence", width)] * 2
    with net.module("rotary_emb"):  # it reads no mask, but so a spare one is not pruned
        tables = [
            net.several("RotaryTable", x, *masks, shapes=shapes, in_float32=decoder.rotary == "float32")
            for _ in decoder.rotary_positions
        ]
    net.hold(*masks, *(each for table in tables for each in table))
    return {
        mixer: Positions(mask, tables[index % len(tables)], decoder.window_of(mixer))
        for index, (mixer, mask) in enumerate(zip(mixers, masks, strict=False))
    }


def _layer(net: Writer, x: str, positions: Positions | None, sparse: bool) -> str:
    decoder, norms = net.decoder, net.decoder.norms
    mixed, *returned = _mixed(net, x if norms == "post" else net.norm("input_layernorm", x), positions)
    net.hold(*returned)
    x = _residual(net, x, mixed, "post_attention_layernorm")
    before = {"pre": "post_attention_layernorm", "sandwich": "pre_feedforward_layernorm"}.get(norms)
    y = net.norm(before, x) if before else x
    y = mixture(net, y, decoder.experts) if sparse and decoder.experts else mlp(net, "mlp", y, decoder.intermediate)
    return _residual(net, x, y, "post_feedforward_layernorm")


def _mixed(net: Writer, x: str, positions: Positions | None) -> tuple[str, ...]:
    latent, linear = net.decoder.latent, net.decoder.linear
    with net.module("self_attn" if positions else "linear_attn"):
        if positions:
            return latent_attention(net, x, positions, latent) if latent else attention(net, x, positions)
        assert linear
        return linear_attention(net, x, linear)


def _residual(net: Writer, x: str, branch: str, norm: str) -> str:
    branch = branch if net.decoder.norms == "pre" else net.norm(norm, branch)
    return net.call("Add", x, net.call("Dropout", branch) if net.decoder.residual_dropout else branch)
