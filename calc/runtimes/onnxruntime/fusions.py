"""The default fusions for the CUDA provider, in their order (core/optimizer/graph_transformer_utils.cc)."""

from collections.abc import Callable
from functools import partial
from math import prod

from calc.network.patterns import matches
from calc.runtimes.onnxruntime.program import MOST_ROUNDS, Op, SessionGraph
from calc.runtimes.onnxruntime.splits import join_slices
from calc.runtimes.onnxruntime.transposes import order_of, push_transposes


def _halved(gate: str) -> list[str]:
    """x × gate / 2, in each order that exporters write."""
    return [f"Mul(Mul(x, {gate}), _)", f"Mul(Mul(x, _), {gate})", f"Mul(Mul({gate}, _), x)"]


def _maybe_cast(formula: str) -> str:
    """Half-precision models compute their statistics in fp32."""
    return f"{formula} | Cast({formula})"


def _over_its_root_mean_square(x: str) -> list[str]:
    root = f"Sqrt(Add(ReduceMean(Pow({_maybe_cast(x)}, _), ...), _))"
    return [_maybe_cast(f"Div({x}, {root})"), _maybe_cast(f"Mul({x}, Div(_, {root}))")]


_CENTRED = "Sub(x, ReduceMean(x, ...))"
_CUBIC = ("Mul(Add(x, Mul(Pow(x, _), _)), _)", "Mul(Mul(x, _), Add(Mul(Mul(x, _), x), _))")
EXPRESSIONS = {
    "Gelu": _halved("Add(Erf(Div(x, _)), _)"),
    "LayerNormalization": [f"Add(Mul({each}, SCALE), BIAS)" for each in _over_its_root_mean_square(_CENTRED)],
    "SimplifiedLayerNormalization": [
        f"Mul({each}, SCALE)" for x in ("Cast(x)", "x") for each in _over_its_root_mean_square(x)
    ],
    "FastGelu": [each for cubic in _CUBIC for each in _halved(f"Add(Tanh({cubic}), _)")],
    "QuickGelu": ["Mul(x, Sigmoid(Mul(x, _)))", "Mul(x, Sigmoid(x))"],
}


def _fusable(program: SessionGraph, op: Op, formula: str) -> dict[str, str] | None:
    """The formula's tensors, if `op` computes it and nothing else needs its intermediate results."""
    for found in matches(program, op.outputs[0], formula):
        inner = [name for each in found.layers[1:] for name in each.outputs]
        if all(name not in program.outputs and program.consumers[name].keys() <= set(found.layers) for name in inner):
            return found.tensors
    return None


def _expression(kind: str, program: SessionGraph, op: Op, since_opset: int = 0) -> None:
    for formula in EXPRESSIONS[kind] if program.opset >= since_opset else ():
        if found := _fusable(program, op, formula):
            parameters = [found[word] for word in ("SCALE", "BIAS") if word in found]
            if all(len(program.known[name]) == 1 for name in parameters):
                program.fuse(op, kind, [found["x"], *parameters])
            return


def _into_convolution(program: SessionGraph, op: Op) -> None:
    """BatchNorm, and a constant for each channel added or multiplied, go into the weights."""
    conv = program.sole_producer(op.inputs[0], "Conv")
    if not conv or not all(name in program.constants for name in (*conv.inputs[1:], *op.inputs[1:]) if name):
        return
    weight, constant = program.tensors[conv.inputs[1]].shape, program.tensors[op.inputs[1]].shape
    per_channel = (weight[0], *[1] * (len(weight) - 2))
    if (
        op.kind == "BatchNormalization"
        or constant in (per_channel, (1, *per_channel))
        or (op.kind, constant) == ("Mul", ())
    ):
        x, kernel, *bias = filter(None, conv.inputs)
        if op.kind != "Mul" and not bias:
            bias = [op.inputs[2 if op.kind == "BatchNormalization" else 1]]
        kernel = kernel if op.kind == "Add" else program.rewritten(kernel)
        program.set_inputs(conv, [x, kernel, *map(program.rewritten, bias)])
        program.absorb(conv, op)


def _pad_into_window(program: SessionGraph, op: Op) -> None:
    pad = program.sole_producer(op.inputs[0], "Pad")
    if (
        pad
        and pad.attributes.get("mode", "constant") == "constant"
        and op.attributes.get("auto_pad", "NOTSET") == "NOTSET"
    ):
        pads, fill = program.argument(pad, "pads", 1), program.values(pad.inputs[2]) if any(pad.inputs[2:]) else [0]
        if pads and min(pads) >= 0 and not any([*pads[:2], *pads[len(pads) // 2 :][:2]]) and fill == [0]:
            _skip(program, op, pad)


def _relu_into_clip(program: SessionGraph, op: Op) -> None:
    if relu := program.sole_producer(op.inputs[0], "Relu"):
        _skip(program, op, relu)


def _not_into_where(program: SessionGraph, op: Op) -> None:
    negation = program.producer(op.inputs[0])
    if negation and negation.kind == "Not" and all(each.kind == "Where" for each in program.consumers[op.inputs[0]]):
        _skip(program, op, negation)


def _skip(program: SessionGraph, op: Op, before: Op) -> None:
    """Read past an operator, which goes unless something else needs it."""
    program.set_inputs(op, [before.inputs[0] if name == before.outputs[0] else name for name in op.inputs])
    program.prune(before.outputs)


def _gemm(program: SessionGraph, add: Op) -> None:
    """A product with more than two axes is flattened for it, which takes a static shape."""
    found = _fusable(program, add, "Add(MatMul(x, weight), bias)")
    if not found or not program.tensors[add.outputs[0]].dtype.floating:
        return
    x, weight, bias = found["x"], found["weight"], found["bias"]
    rank, columns = len(program.known[x]), program.known[weight][1:]
    if len(columns) != 1 or None in columns or program.known[bias][-1:] != columns:
        return
    if rank == 2 and len(program.known[bias]) <= 2:
        program.fuse(add, "Gemm", [x, weight, bias])
    elif program.is_static(x) and len(program.known[bias]) == 1:
        rows = prod(program.tensors[x].shape[:-1])
        flat = program.add_tensor(x, (rows, program.known[x][-1]))
        product = program.add_tensor(add.outputs[0], (rows, *columns))
        program.add("Reshape", [x], [flat], add.node, {})
        program.add("Gemm", [flat, weight, bias], [product], add.node, {})
        program.fuse(add, "Reshape", [product])


def _transpose_into_matmul(program: SessionGraph, op: Op) -> None:
    """cuBLAS reads a matrix transposed, and a batch whose first axis has moved behind the others."""

    def source(name: str) -> str:
        transpose = program.producer(name)
        if not transpose or transpose.kind != "Transpose" or len(order := list(order_of(program, transpose))) < 2:
            return name
        last = len(order) - 1
        readable = [[*range(last - 1), last, last - 1]]
        if all(len(program.known[each]) == len(order) for each in op.inputs):
            readable += [[*range(1, last), 0, last], [*range(1, last), last, 0]]
        return transpose.inputs[0] if order in readable else name

    inputs = [source(name) for name in op.inputs]
    if inputs != op.inputs:
        program.fuse(op, "FusedMatMul", inputs)


def _scale_into_matmul(program: SessionGraph, op: Op) -> None:
    def scaled(scale: Op | None) -> str | None:
        if scale and scale.kind in ("Mul", "Div") and program.is_scalar(scale.inputs[1]):
            return scale.inputs[0]
        return scale.inputs[1] if scale and scale.kind == "Mul" and program.is_scalar(scale.inputs[0]) else None

    inputs = [scaled(program.sole_producer(name, "Mul", "Div")) or name for name in op.inputs]
    follower = next(iter(program.consumers[op.outputs[0]])) if program.used_once(op.outputs[0]) else None
    if follower and scaled(follower):
        program.absorb(op, follower)
    elif inputs == op.inputs:
        return
    program.fuse(op, "FusedMatMul", inputs)


def _biased(program: SessionGraph, name: str) -> list[str] | None:
    """The operands of an addition of one value for each feature, if that is all that computes this tensor."""
    add = program.sole_producer(name, "Add")
    for x, bias in (add.inputs, add.inputs[::-1]) if add else ():
        if program.is_static(bias) and len(program.known[bias]) == 1 and program.known[bias] == program.known[x][-1:]:
            return [x, bias]
    return None


def _bias_into_gelu(program: SessionGraph, op: Op) -> None:
    if len(op.inputs) == 1 and op.outputs[0] not in program.outputs and (inputs := _biased(program, op.inputs[0])):
        tanh = op.kind == "FastGelu" or op.attributes.get("approximate") == "tanh"
        program.fuse(op, "FastGelu" if tanh else "BiasGelu", inputs)


def _skip_into_layer_norm(program: SessionGraph, op: Op) -> None:
    add = program.sole_producer(op.inputs[0], "Add")
    if not add:
        return
    a, b = (program.known[name] for name in add.inputs)
    if len(a) == 3 and a == b and None not in a:
        for x, skip in (add.inputs, add.inputs[::-1]):
            if inputs := _biased(program, x):
                program.fuse(op, "SkipLayerNormalization", [inputs[0], skip, *op.inputs[1:], inputs[1]])
                return
        program.fuse(op, "SkipLayerNormalization", [*add.inputs, *op.inputs[1:]])


def _gated(program: SessionGraph, op: Op) -> None:
    found = _fusable(program, op, "Mul(QuickGelu(gate), x)")
    if found and None not in program.known[found["x"]] and program.known[found["x"]] == program.known[found["gate"]]:
        program.fuse(op, "SwiGLU", [found["gate"], found["x"]])


def _bias_into_softmax(program: SessionGraph, op: Op) -> None:
    """The bias must repeat along the leading axes alone, or along the inner ones alone."""
    add = program.sole_producer(op.inputs[0], "Add")
    rank = len(program.known[op.inputs[0]])
    if not add or op.attributes.get("axis", -1) not in (-1, rank - 1):
        return
    for x, bias in (add.inputs, add.inputs[::-1]):
        scores, added = program.known[x], (1,) * (rank - len(program.known[bias])) + program.known[bias]
        equal = [axis is not None and axis == other for axis, other in zip(scores, added, strict=False)]
        if len(scores) == rank > 1 and equal[-1]:
            for split in range(rank):
                outer = set(added[:split]) <= {1} and all(equal[split:])
                if outer or (all(equal[:split]) and set(added[split:-1]) <= {1}):
                    program.fuse(op, "BiasSoftmax", [x, bias])
                    return


def _at(kinds: str, fusion: Callable[[SessionGraph, Op], None]) -> Callable[[SessionGraph], None]:
    """A pass that tries a fusion at each operator in which it could end."""

    def run(program: SessionGraph) -> None:
        for op in program.each(*kinds.split()):
            fusion(program, op)

    return run


BASIC = (
    _at("Where", _not_into_where),
    _at("Clip", _relu_into_clip),
    _at("BatchNormalization Add Mul", _into_convolution),
    _at("Conv MaxPool AveragePool", _pad_into_window),
    _at("Add", _gemm),
    _at("Mul", partial(_expression, "Gelu", since_opset=20)),  # this level writes standard operators only
    _at("Add", partial(_expression, "LayerNormalization", since_opset=17)),
    push_transposes,
)
EXTENDED = (
    _at("Mul", partial(_expression, "Gelu")),
    _at("Add", partial(_expression, "LayerNormalization")),
    _at("Mul", partial(_expression, "SimplifiedLayerNormalization")),
    join_slices,
    _at("MatMul FusedMatMul", _transpose_into_matmul),
    _at("Gelu FastGelu", _bias_into_gelu),
    _at("LayerNormalization", _skip_into_layer_norm),
    _at("Mul", partial(_expression, "FastGelu")),
    _at("Mul", partial(_expression, "QuickGelu")),
    _at("Mul", _gated),
    _at("Softmax", _bias_into_softmax),
    _at("MatMul FusedMatMul", _scale_into_matmul),
)


def fuse(program: SessionGraph) -> None:
    """Each level's passes are repeated until they change nothing, since one fusion makes way for another."""
    for level in (BASIC, EXTENDED):
        for _ in range(MOST_ROUNDS):
            before = list(program.ops)
            for each in level:
                each(program)
            if list(program.ops) == before:
                break
