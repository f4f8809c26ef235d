"""Which inputs and outputs carry a KV cache or a recurrent state from one call to the next."""

import re
from collections.abc import Collection, Mapping, Sequence

from calc.network.shapes import Input, TensorInfo
from calc.sources.onnx.graph import Node
from calc.sources.onnx.program import Program

RECURRENT = ("GRU", "LSTM", "RNN", "DynamicQuantizeLSTM")

_NAME = re.compile(
    r"past|present|cache|state|(^|[._/])([hc]_?[0nx]?|hidden|cell|mems?)(_?in|_?out)?([._:]?\d+)?$", re.IGNORECASE
)
_OTHER_NAME = re.compile(r"hidden_state|mask|position", re.IGNORECASE)

Pattern = tuple[int | None, ...]  # a cache's shape, with None for the axis along which it grows


def is_cache_input(each: Input, program: Program) -> bool:
    if len(each.axes) < 2 or each.dtype.bits == 64 or _OTHER_NAME.search(each.name):
        return False
    return _is_named_as_cache(each.name) or any(
        (node.op in RECURRENT and each.name in node.inputs[5:7]) or _appends_to(node, each, program.main.outputs)
        for node in program.readers(each.name)
    )


def cache_outputs(
    outputs: Sequence[str], tensors: Mapping[str, TensorInfo], patterns: Collection[Pattern]
) -> frozenset[str]:
    """Those named as a cache, or else those shaped like a cache input. The first output is the model's answer."""
    if named := [name for name in outputs[1:] if _is_named_as_cache(name)]:
        return frozenset(name for name in named if patterns or re.search("past|present", name))
    return frozenset(name for name in outputs[1:] if any(_fits(tensors[name], pattern) for pattern in patterns))


def _is_named_as_cache(name: str) -> bool:
    return bool(_NAME.search(name)) and not _OTHER_NAME.search(name)


def _appends_to(node: Node, each: Input, outputs: Sequence[str]) -> bool:
    along_length = node.op == "Concat" and len(each.axes) == 4 and node.attributes.get("axis") in (2, -2)
    return along_length and node.inputs[0] == each.name and any(name in outputs for name in node.outputs)


def _fits(tensor: TensorInfo, pattern: Pattern) -> bool:
    pairs = zip(pattern, tensor.shape, strict=False)
    return len(pattern) == len(tensor.shape) and all(wanted in (None, extent) for wanted, extent in pairs)
