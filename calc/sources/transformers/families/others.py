"""The families that have no relatives here."""

from collections.abc import Mapping
from dataclasses import replace

from calc.sources.transformers import towers
from calc.sources.transformers.config import (
    MOST_LAYERS,
    MOST_POSITIONS,
    Config,
)
from calc.sources.transformers.decoder import (
    Decoder,
    LinearAttention,
    Mixer,
)
from calc.sources.transformers.families.common import (
    SANDWICH,
    experts_of,
    llama,
    partly_rotary,
    text_of,
    unrotated_layers,
    with_window,
)

_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}

_NEMOTRON_LAYERS: Mapping[str, Mixer] = {
    **dict.fromkeys(("mamba", "linear_attention"), "linear_attention"),
    **dict.fromkeys(("attention", "full_attention"), "full_attention"),
    **dict.fromkeys(("mlp", "moe"), "none"),
}


def llama4_text(config: Config) -> Decoder:
    """Layers with positions attend within chunks, which takes the same mask and cache as a sliding window."""
    config = config.defaulting(num_key_value_heads=8, head_dim=128, use_qk_norm=True, interleave_moe_layer_step=1)
    config = config.defaulting(attention_chunk_size=8192, num_experts_per_tok=1, max_position_embeddings=131072)
    base = llama(replace(config, values={**config.values, "layer_types": None}))
    layers = range(len(base.mixers))
    step = config.size("interleave_moe_layer_step")
    unrotated = unrotated_layers(config)
    sparse = layers[step - 1 :: step] if config.get("moe_layers") is None else config.items("moe_layers", int)
    experts = experts_of(config, "num_local_experts", "intermediate_size", [layer in sparse for layer in layers])
    window = config.optional_size("attention_chunk_size", MOST_POSITIONS)
    return replace(
        base,
        mixers=["sliding_attention" if window and layer not in unrotated else "full_attention" for layer in layers],
        window=window,
        unrotated=unrotated,
        rotary="float32",
        qk_norm="unweighted" if config.flag("use_qk_norm") else "",
        intermediate=config.size("intermediate_size_mlp"),
        experts=experts._replace(style="llama4", shared_width=experts.width),
    )


def llama4(config: Config) -> Decoder:
    return replace(
        llama4_text(text_of(config)), tower=towers.llama4(config), root="language_model.model", loads_tower=False
    )


def phi3(config: Config) -> Decoder:
    config = config.defaulting(max_position_embeddings=4096)
    base = replace(llama(config), qkv_bias=False, output_bias=False, mlp_bias=False, fused_qkv=True, mlp="fused")
    base = replace(partly_rotary(base, config), residual_dropout=config.number("resid_pdrop", 1) > 0)
    return with_window(base, config, lambda _: True)


def olmo2(config: Config) -> Decoder:
    return replace(
        llama(config),
        norms=SANDWICH._replace(before_mixer="", before_mlp=""),
        qk_norm="all heads",
        weighs_in_float32=True,
        rotary="float32",
    )


def gpt_oss(config: Config) -> Decoder:
    config = config.defaulting(head_dim=64, num_key_value_heads=8, sliding_window=128, attention_bias=True)
    base = with_window(llama(config.defaulting(max_position_embeddings=131072)), config, lambda layer: layer % 2 == 0)
    experts = experts_of(config, "num_local_experts", "intermediate_size", [True] * len(base.mixers))
    experts = experts._replace(style="gpt-oss", once_linear=(), apart=False)
    return replace(base, experts=experts, sinks=True, weighs_in_float32=True, rotary="halves")


def smollm3(config: Config) -> Decoder:
    config = config.defaulting(num_key_value_heads=4, tie_word_embeddings=True, max_position_embeddings=32768)
    base = replace(llama(config), unrotated=unrotated_layers(config))
    slides = config.flag("use_sliding_window")
    return with_window(base, config, lambda layer: slides and layer in base.unrotated)


def granite(config: Config) -> Decoder:
    return replace(llama(config), scaled_embedding=True, multipliers=True)


def nemotron_h(config: Config) -> Decoder:
    """Each layer is Mamba, attention, an MLP or experts."""
    letters = config.text("hybrid_override_pattern")
    kinds = config.items("layers_block_type", str) or [_NEMOTRON_LETTERS.get(each, each) for each in letters]
    if not 0 < len(kinds) <= MOST_LAYERS or not {*kinds} <= {*_NEMOTRON_LAYERS}:
        key = "hybrid_override_pattern" if letters else "layers_block_type"
        raise config.wrong(
            key, f"one of {', '.join(_NEMOTRON_LETTERS if letters else _NEMOTRON_LAYERS)} for each layer"
        )
    config = replace(config, values={**config.values, "num_hidden_layers": len(kinds), "layer_types": None})
    config = config.defaulting(head_dim=128, num_key_value_heads=8, n_groups=8, conv_kernel=4, chunk_size=128)
    sizes = map(config.size, ("n_groups", "ssm_state_size", "mamba_num_heads", "mamba_head_dim", "conv_kernel"))
    groups, state, heads, width, kernel = sizes
    experts = None
    if "moe" in kinds:
        experts = experts_of(config, "n_routed_experts", "moe_intermediate_size", [each == "moe" for each in kinds])
        experts = experts._replace(
            style="deepseek",
            once_linear=(),
            shared_width=config.size("moe_shared_expert_intermediate_size"),
            latent_width=config.optional_size("moe_latent_size"),
        )
    return replace(
        llama(config.defaulting(max_position_embeddings=4096)),
        mixers=[_NEMOTRON_LAYERS[each] for each in kinds],
        one_branch=True,
        weighs_in_float32=True,
        mlp="plain",
        rotary_positions=(),
        linear=LinearAttention(groups, state, heads, width, kernel, mamba_chunk=config.size("chunk_size", 4096)),
        experts=experts,
    )
