"""Qwen's families."""

from dataclasses import replace

from calc.sources.transformers import towers
from calc.sources.transformers.config import (
    MOST_HEADS,
    MOST_LAYERS,
    Config,
)
from calc.sources.transformers.decoder import (
    Decoder,
    Experts,
    LinearAttention,
)
from calc.sources.transformers.families.common import (
    experts_of,
    llama,
    mixers_of,
    partly_rotary,
    text_of,
    with_tower,
    with_window,
)


def qwen2(config: Config) -> Decoder:
    return replace(_qwen(config), qkv_bias=True, output_bias=False)


def qwen3(config: Config) -> Decoder:
    return replace(_qwen(config.defaulting(head_dim=128)), qk_norm="each head")


def qwen2_moe(config: Config) -> Decoder:
    config = config.defaulting(qkv_bias=True)
    experts = _qwen_experts(config)._replace(shared_width=config.size("shared_expert_intermediate_size"))
    return replace(qwen2(config), qkv_bias=config.flag("qkv_bias"), experts=experts, spare_mask=True)


def qwen3_moe(config: Config) -> Decoder:
    return replace(qwen3(config.defaulting(head_dim=None, max_window_layers=0)), experts=_qwen_experts(config))


def qwen3_5_text(config: Config) -> Decoder:
    config = config.defaulting(
        num_key_value_heads=4, head_dim=256, full_attention_interval=4, partial_rotary_factor=0.25
    )
    interval, base = config.size("full_attention_interval"), qwen3(config.defaulting(layer_types=None))
    linear = LinearAttention(
        config.size("linear_num_key_heads", MOST_HEADS),
        config.size("linear_key_head_dim"),
        config.size("linear_num_value_heads", MOST_HEADS),
        config.size("linear_value_head_dim"),
        config.size("linear_conv_kernel_dim"),
    )
    mixers = mixers_of(config, lambda layer: "linear_attention" if (layer + 1) % interval else "full_attention")
    return replace(
        partly_rotary(base, config), mixers=mixers, linear=linear, gated_attention=True, weighs_in_float32=True
    )


def qwen3_5_moe_text(config: Config) -> Decoder:
    config = config.defaulting(intermediate_size=1, num_key_value_heads=2)  # no layer is dense
    shared = config.size("shared_expert_intermediate_size")
    return replace(qwen3_5_text(config), experts=_qwen_experts(config)._replace(shared_width=shared, once_linear=()))


def qwen3_5(config: Config) -> Decoder:
    text = (qwen3_5_moe_text if config.text("model_type") == "qwen3_5_moe" else qwen3_5_text)(text_of(config))
    return replace(with_tower(text, towers.qwen(config)), loads_tower=False)


def qwen3_next(config: Config) -> Decoder:
    text = qwen3_5_moe_text(config.defaulting(intermediate_size=5632))
    assert text.linear
    experts = _qwen_experts(config)._replace(shared_width=config.size("shared_expert_intermediate_size"))
    return replace(text, linear=text.linear._replace(fused=True), experts=experts)


def qwen2_5_vl(config: Config) -> Decoder:
    text = text_of(config) if config.get("text_config") else config  # older configs are flat
    return with_tower(qwen2(text), towers.qwen2_5(config))


def qwen3_vl(config: Config) -> Decoder:
    return with_tower(qwen3(text_of(config)), towers.qwen(config))


def qwen3_vl_moe(config: Config) -> Decoder:
    text = qwen3_moe(text_of(config))
    assert text.experts
    return with_tower(replace(text, experts=text.experts._replace(once_linear=(), apart=False)), towers.qwen(config))


def _qwen(config: Config) -> Decoder:
    config = config.defaulting(max_position_embeddings=32768, sliding_window=4096, max_window_layers=28)
    base = replace(llama(config), mlp_bias=False)
    if not config.flag("use_sliding_window"):
        return replace(base, mixers=["full_attention"] * len(base.mixers))
    return with_window(base, config, lambda layer: layer >= config.size("max_window_layers", least=0))


def _qwen_experts(config: Config) -> Experts:
    dense, step = config.items("mlp_only_layers", int), config.optional_size("decoder_sparse_step") or 1
    layers = range(config.size("num_hidden_layers", MOST_LAYERS))
    sparse = [layer not in dense and (layer + 1) % step == 0 for layer in layers]
    total_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    return experts_of(config, total_key, "moe_intermediate_size", sparse)
