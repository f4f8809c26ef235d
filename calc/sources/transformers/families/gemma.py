"""Gemma's families."""

from dataclasses import replace

from calc.sources.transformers import towers
from calc.sources.transformers.config import (
    MOST_LAYERS,
    MOST_VOCABULARY,
    Config,
)
from calc.sources.transformers.decoder import (
    Decoder,
    Mixer,
)
from calc.sources.transformers.families.common import (
    SANDWICH,
    experts_of,
    kv_heads_of,
    llama,
    text_of,
    with_tower,
    with_window,
)


def gemma2(config: Config) -> Decoder:
    return _gemma(config.defaulting(attn_logit_softcapping=50, final_logit_softcapping=30), period=2)


def gemma3_text(config: Config) -> Decoder:
    # Its configs are saved without the values that equal these.
    config = config.defaulting(vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072)
    base = _gemma(config, period=config.optional_size("sliding_window_pattern") or 6)
    tables = (*base.rotary_positions, base.max_position_embeddings)  # the sliding layers have their own
    return replace(base, qk_norm="each head", attention_softcap=False, rotary_positions=tables)


def gemma3(config: Config) -> Decoder:
    text = gemma3_text(text_of(config))
    return with_tower(replace(text, logit_softcap=False), towers.siglip(config))


def gemma4_text(config: Config) -> Decoder:
    config = config.defaulting(sliding_window=512, global_head_dim=512, hidden_size_per_layer_input=256)
    base = gemma3_text(config.defaulting(vocab_size=262144, vocab_size_per_layer_input=262144))
    mixers: list[Mixer] = [*base.mixers[:-1], "full_attention"]
    sharing = config.optional_size("num_kv_shared_layers", MOST_LAYERS)
    keys_are_values = config.flag("attention_k_eq_v")
    if {*mixers[: max(len(mixers) - sharing, 0)]} != {*mixers}:
        raise config.wrong("num_kv_shared_layers", "few enough to leave a layer of each kind before them")
    # transformers saves the full layers' sizes by layer, and reads them from the two keys that Google publishes.
    by_layer = config.section("per_layer_config")
    full = by_layer.section(max(by_layer.values, default="")).defaulting(
        head_dim=config.get("global_head_dim"),
        num_key_value_heads=(keys_are_values and config.get("num_global_key_value_heads")) or base.kv_heads,
    )
    experts = None
    if config.flag("enable_moe_block"):
        sparse = config.defaulting(num_experts_per_tok=config.get("top_k_experts"))
        experts = experts_of(sparse, "num_experts", "moe_intermediate_size", [True] * len(mixers))
    return replace(
        base,
        mixers=mixers,
        full_heads=(kv_heads_of(full, base.heads), full.size("head_dim", least=2)),
        keys_are_values=keys_are_values,
        sharing_layers=sharing,
        sharing_intermediate=base.intermediate * (1 + config.flag("use_double_wide_mlp")),
        per_layer_width=config.optional_size("hidden_size_per_layer_input"),
        per_layer_vocabulary=config.size("vocab_size_per_layer_input", MOST_VOCABULARY),
        experts=experts and experts._replace(style="gemma", once_linear=(), apart=False),
    )


def gemma4(config: Config) -> Decoder:
    text = gemma4_text(text_of(config))
    return with_tower(text, towers.gemma4(config) if config.get("vision_config") else None)


def _gemma(config: Config, period: int) -> Decoder:
    config = config.defaulting(num_key_value_heads=4, head_dim=256, sliding_window=4096, tie_word_embeddings=True)
    base = llama(config.defaulting(max_position_embeddings=8192))
    return replace(
        with_window(base, config, lambda layer: (layer + 1) % period > 0),
        activation="Gelu",
        norms=SANDWICH,
        weighs_in_float32=True,
        scaled_embedding=True,
        attention_softcap=config.get("attn_logit_softcapping") is not None,
        logit_softcap=config.get("final_logit_softcapping") is not None,
    )
