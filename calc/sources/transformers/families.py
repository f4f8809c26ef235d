"""From a config to a Decoder. Each family states only how it differs from Llama, and its defaults in transformers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from calc.core.errors import Error
from calc.sources.transformers import towers
from calc.sources.transformers.config import (
    MOST_EXPERTS,
    MOST_HEADS,
    MOST_LAYERS,
    MOST_POSITIONS,
    MOST_VOCABULARY,
    Config,
)
from calc.sources.transformers.decoder import Decoder, Experts, LatentAttention, LinearAttention, Mixer
from calc.sources.transformers.quantisation import quantisation_of

_DTYPES = {"bfloat16": BFLOAT16, "float16": FLOAT16, "float32": FLOAT32}
_ACTIVATIONS = {"silu": "Silu", "swish": "Silu", "gelu": "Gelu", "gelu_pytorch_tanh": "Gelu", "relu": "Relu"}


def decoder_of(config: Config) -> Decoder:
    family = config.text("model_type")
    if family not in FAMILIES:
        raise Error(
            f"{config.subject} has model_type {family!r:.40}, which vramplan does not build. Run `vramplan capture` on "
            f"its Hub id, or export it to ONNX. These are built: {', '.join(FAMILIES)}."
        )
    return replace(FAMILIES[family](config), quantisation=quantisation_of(config))


def llama(config: Config) -> Decoder:
    config = config.defaulting(max_position_embeddings=2048, hidden_act="silu")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", MOST_HEADS)
    kv_heads = config.optional_size("num_key_value_heads", MOST_HEADS) or heads
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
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
        mixers=_mixers(config, lambda _: "full_attention"),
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


def mistral(config: Config) -> Decoder:
    config = config.defaulting(num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072)
    return _sliding(replace(llama(config), qkv_bias=False, output_bias=False, mlp_bias=False), config, lambda _: True)


def mixtral(config: Config) -> Decoder:
    config = config.defaulting(sliding_window=None)
    dense = mistral(config)
    experts = _experts(config, "num_local_experts", "intermediate_size", [True] * len(dense.mixers))
    return replace(dense, experts=experts._replace(style="mixtral", once_linear=("w1", "w3", "w2")))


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
    mixers = _mixers(config, lambda layer: "linear_attention" if (layer + 1) % interval else "full_attention")
    return replace(
        _partly_rotary(base, config), mixers=mixers, linear=linear, gated_attention=True, weighs_in_float32=True
    )


def qwen3_5_moe_text(config: Config) -> Decoder:
    config = config.defaulting(intermediate_size=1, num_key_value_heads=2)  # no layer is dense
    shared = config.size("shared_expert_intermediate_size")
    return replace(qwen3_5_text(config), experts=_qwen_experts(config)._replace(shared_width=shared, once_linear=()))


def qwen3_5(config: Config) -> Decoder:
    text = (qwen3_5_moe_text if config.text("model_type") == "qwen3_5_moe" else qwen3_5_text)(_text_of(config))
    return replace(text, tower=[*towers.qwen(config.section("vision_config"))], loads_tower=False)


def gemma2(config: Config) -> Decoder:
    return _gemma(config.defaulting(attn_logit_softcapping=50, final_logit_softcapping=30), period=2)


def gemma3_text(config: Config) -> Decoder:
    # Its configs are saved without the values that equal these.
    config = config.defaulting(vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072)
    base = _gemma(config, period=config.optional_size("sliding_window_pattern") or 6)
    tables = (*base.rotary_positions, base.max_position_embeddings)  # the sliding layers have their own
    return replace(base, qk_norm="each head", attention_softcap=False, rotary_positions=tables)


def gemma3(config: Config) -> Decoder:
    text = gemma3_text(_text_of(config))
    tower = [*towers.siglip(config.section("vision_config"), text.hidden)]
    return replace(text, root="model.language_model", tower=tower, logit_softcap=False)


def phi3(config: Config) -> Decoder:
    config = config.defaulting(max_position_embeddings=4096)
    base = replace(llama(config), qkv_bias=False, output_bias=False, mlp_bias=False, fused_projections=True)
    base = replace(_partly_rotary(base, config), residual_dropout=config.number("resid_pdrop", 1) > 0)
    return _sliding(base, config, lambda _: True)


def olmo2(config: Config) -> Decoder:
    return replace(llama(config), norms="post", qk_norm="all heads", weighs_in_float32=True, rotary="float32")


def gpt_oss(config: Config) -> Decoder:
    config = config.defaulting(head_dim=64, num_key_value_heads=8, sliding_window=128, attention_bias=True)
    base = _sliding(llama(config.defaulting(max_position_embeddings=131072)), config, lambda layer: layer % 2 == 0)
    experts = _experts(config, "num_local_experts", "intermediate_size", [True] * len(base.mixers))
    experts = experts._replace(style="gpt-oss", once_linear=())
    return replace(base, experts=experts, sinks=True, weighs_in_float32=True, rotary="halves")


def deepseek_v2(config: Config) -> Decoder:
    config = config.defaulting(q_lora_rank=1536, kv_lora_rank=512, first_k_dense_replace=0, n_shared_experts=2)
    config = config.defaulting(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    base, dense = llama(config), config.size("first_k_dense_replace", least=0)
    ranks = config.optional_size("q_lora_rank"), config.size("kv_lora_rank")
    latent = LatentAttention(*ranks, config.size("qk_nope_head_dim"), config.size("v_head_dim"))
    layers = [layer >= dense for layer in range(len(base.mixers))]
    experts = _experts(config, "n_routed_experts", "moe_intermediate_size", layers)
    experts = experts._replace(
        style="deepseek", shared_width=experts.width * config.size("n_shared_experts", MOST_EXPERTS)
    )
    rotary_width = config.size("qk_rope_head_dim", least=2)
    return replace(
        base, latent=latent, experts=experts, rotary="halves", rotary_width=rotary_width, kv_heads=base.heads
    )


def deepseek_v3(config: Config) -> Decoder:
    return deepseek_v2(config.defaulting(first_k_dense_replace=3, n_shared_experts=1, max_position_embeddings=4096))


FAMILIES: Mapping[str, Callable[[Config], Decoder]] = {
    family.__name__: family
    for family in (
        *(llama, mistral, mixtral, qwen2, qwen2_moe, qwen3, qwen3_moe, qwen3_5, qwen3_5_text, qwen3_5_moe_text),
        *(gemma2, gemma3, gemma3_text, phi3, olmo2, gpt_oss, deepseek_v2, deepseek_v3),
    )
} | {"qwen3_5_moe": qwen3_5}


def _qwen(config: Config) -> Decoder:
    config = config.defaulting(max_position_embeddings=32768, sliding_window=4096, max_window_layers=28)
    base = replace(llama(config), mlp_bias=False)
    if not config.flag("use_sliding_window"):
        return replace(base, mixers=["full_attention"] * len(base.mixers))
    return _sliding(base, config, lambda layer: layer >= config.size("max_window_layers", least=0))


def _gemma(config: Config, period: int) -> Decoder:
    config = config.defaulting(num_key_value_heads=4, head_dim=256, sliding_window=4096, tie_word_embeddings=True)
    base = llama(config.defaulting(max_position_embeddings=8192))
    return replace(
        _sliding(base, config, lambda layer: (layer + 1) % period > 0),
        activation="Gelu",
        norms="sandwich",
        weighs_in_float32=True,
        scaled_embedding=True,
        attention_softcap=config.get("attn_logit_softcapping") is not None,
        logit_softcap=config.get("final_logit_softcapping") is not None,
    )


def _text_of(config: Config) -> Config:
    """A multimodal model's language part. The whole has the last word on its type and its tied weights."""
    text = config.section("text_config")
    dtype = config.get("dtype") or config.get("torch_dtype")
    outer = {"dtype": dtype, "tie_word_embeddings": config.get("tie_word_embeddings")}
    return text.defaulting(**{key: value for key, value in outer.items() if value is not None})


def _mixers(config: Config, usual: Callable[[int], Mixer]) -> Sequence[Mixer]:
    layers, listed = config.size("num_hidden_layers", MOST_LAYERS), config.items("layer_types", str)
    known = [kind for kind in get_args(Mixer) if kind != "linear_attention" or config.get("linear_num_key_heads")]
    if listed and (len(listed) != layers or not {*listed} <= {*known}):
        raise config.wrong("layer_types", f"one of {' or '.join(known)} for each of the {layers} layers")
    return listed or [*map(usual, range(layers))]


def _sliding(base: Decoder, config: Config, slides: Callable[[int], bool]) -> Decoder:
    if not (window := config.optional_size("sliding_window", MOST_POSITIONS)):
        return replace(base, mixers=["full_attention"] * len(base.mixers))
    mixers = _mixers(config, lambda layer: "sliding_attention" if slides(layer) else "full_attention")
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


def _partly_rotary(base: Decoder, config: Config) -> Decoder:
    share = _rope(config).number("partial_rotary_factor", 1) or config.number("partial_rotary_factor", 1, otherwise=1)
    return replace(base, rotary="partial", rotary_width=max(int(base.head_dim * share) // 2 * 2, 2))


def _experts(config: Config, total_key: str, width_key: str, layers: Sequence[bool]) -> Experts:
    total = config.size(total_key, MOST_EXPERTS)
    return Experts(total, config.size("num_experts_per_tok", total), config.size(width_key), layers)


def _qwen_experts(config: Config) -> Experts:
    dense, step = config.items("mlp_only_layers", int), config.optional_size("decoder_sparse_step") or 1
    layers = range(config.size("num_hidden_layers", MOST_LAYERS))
    sparse = [layer not in dense and (layer + 1) % step == 0 for layer in layers]
    total_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    return _experts(config, total_key, "moe_intermediate_size", sparse)
