"""A small config of each family. The sizes are made up, and large enough to outweigh the allocator's rounding."""

import json

import calc

LLAMA = {
    "model_type": "llama", "dtype": "bfloat16", "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 2,
    "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 3000, "max_position_embeddings": 4096,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
_LINEAR = {
    "linear_num_key_heads": 4, "linear_key_head_dim": 64, "linear_num_value_heads": 8, "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4, "full_attention_interval": 2, "head_dim": 128,
}  # fmt: skip
_LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 128, "first_k_dense_replace": 1, "n_routed_experts": 8}
_LATENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 384}
_DIFFERENCES = {
    "llama": {"num_hidden_layers": 6, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 256},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 256, "max_window_layers": 1},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 768},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 384},
    "gemma2": {"sliding_window": 256},
    "gemma3_text": {"sliding_window": 256, "sliding_window_pattern": 2},
    "phi3": {"partial_rotary_factor": 0.75},
    "olmo2": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 512},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"q_lora_rank": 192, "n_group": 2, "topk_group": 1},
    "qwen3_next": _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 384},
    "ministral3": {"head_dim": 64},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {},
    "glm4": {},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384, "use_qk_norm": True},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 64},
    "llama4_text": {
        "num_local_experts": 4, "intermediate_size_mlp": 2048, "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2, "attention_chunk_size": 256,
    },
    "gemma4_text": {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 256,
        "head_dim": 64, "global_head_dim": 128, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 3000,
    },
    "nemotron_h": {
        "num_hidden_layers": 4, "hybrid_override_pattern": "M*E-", "mamba_num_heads": 16, "mamba_head_dim": 64,
        "ssm_state_size": 128, "n_groups": 2, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_latent_size": 256,
        "moe_intermediate_size": 384, "moe_shared_expert_intermediate_size": 768,
    },
}  # fmt: skip
CONFIGS = {family: LLAMA | {"model_type": family} | more for family, more in _DIFFERENCES.items()}
_TOWER = {"hidden_size": 256, "intermediate_size": 512, "patch_size": 16}
CONFIGS["gemma3"] = {
    "model_type": "gemma3",
    "dtype": "bfloat16",
    "text_config": CONFIGS["gemma3_text"],
    "vision_config": _TOWER
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 256, "vision_use_head": False},
}
CONFIGS["qwen3_5"] = {
    "model_type": "qwen3_5",
    "text_config": CONFIGS["qwen3_5_text"],
    "vision_config": _TOWER | {"depth": 2, "num_heads": 4, "out_hidden_size": 512},
}
_QWEN_TOWER = CONFIGS["qwen3_5"]["vision_config"]
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}}
_GEMMA4_MOE = _EXPERTS | {
    "enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
}  # fmt: skip
_SEEING = {  # the text's config, and the tower's
    "qwen2_5_vl": (LLAMA | _ROPE | {"num_attention_heads": 4}, _QWEN_TOWER | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": (LLAMA | _ROPE, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (LLAMA | _ROPE | _EXPERTS | {"head_dim": 128}, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "mistral3": (CONFIGS["ministral3"], _VIT | {"model_type": "pixtral", "image_size": 1024}),
    "gemma4": (CONFIGS["gemma4_text"] | _GEMMA4_MOE, _VIT | {"num_key_value_heads": 4, "position_embedding_size": 64}),
    "llama4": (CONFIGS["llama4_text"], _VIT | {"intermediate_size": 1024, "vision_output_dim": 4096}),
}
for family, (text, tower) in _SEEING.items():
    text = {key: value for key, value in text.items() if key != "model_type" or family == "mistral3"}
    CONFIGS[family] = {"model_type": family, "dtype": "bfloat16", "text_config": text, "vision_config": tower}
CONFIGS["mistral3"]["tie_word_embeddings"] = False


def model_of(config=LLAMA, **changes):
    return calc.load(json.dumps(config | changes).encode(), "config.json")
