"""A Llama, and the readings of a config that several families share."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from calc.sources.transformers.config import (
    MOST_EXPERTS,
    MOST_HEADS,
    MOST_LAYERS,
    MOST_POSITIONS,
    MOST_VOCABULARY,
    Config,
)
from calc.sources.transformers.decoder import (
    ATTENDING,
    Decoder,
    Experts,
    Mixer,
    Norms,
    Tower,
)

_DTYPES = {"bfloat16": BFLOAT16, "float16": FLOAT16, "float32": FLOAT32}

_ACTIVATIONS = {"silu": "Silu", "swish": "Silu", "gelu": "Gelu", "gelu_pytorch_tanh": "Gelu", "relu": "Relu"}

SANDWICH = Norms(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)


def llama(config: Config) -> Decoder:
    config = config.defaulting(max_position_embeddings=2048, hidden_act="silu")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", MOST_HEADS)
    kv_heads = kv_heads_of(config, heads)
    head_dim = config.optional_size("head_dim") or hidden // heads
    if head_dim < 2:
        raise config.wrong("num_attention_heads", f"at most half of hidden_size, {hidden}")
    positions, table = _positions(config)
    return Decoder(
        # Without one, transformers takes the weights' own type, and nearly all are published in bfloat16.
        dtype=_DTYPES[config.text("dtype", _DTYPES) or config.text("torch_dtype", _DTYPES) or "bfloat16"],
        vocabulary=config.size("vocab_size", MOST_VOCABULARY),
        hidden=hidden,
        intermediate=config.size("intermediate_size"),
        mixers=mixers_of(config, lambda _: "full_attention"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=positions,
        tied=config.flag("tie_word_embeddings"),
        rotary_width=head_dim,
        rotary_positions=(table,),
        activation=_ACTIVATIONS[config.text("hidden_act", _ACTIVATIONS) or "silu"],
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        attention_dropout=config.number("attention_dropout", 1) > 0,
    )


def with_tower(text: Decoder, tower: Tower | None) -> Decoder:
    return replace(text, tower=tower, root="model.language_model")


def kv_heads_of(config: Config, heads: int) -> int:
    kv_heads = config.optional_size("num_key_value_heads", MOST_HEADS) or heads
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    return kv_heads


def unrotated_layers(config: Config) -> frozenset[int]:
    """Despite its name, no_rope_layers has a 1 for each layer that has positions."""
    interval = config.optional_size("no_rope_layer_interval") or 4
    layers = config.size("num_hidden_layers", MOST_LAYERS)
    rotated = config.items("no_rope_layers", int) or [(layer + 1) % interval for layer in range(layers)]
    return frozenset(layer for layer, each in enumerate(rotated) if not each)


def text_of(config: Config) -> Config:
    """A multimodal model's language part. The whole has the last word on its type and its tied weights."""
    text = config.section("text_config")
    dtype = config.dtype_name()
    outer = {
        "dtype" if config.get("dtype") else "torch_dtype": dtype,
        "tie_word_embeddings": config.get("tie_word_embeddings"),
    }
    return text.defaulting(**{key: value for key, value in outer.items() if value is not None})


def mixers_of(config: Config, usual: Callable[[int], Mixer]) -> Sequence[Mixer]:
    layers, listed = config.size("num_hidden_layers", MOST_LAYERS), config.items("layer_types", str)
    known = [*ATTENDING, *["linear_attention"] * bool(config.get("linear_num_key_heads"))]
    if listed and (len(listed) != layers or not {*listed} <= {*known}):
        raise config.wrong("layer_types", f"one of {' or '.join(known)} for each of the {layers} layers")
    return listed or [*map(usual, range(layers))]


def with_window(base: Decoder, config: Config, slides: Callable[[int], bool]) -> Decoder:
    if not (window := config.optional_size("sliding_window", MOST_POSITIONS)):
        return replace(base, mixers=["full_attention"] * len(base.mixers))
    mixers = mixers_of(config, lambda layer: "sliding_attention" if slides(layer) else "full_attention")
    return replace(base, window=window, mixers=mixers)


def _rope(config: Config) -> Config:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return rope.section("full_attention") if "full_attention" in rope.values else rope


def _positions(config: Config) -> tuple[int, int]:
    """The longest sequence, and the length of vLLM's table. YaRN stretches the first, and linear scaling the second."""
    positions, rope = config.size("max_position_embeddings", MOST_POSITIONS), _rope(config)
    kind, factor = rope.text("rope_type") or rope.text("type"), rope.number("factor", 4096, otherwise=1)
    if kind == "yarn":
        stretched = int((rope.optional_size("original_max_position_embeddings", MOST_POSITIONS) or positions) * factor)
        positions = min(max(positions, stretched), MOST_POSITIONS)
    return positions, int(positions * factor) if kind in ("linear", "dynamic") else positions


def partly_rotary(base: Decoder, config: Config) -> Decoder:
    share = _rope(config).number("partial_rotary_factor", 1) or config.number("partial_rotary_factor", 1, otherwise=1)
    return replace(base, rotary="partial", rotary_width=max(int(base.head_dim * share) // 2 * 2, 2))


def experts_of(config: Config, total_key: str, width_key: str, layers: Sequence[bool]) -> Experts:
    total = config.size(total_key, MOST_EXPERTS)
    return Experts(total, config.size("num_experts_per_tok", total), config.size(width_key), layers)
