"""Mistral's families, and MiniMax M2, which is laid out as Mixtral is."""

from dataclasses import replace

from calc.sources.transformers import towers
from calc.sources.transformers.config import (
    Config,
)
from calc.sources.transformers.decoder import (
    Decoder,
)
from calc.sources.transformers.families.common import experts_of, llama, partly_rotary, text_of, with_tower, with_window


def mistral(config: Config) -> Decoder:
    config = config.defaulting(num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072)
    return with_window(
        replace(llama(config), qkv_bias=False, output_bias=False, mlp_bias=False), config, lambda _: True
    )


def mixtral(config: Config) -> Decoder:
    config = config.defaulting(sliding_window=None)
    dense = mistral(config)
    experts = experts_of(config, "num_local_experts", "intermediate_size", [True] * len(dense.mixers))
    return replace(dense, experts=experts._replace(style="mixtral", once_linear=("w1", "w3", "w2")))


def ministral3(config: Config) -> Decoder:
    return mistral(config.defaulting(sliding_window=None, head_dim=128, max_position_embeddings=262144))


def mistral3(config: Config) -> Decoder:
    """Unless the config says so, the embeddings are not tied: its checkpoints then have both."""
    text = text_of(config)
    return with_tower(
        (ministral3 if text.text("model_type") == "ministral3" else mistral)(text), towers.pixtral(config)
    )


def minimax_m2(config: Config) -> Decoder:
    base = mixtral(config.defaulting(head_dim=128, max_position_embeddings=196608))
    config = config.defaulting(partial_rotary_factor=min(config.optional_size("rotary_dim") / base.head_dim, 1) or 1)
    return replace(partly_rotary(base, config), qk_norm="all heads")
