"""DeepSeek's families, and GLM-4, which takes its experts from them."""

from dataclasses import replace
from typing import Literal

from calc.sources.transformers.config import (
    MOST_EXPERTS,
    MOST_LAYERS,
    Config,
)
from calc.sources.transformers.decoder import (
    Decoder,
    Experts,
    LatentAttention,
    Norms,
)
from calc.sources.transformers.families.common import experts_of, llama, partly_rotary


def deepseek_v2(config: Config) -> Decoder:
    config = config.defaulting(q_lora_rank=1536, kv_lora_rank=512, first_k_dense_replace=0, n_shared_experts=2)
    config = config.defaulting(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    base, experts = llama(config), _deepseek_experts(config)
    ranks = config.optional_size("q_lora_rank"), config.size("kv_lora_rank")
    latent = LatentAttention(*ranks, config.size("qk_nope_head_dim"), config.size("v_head_dim"))
    rotary_width = config.size("qk_rope_head_dim", least=2)
    return replace(
        base, latent=latent, experts=experts, rotary="halves", rotary_width=rotary_width, kv_heads=base.heads
    )


def deepseek_v3(config: Config) -> Decoder:
    return deepseek_v2(config.defaulting(first_k_dense_replace=3, n_shared_experts=1, max_position_embeddings=4096))


def glm4(config: Config) -> Decoder:
    base = _glm(config.defaulting(num_key_value_heads=2, head_dim=128, attention_bias=True))
    return replace(
        base, mlp="fused", norms=Norms(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    )


def glm4_moe(config: Config) -> Decoder:
    config = config.defaulting(num_key_value_heads=8, first_k_dense_replace=1, n_shared_experts=1)
    qk_norm: Literal["", "each head"] = "each head" if config.flag("use_qk_norm") else ""
    return replace(_glm(config), experts=_deepseek_experts(config), qk_norm=qk_norm)


def _glm(config: Config) -> Decoder:
    config = config.defaulting(partial_rotary_factor=0.5, max_position_embeddings=131072)
    return replace(partly_rotary(llama(config), config), output_bias=False)


def _deepseek_experts(config: Config) -> Experts:
    dense, layers = config.size("first_k_dense_replace", least=0), config.size("num_hidden_layers", MOST_LAYERS)
    experts = experts_of(config, "n_routed_experts", "moe_intermediate_size", [each >= dense for each in range(layers)])
    return experts._replace(
        style="deepseek", shared_width=experts.width * config.size("n_shared_experts", MOST_EXPERTS)
    )
