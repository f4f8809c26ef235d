"""Safetensors files that end after their headers."""

import json
from math import prod

_BYTES = {"I32": 4, "F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1}


def safetensors(tensors):
    """From each tensor's type and shape."""
    table, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + _BYTES[dtype] * prod(shape)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text


def packed_mlps(layer):
    """Of `configs.LLAMA`: down_proj in 4 bits and groups of 32, and o_proj left as it was."""
    down = f"model.layers.{layer}.mlp.down_proj"
    return {
        f"{down}.qweight": ("I32", 1408, 512 // 8),
        f"{down}.qzeros": ("I32", 1408 // 32, 512 // 8),
        f"{down}.scales": ("F16", 1408 // 32, 512),
        f"model.layers.{layer}.self_attn.o_proj.weight": ("BF16", 512, 512),
    }
