"""Which of the simulator's rules each ATen operator has. One with none is decomposed, or its derivative is observed."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from calc.network.registry import Registry
from calc.sources.capture.recording import Attribute

Arguments = Mapping[str, Any]  # by their names in the operator's schema
Window = tuple[int, int, int]  # an output's extent is (input × first + second) // third


class Translation(NamedTuple):
    kind: str
    inputs: tuple[Any, ...]  # any that is not a tensor counts as a Python number
    attributes: Mapping[str, Attribute] = MappingProxyType({})
    windows: tuple[Window, ...] = ()  # for the last axes


_TRANSLATORS = Registry[Callable[[str, Arguments], Translation | None]]()
translates = _TRANSLATORS.register

_UNARY = {
    "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "gelu": "Gelu", "silu": "Silu", "mish": "Mish",
    "hardtanh": "Clip", "relu6": "Clip", "hardswish": "HardSwish", "hardsigmoid": "HardSigmoid",
    "leaky_relu": "LeakyRelu", "elu": "Elu", "neg": "Neg", "exp": "Exp", "softplus": "Softplus",
}  # fmt: skip
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}
_RESHAPES = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
_OF_SELF = {
    **dict.fromkeys(_RESHAPES, "Reshape"),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), "Split"),
    **dict.fromkeys(("alias", "lift_fresh"), "Identity"),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), "DepthToSpace"),
    "expand": "Expand",
    "detach": "Detach",
    "roll": "Roll",
    "glu": "Glu",
    "constant_pad_nd": "Pad",
}
_IN_PLACE_TOO = {*_UNARY, *_RESHAPES, "add", "copy", "t", "transpose", "detach"}
_MAXIMUM = 2  # among EmbeddingBag's modes
_RANKS = ("1d", "2d", "3d")
_RESAMPLING = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d", "bicubic2d")


def translate(name: str, arguments: Arguments) -> Translation | None:
    plain = name.removesuffix("_")
    if plain not in _TRANSLATORS or (plain != name and plain not in _IN_PLACE_TOO) or "out" in arguments:
        return None
    return _TRANSLATORS[plain](plain, arguments)


def _floating(*values: Any) -> bool:
    return any(isinstance(each, Tensor) and each.is_floating_point() and each.is_meta for each in values)


@translates(*_OF_SELF)
def _of_self(name: str, a: Arguments) -> Translation | None:
    return None if "dtype" in a else Translation(_OF_SELF[name], (a["self"],))


@translates(*_UNARY)
def _unary(name: str, a: Arguments) -> Translation | None:
    return Translation(_UNARY[name], (a["self"],)) if _floating(a["self"]) else None


@translates(*_BINARY)
def _binary(name: str, a: Arguments) -> Translation | None:
    pair = a["self"], a["other"]
    return Translation(_BINARY[name], pair) if _floating(*pair) and not a.get("rounding_mode") else None


@translates("t", "transpose", "permute")
def _transpose(name: str, a: Arguments) -> Translation:
    order = list(a.get("dims") or range(a["self"].ndim))
    if name != "permute" and len(order) > 1:
        first, second = a.get("dim0", 0), a.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Translation("Transpose", (a["self"],), {"perm": tuple(order)})


@translates("slice")
def _slice(name: str, a: Arguments) -> Translation:
    return Translation("Slice", (a["self"],), {"axes": (a["dim"],), "steps": (a["step"],)})


@translates("select", "unbind")
def _select(name: str, a: Arguments) -> Translation:
    return Translation(name.title(), (a["self"],), {"axis": a["dim"] % a["self"].ndim})


@translates("cat", "stack")
def _join(name: str, a: Arguments) -> Translation:
    if name == "cat":
        return Translation("Concat", tuple(a["tensors"]))
    return Translation("Stack", tuple(a["tensors"]), {"axis": a["dim"] % (a["tensors"][0].ndim + 1)})


@translates("clone", "contiguous")
def _clone(name: str, a: Arguments) -> Translation:
    if a["memory_format"] in (None, torch.preserve_format) and name == "clone":
        return Translation("Clone", (a["self"],))
    form = "contiguous" if a["memory_format"] in (None, torch.contiguous_format) else "channels_last"
    return Translation("Clone", (a["self"],), {"format": form, "always": name == "clone"})


@translates("_to_copy")
def _cast(name: str, a: Arguments) -> Translation | None:
    same = a["dtype"] in (None, a["self"].dtype)
    return _clone("clone", a) if same else Translation("Cast", (a["self"],))


@translates("copy")
def _copy(name: str, a: Arguments) -> Translation:
    return Translation("Overwrite", (a["self"], a["src"] if a["src"].is_meta else None))


@translates("linear")
def _linear(name: str, a: Arguments) -> Translation | None:
    operands = a["input"], a["weight"], a["bias"]
    return Translation("Linear", operands, {"outputs_axis": 0}) if a["weight"].ndim == 2 else None


@translates("addmm")
def _addmm(name: str, a: Arguments) -> Translation:
    return Translation("Linear", (a["mat1"], a["mat2"], a["self"]), {"outputs_axis": 1})


@translates("baddbmm")
def _baddbmm(name: str, a: Arguments) -> Translation:
    return Translation("BatchedGemm", (a["batch1"], a["batch2"], a["self"]), {"scaled": a["alpha"] != 1})


@translates("matmul", "mm", "bmm")
def _matmul(name: str, a: Arguments) -> Translation:
    return Translation("MatMul", (a["self"], a["other" if name == "matmul" else "mat2"]))


def _each(values: Any, rank: int) -> tuple[int, ...]:
    values = [values] if isinstance(values, int) else list(values)
    return tuple(values * rank if len(values) == 1 else values)


@translates("convolution", *(f"conv{rank}" for rank in _RANKS), *(f"conv_transpose{rank}" for rank in _RANKS))
def _convolution(name: str, a: Arguments) -> Translation | None:
    x, weight, transposed = a["input"], a["weight"], a.get("transposed", "transpose" in name)
    if isinstance(a["padding"], str) or x.ndim != weight.ndim:
        return None
    settings = (a[key] for key in ("stride", "dilation", "padding"))
    strides, dilations, padding, added = (_each(each, x.ndim - 2) for each in (*settings, a.get("output_padding", 0)))
    windows = tuple(
        (s, d * (k - 1) + 1 + more - 2 * p - s, 1) if transposed else (1, 2 * p - d * (k - 1) - 1 + s, s)
        for k, s, d, p, more in zip(weight.shape[2:], strides, dilations, padding, added, strict=True)
    )
    attributes: dict[str, Attribute] = {"group": a["groups"], "strides": strides, "dilations": dilations}
    return Translation("ConvTranspose" if transposed else "Conv", (x, weight, a["bias"]), attributes, windows)


@translates(*(f"{kind}_pool{rank}" for kind in ("max", "avg") for rank in _RANKS))
def _pool(name: str, a: Arguments) -> Translation:
    settings = a["kernel_size"], a["stride"] or a["kernel_size"], a.get("dilation", 1), a["padding"]
    windows = tuple(
        (1, 2 * p - d * (k - 1) - 1 + s + (s - 1) * a["ceil_mode"], s)
        for k, s, d, p in zip(*(_each(each, int(name[-2])) for each in settings), strict=True)
    )
    return Translation("MaxPool" if name.startswith("max") else "AveragePool", (a["self"],), windows=windows)


@translates(*(f"adaptive_avg_pool{rank}" for rank in _RANKS))
def _adaptive_pool(name: str, a: Arguments) -> Translation:
    is_mean = {*a["output_size"]} == {1} and a["self"].ndim == int(name[-2]) + 2
    return Translation("GlobalAveragePool" if is_mean else "AveragePool", (a["self"],))


@translates(*(f"upsample_{mode}" for mode in _RESAMPLING))
def _resize(name: str, a: Arguments) -> Translation:
    return Translation(
        "Resize", (a["self" if "self" in a else "input"],), {"mode": "nearest" if "nearest" in name else "linear"}
    )


@translates("batch_norm", "layer_norm", "group_norm", "instance_norm")
def _norm(name: str, a: Arguments) -> Translation:
    operands = a["input"], a["weight"], a["bias"]
    if name == "batch_norm":
        return Translation("BatchNormalization", (*operands, a["running_mean"], a["running_var"]))
    if name == "layer_norm":
        return Translation("LayerNormalization", operands, {"axis": -len(a["normalized_shape"])})
    if name == "group_norm":
        return Translation("GroupNormalization", operands, {"num_groups": a["num_groups"]})
    return Translation("InstanceNormalization", operands)


@translates("rms_norm")
def _rms_norm(name: str, a: Arguments) -> Translation:
    return Translation("FusedRMSNorm", (a["input"], a["weight"]), {"axis": -len(a["normalized_shape"])})


@translates("softmax", "log_softmax")
def _softmax(name: str, a: Arguments) -> Translation:
    """Autocast leaves a call alone that names its type."""
    named: dict[str, Attribute] = {"autocast": "off", "in_float32": a["dtype"] == torch.float32}
    return Translation("Softmax" if name == "softmax" else "LogSoftmax", (a["self"],), named if a["dtype"] else {})


@translates("_masked_softmax")
def _masked_softmax(name: str, a: Arguments) -> Translation:
    return Translation("MaskedSoftmax", (a["self"], a["mask"]))


@translates("mean", "sum")
def _reduce(name: str, a: Arguments) -> Translation | None:
    if a["dtype"] or not _floating(a["self"]):
        return None
    return Translation(f"Reduce{name.title()}", (a["self"],), {"axes": tuple(a.get("dim") or ())})


@translates("dropout")
def _dropout(name: str, a: Arguments) -> Translation:
    return Translation("ActiveDropout" if a["train"] and a["p"] else "Identity", (a["input"],))


@translates("embedding")
def _embedding(name: str, a: Arguments) -> Translation:
    return Translation("Embedding", (a["weight"], a["indices"]))


@translates("_embedding_bag")
def _embedding_bag(name: str, a: Arguments) -> Translation | None:
    sums = a["mode"] != _MAXIMUM and a["per_sample_weights"] is None
    return Translation("EmbeddingBag", (a["weight"], a["indices"], a["offsets"])) if sums else None


@translates("scaled_dot_product_attention")
def _attention(name: str, a: Arguments) -> Translation:
    operands = a["query"], a["key"], a["value"], a["attn_mask"]
    return Translation("Attention", operands, {"dropout": a["dropout_p"] > 0, "is_causal": a["is_causal"]})


@translates("lstm", "gru", "rnn_tanh", "rnn_relu")
def _recurrent(name: str, a: Arguments) -> Translation:
    states = a["hx"] if name == "lstm" else [a["hx"]]
    attributes = {
        "cell": name[:4].strip("_").upper(),
        "layers": a["num_layers"],
        "batch_first": a.get("batch_first", 0),
    }
    return Translation("Recurrent", (a["input" if "input" in a else "data"], *states, *a["params"]), attributes)


@translates("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
def _fused_cell(name: str, a: Arguments) -> Translation:
    return Translation("FusedCell", tuple(a.values()))
