"""Small GGUF headers, written by the gguf package."""

from math import prod

import gguf
import numpy as np

from data.scripts.derive_llamacpp_speed import header

__all__ = ["header", "tensors_of", "write"]


def tensors_of(blocks=2, hidden=256):
    own = {"attn_q": (hidden, hidden), "attn_output": (hidden, hidden), "ffn_down": (2 * hidden, hidden)}
    named = {f"blk.{at}.{role}.weight": shape for at in range(blocks) for role, shape in own.items()}
    return {"token_embd.weight": (hidden, 1000), **named}


def write(path, architecture="llama", tensors=None, words=0, kind="Q8_0", general=None, **keys):
    """Returns the header's bytes. `keys` are the architecture's, with `__` for a dot."""
    writer = gguf.GGUFWriter(path, architecture)
    usual = {"block_count": 2, "embedding_length": 256, "context_length": 8192, "attention__head_count": 4}
    own = {f"{architecture}.{key.replace('__', '.')}": value for key, value in (usual | keys).items()}
    for key, value in (own | (general or {})).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(key, value)
    if words:
        writer.add_token_list([f"word {number}" for number in range(words)])
        writer.add_token_types([1] * words)
    kind = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    for name, shape in (tensors or tensors_of()).items():
        writer.add_tensor_info(name, shape[::-1], np.dtype("float32"), prod(shape) // block * size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path.read_bytes()
