"""Exporters spell out LayerNorm, GELU, SiLU and others that PyTorch runs as one kernel each."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from calc.network.layers import Layer
from calc.network.patterns import Match, find
from calc.sources.onnx.recovery.export import Export

Condition = Callable[[Export, Match[Layer]], bool]


def _always(network: Export, found: Match[Layer]) -> bool:
    return True


def _over_last_axes(network: Export, found: Match[Layer]) -> bool:
    """A norm over the channels of an image is written by hand, and really runs step by step."""
    mean = found.first("ReduceMean")
    axes = network.graph.tensors[mean.arguments[0]].value if mean.arguments else mean.attributes.get("axes")
    return axes is not None and not {-1, len(network.shape(mean.inputs[0])) - 1}.isdisjoint(axes)


def _with_stored_scale(network: Export, found: Match[Layer]) -> bool:
    scales = (found.tensors[name] for name in ("scale", "bias") if name in found.tensors)
    return all(network.source(tensor) in network.state_dict for tensor in scales)


def _layer_norm(network: Export, found: Match[Layer]) -> bool:
    """From opset 17 PyTorch's exporters have an operator for the kernel, so the formula is the model's own."""
    is_own = network.graph.producer == "pytorch" and network.graph.opset >= 17
    return not is_own and _over_last_axes(network, found) and _with_stored_scale(network, found)


_CENTRED = "Sub(x, ReduceMean(x))"
_NORMALISED = f"Div({_CENTRED}, Sqrt(Add(ReduceMean(Pow({_CENTRED}, _)), _)))"
_INVERSE_DEVIATION = f"Mul(Rsqrt(Add(ReduceMean(Mul({_CENTRED}, {_CENTRED})), _)), scale)"
_GROUPS = "Reshape(InstanceNormalization(Reshape(x), ones, zeros))"

# Longer formulas come first. A cube written with Pow is the tanh GELU of GPT-2's kind, which runs step by step.
_FORMULAS: tuple[tuple[str, str, Condition], ...] = (
    ("Rsqrt", "Reciprocal(Sqrt(x))", _always),
    ("Rsqrt", "Div(_, Sqrt(x))", _always),
    ("LayerNormalization", f"Add(Mul({_NORMALISED}, scale), bias)", _layer_norm),
    ("LayerNormalization", f"Mul({_NORMALISED}, scale)", _layer_norm),
    ("LayerNormalization", _NORMALISED, _layer_norm),
    (
        "LayerNormalization",  # Keras
        f"Add(Mul(x, {_INVERSE_DEVIATION}), Sub(bias, Mul(ReduceMean(x), {_INVERSE_DEVIATION})))",
        _layer_norm,
    ),
    ("GroupNormalization", f"Add(Mul({_GROUPS}, scale), bias)", _with_stored_scale),
    ("GroupNormalization", _GROUPS, _always),
    *(
        ("Gelu", formula.format(f"Add(Erf({scaled}(x, _)), _)"), _always)
        for formula in ("Mul(Mul(x, {}), _)", "Mul(x, Mul({}, _))", "Mul(Mul(x, _), {})")
        for scaled in ("Div", "Mul")
    ),
    ("Gelu", "Mul(_, Mul(x, Add(_, Tanh(Mul(_, Add(x, Mul(_, Mul(x, Mul(x, x)))))))))", _always),
    ("Silu", "Mul(x, Sigmoid(x))", _always),
    ("Mish", "Mul(x, Tanh(Softplus(x)))", _always),
    ("HardSwish", "Mul(x, HardSigmoid(x))", _always),
    ("HardSwish", "Div(Mul(x, Clip(Add(x, _))), _)", _always),  # Paddle
    ("Roll", "Concat(Slice(x), Slice(x))", _always),
)

# Megatron-LM's way to write GELU comes with a backward of its own, so it keeps what the kernel does.
_WITH_OWN_BACKWARD = "Mul(Mul(x, _), Add(Tanh(Mul(Mul(x, _), Add(Mul(Mul(x, _), x), _))), _))"

# Calls of one tensor whose spelling varies with the opset, by the name that the dynamo exporter records.
_RECORDED = {
    "gelu": "Gelu",
    "hardswish": "HardSwish",
    "hardtanh": "Clip",
    "softplus": "Softplus",
    "glu": "Glu",
    "pixel_shuffle": "DepthToSpace",
    "pixel_unshuffle": "SpaceToDepth",
    "im2col": "Unfold",
}


def fuse_kernels(network: Export) -> None:
    _fuse_recorded_calls(network)
    for kind, formula, condition in _FORMULAS:
        found = [each for each in find(network, formula) if _is_one_call(each) and condition(network, each)]
        _fuse(network, kind, found)
    _fuse(network, "Gelu", list(find(network, _WITH_OWN_BACKWARD)))


def _fuse(network: Export, kind: str, matches: list[Match[Layer]]) -> None:
    network.rewrite({found.layers[0]: [_fused(network, kind, found)] for found in matches})


def _is_one_call(found: Match[Layer]) -> bool:
    """Where the exporter recorded several calls, the model's own code spells the formula out."""
    return len({layer.origin.name for layer in found.layers} - {""}) <= 1


def _fused(network: Export, kind: str, found: Match[Layer]) -> Layer:
    scales = (network.source(found.tensors[name]) for name in ("scale", "bias") if name in found.tensors)
    attributes = {"num_groups": network.shape(found.tensors["ones"])[0]} if "ones" in found.tensors else {}
    return replace(found.layers[0], kind=kind, inputs=(found.tensors["x"], *scales), attributes=attributes)


def _fuse_recorded_calls(network: Export) -> None:
    replacements = {}
    for origin, group in groupby(network.layers, lambda layer: layer.origin):
        layers = list(group)
        if origin.function in _RECORDED and len(layers) > 1:
            inside = {layer.output for layer in layers}
            operands = {name for layer in layers for name in layer.inputs if name and name not in inside}
            if len(operands := operands - network.state_dict.keys()) == 1:
                replacements[layers[-1]] = [replace(layers[-1], kind=_RECORDED[origin.function], inputs=(*operands,))]
    network.rewrite(replacements)
