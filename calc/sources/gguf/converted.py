"""The GGUF that llama.cpp's convert_hf_to_gguf.py would write for a config, as far as its size depends on it."""

import re
from typing import Any

from calc.sources.gguf.header import Header, Tensor
from calc.sources.gguf.structure import Structure, structure_of
from calc.sources.transformers.decoder import Decoder
from calc.sources.transformers.model import LanguageModel

_IN_A_LAYER = re.compile(r".*?\blayers\.(\d+)\.(.+)")
_ROLES = {  # by how a parameter's name ends. The first that matches counts
    r"experts\.gate_up_proj": "ffn_gate_up_exps", r"experts\.up_proj": "ffn_up_exps",
    r"experts\.down_proj": "ffn_down_exps", r"experts\.(\w+)_proj_bias": r"ffn_\1_exps.bias",
    r"shared_experts?\.(\w+)_proj": r"ffn_\1_shexp", r"gate|router(\.proj)?": "ffn_gate_inp",
    r"(gate|up|gate_up|down)_proj": r"ffn_\1", r"(q|k|v|qkv|kv_b)_proj": r"attn_\1", "in_proj_qkvz?": "attn_qkv",
    "o_proj": "attn_output", "out_proj": "ssm_out", "embed_tokens|embeddings": "token_embd",
    "embed_tokens_per_layer": "per_layer_token_embd", "lm_head": "output",
}  # fmt: skip


def converted(model: LanguageModel) -> Structure:
    """In 16 bits, and without any vision tower, which would be a file of its own."""
    net, roles, tensors = model.whole, dict[str, str](), []
    native = "MXFP4" if model.quantisation and model.quantisation.method == "mxfp4" else "F16"
    for name, weight in net.state_dict.items():
        if weight.parameter and name not in net.tower_weights:
            block, own = (f"blk.{match[1]}.", match[2]) if (match := _IN_A_LAYER.fullmatch(name)) else ("", name)
            role = roles.get(own) or roles.setdefault(own, _role(own))
            shape, routed = weight.shape[::-1], role.endswith("_exps.weight")
            if routed and model.decoder.experts and model.decoder.experts.style == "llama4":
                shape = shape[1], shape[0], shape[2]
            tensors.append(Tensor.of(block + role, shape, native if routed else "F16"))
    metadata = {f"{model.model_type}.{key}": value for key, value in _keys(model.decoder).items()}
    header = Header({"general.architecture": model.model_type, **metadata}, tuple(tensors))
    return structure_of(header, model.name, converted=True)


def _role(name: str) -> str:
    for pattern, role in _ROLES.items():
        if match := re.search(rf"(?:^|\.)(?:{pattern})(?:\.weight)?$", name):
            return match.expand(role) + ".weight" * (not role.endswith(".bias"))
    return name


def _keys(decoder: Decoder) -> dict[str, Any]:
    # llama.cpp keeps the whole context where every layer slides, as in Mistral and Phi-3.
    slides = [each == "sliding_attention" and "full_attention" in decoder.mixers for each in decoder.mixers]
    head_dim = decoder.heads_of("full_attention")[1]
    keys: dict[str, Any] = {
        "block_count": len(decoder.mixers),
        "embedding_length": decoder.hidden,
        "context_length": decoder.max_position_embeddings,
        "attention.head_count": decoder.heads,
        "attention.head_count_kv": tuple(decoder.heads_of(each)[0] for each in decoder.mixers),
        **dict.fromkeys(("attention.key_length", "attention.value_length"), head_dim),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), decoder.head_dim),
        "attention.sliding_window": decoder.window,
        "attention.sliding_window_pattern": tuple(slides),
        "attention.shared_kv_layers": decoder.sharing_layers,
    }
    if experts := decoder.experts:
        keys |= {"expert_count": experts.total, "expert_used_count": experts.active}
    if latent := decoder.latent:
        keys |= {"attention.head_count_kv": 1, "attention.key_length": latent.rank + decoder.rotary_width}
        keys["attention.key_length_mla"] = latent.plain_width + decoder.rotary_width
    if linear := decoder.linear:
        keys |= {"ssm.conv_kernel": linear.kernel, "ssm.inner_size": linear.heads * linear.width}
        keys |= {"ssm.state_size": linear.key_width, "ssm.group_count": linear.key_heads}
    return keys
