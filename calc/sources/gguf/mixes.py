"""The type that llama-quantize gives each tensor in a stock mix, without an importance matrix (src/llama-quant.cpp)."""

from collections.abc import Iterator
from dataclasses import replace

from calc.sources.gguf.header import Tensor, ggml_types
from calc.sources.gguf.structure import Structure

_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_EXACT = ("norm", "bias", "ffn_gate_inp", "conv")
_FOR_ODD_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}


def in_mix(model: Structure, mix: str) -> Structure:
    """`mix` is one of `scenario.GGUF_MIXES`. Experts that were trained in MXFP4 stay so, as publishers leave them."""
    values = [each.name for each in model.tensors if each.role in _VALUES]
    places = {name: (place, len(values)) for place, name in enumerate(values)}

    def retyped(tensors: tuple[Tensor, ...]) -> Iterator[Tensor]:
        for each in tensors:
            place = places.get(each.name, (each.block or 0, len(model.blocks)))
            kind = _type(model, each, mix.upper(), *place)
            yield each._replace(type=kind, bytes=ggml_types()[kind].bytes_for(each.elements))

    return replace(
        model,
        blocks=tuple(block._replace(tensors=(*retyped(block.tensors),)) for block in model.blocks),
        tables=(*retyped(model.tables),),
        output=(*retyped(model.output),),
    )


def _type(model: Structure, tensor: Tensor, mix: str, place: int, among: int) -> str:
    if tensor.type == "MXFP4":
        return tensor.type
    if tensor.elements == tensor.shape[0] or any(word in tensor.role for word in _EXACT):
        return "F32"
    wanted = _wanted(model, tensor, mix, place, among)
    candidates = wanted, _FOR_ODD_ROWS.get(wanted, "F16"), "F16"
    return next(each for each in candidates if tensor.shape[0] % ggml_types()[each].block_elements == 0)


def _wanted(model: Structure, tensor: Tensor, mix: str, place: int, among: int) -> str:
    """The tensor is the `place`th `among` those of its kind."""
    base, role = mix[:4] if "_K" in mix else mix, tensor.role
    if mix == "MXFP4_MOE":
        return "MXFP4" if tensor.routed else "Q8_0"
    if mix in ("F16", "Q8_0"):
        return mix
    if role == "output" or (role == "token_embd" and tensor in model.output):
        return "Q6_K"
    if model.experts == 8 and role in ("attn_k", *_VALUES):
        return "Q8_0"
    is_sensitive = place < among // 8 or place >= 7 * among // 8 or (place - among // 8) % 3 == 2
    if mix in ("Q4_K_M", "Q5_K_M") and is_sensitive and (role in _VALUES or role.startswith("ffn_down")):
        return "Q6_K"
    if role in _VALUES:
        return _of_values(model, tensor, mix, place) or base
    if role.startswith("ffn_down"):
        first = dict.fromkeys(("Q4_K_S", "IQ4_XS", "IQ4_NL"), among // 8) | {"Q3_K_M": among // 16}
        if place < first.get(mix, 0):
            return "Q5_K"
    elif role != "attn_output":
        return base
    elif model.experts == 8 and base in ("Q2_K", "Q3_K", "Q4_K", "IQ4_XS", "IQ4_NL"):
        return "Q5_K"
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix, base)


def _of_values(model: Structure, tensor: Tensor, mix: str, place: int) -> str | None:
    """Where heads share them, more bits cost little."""
    own = model.blocks[tensor.block or 0].dimensions
    shared = own.queries >= 4 * own.keys
    if len(model.blocks) == 80 and mix.startswith(("Q2_K", "Q3_K", "Q4_K")):  # what llama.cpp calls a 70B
        return "Q5_K"
    return {
        "Q2_K": "Q4_K" if shared else "Q3_K",
        "Q3_K_M": "Q5_K" if place < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if place < 4 else None,
        **dict.fromkeys(("IQ4_XS", "IQ4_NL"), "Q5_K" if shared else None),
    }.get(mix)
