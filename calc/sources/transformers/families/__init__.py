"""From a config to a Decoder. Each family states only how it differs from Llama, and its defaults in transformers."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from calc.sources.transformers.config import Config
from calc.sources.transformers.decoder import Decoder
from calc.sources.transformers.families import common, deepseek, gemma, mistral, others, qwen

FAMILIES: Mapping[str, Callable[[Config], Decoder]] = {  # by model_type
    family.__name__: family
    for family in (
        common.llama,
        *(qwen.qwen2, qwen.qwen3, qwen.qwen2_moe, qwen.qwen3_moe, qwen.qwen3_5_text),
        *(qwen.qwen3_5_moe_text, qwen.qwen3_5, qwen.qwen3_next, qwen.qwen2_5_vl, qwen.qwen3_vl),
        qwen.qwen3_vl_moe,
        *(gemma.gemma2, gemma.gemma3_text, gemma.gemma3, gemma.gemma4_text, gemma.gemma4),
        *(mistral.mistral, mistral.mixtral, mistral.ministral3, mistral.mistral3, mistral.minimax_m2),
        *(deepseek.deepseek_v2, deepseek.deepseek_v3, deepseek.glm4, deepseek.glm4_moe),
        *(others.llama4_text, others.llama4, others.phi3, others.olmo2, others.gpt_oss),
        *(others.smollm3, others.granite, others.nemotron_h),
    )
} | {"qwen3_5_moe": qwen.qwen3_5}


def decoder_of(config: Config, stored_type: str | None = None) -> Decoder:
    """`stored_type` is the weights' own, which counts where the config names none."""
    decoder = FAMILIES[config.text("model_type")](config.defaulting(torch_dtype=stored_type))
    labels = len(config.section("id2label").values) or config.optional_size("num_labels") or 2
    return replace(decoder, labels=labels)
