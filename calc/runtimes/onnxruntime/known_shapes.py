"""How much of each shape ONNX's inference tells ONNX Runtime, which reuses a buffer only for a provably equal shape.

The true shapes are at hand, so a rule says only which axes are static, which keep a name, and which are lost.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

from calc.core.dtypes import Shape
from calc.network.registry import Registry
from calc.runtimes.onnxruntime.program import Axis, Known, Op, SessionGraph
from calc.sources.onnx.reading.value_info import UNNAMED

STATIC = 0  # from a rule, any number stands for the true extent
Rule = Callable[[SessionGraph, Op, Shape], Sequence[Axis] | None]
RULES = Registry[Rule]()
rule = RULES.register


def infer(program: SessionGraph, op: Op, name: str, declared: Known | None) -> Known:
    """What is known of one output, given what is known of the inputs and what the file declares."""
    info = program.tensors[name]
    found = RULES.get(op.kind, _static_or_lost)(program, op, info.shape) if info.exact else None
    return settle(info.shape, found, declared)


def settle(shape: Shape, found: Sequence[Axis] | None, declared: Known | None) -> Known:
    lost = (None,) * len(shape)
    found, stated = (axes if axes is not None and len(axes) == len(shape) else lost for axes in (found, declared))
    return tuple(
        extent if isinstance(axis, int) or (isinstance(given, int) and given >= 0) else _name(given) or axis
        for extent, axis, given in zip(shape, found, stated, strict=True)
    )


def _name(axis: Axis) -> str | None:
    return axis if isinstance(axis, str) and axis != UNNAMED else None


def _derived(axes: Iterable[Axis]) -> Axis:
    """Arithmetic on axes keeps numbers and loses names."""
    return STATIC if all(isinstance(axis, int) for axis in axes) else None


def _first(program: SessionGraph, op: Op) -> Known:
    return program.known[op.inputs[0]]


def _static_or_lost(program: SessionGraph, op: Op, shape: Shape) -> Sequence[Axis] | None:
    inputs = [name for name in op.inputs if name]
    if inputs and program.tensors[inputs[0]].shape == shape and op.kind not in _SIZED_BY_VALUES:
        return program.known[inputs[0]]
    sized_by = inputs[_SIZED_BY_VALUES.get(op.kind, len(inputs)) :]
    return (
        shape if all(map(program.is_static, inputs)) and all(name in program.constants for name in sized_by) else None
    )


# The first input whose values, not its shape, decide the output's shape
_SIZED_BY_VALUES = {"Range": 0, "ConstantOfShape": 0, "TopK": 1, "OneHot": 1, "NonZero": 0, "AffineGrid": 1}


@rule("Shape", "Size")
def _always_static(program: SessionGraph, op: Op, shape: Shape) -> Shape:
    return shape


def _broadcast(shapes: Iterable[Sequence[Axis]]) -> list[Axis]:
    result: list[Axis] = []
    for axes in zip_longest(*map(reversed, shapes), fillvalue=1):
        others = set(axes) - {1}
        static = not others or any(isinstance(axis, int) for axis in others)
        result.append(STATIC if static else others.pop() if len(others) == 1 else None)
    return result[::-1]


@rule(
    "Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "And", "Or", "Xor", "Equal", "Less",
    "Greater", "LessOrEqual", "GreaterOrEqual",
)  # fmt: skip
def _elementwise(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    return _broadcast(program.known[name] for name in op.inputs)


@rule("Expand")
def _expand(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    return _broadcast([_first(program, op), program.values(op.inputs[1]) or [None] * len(shape)])


@rule(
    "Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv", "MaxPool", "AveragePool", "LpPool",
    "DepthToSpace", "SpaceToDepth",
)  # fmt: skip
def _windowed(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    x = _first(program, op)
    channels = STATIC if "Conv" in op.kind else _derived(x[1:2])
    return [*x[:1], channels, *(_derived([axis]) for axis in x[2:])]


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    return [*_first(program, op)[:2], *shape[2:]]


@rule("MatMul", "MatMulInteger", "FusedMatMul", "Gemm")
def _matmul(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    a, b = (program.known[name] for name in op.inputs[:2])
    rows = a[-1:] if op.attributes.get("transA") else a[-2:-1]
    columns = b[-2:-1] if op.attributes.get("transB") else b[-1:] if len(b) > 1 else ()
    return [*_broadcast([a[:-2], b[:-2]]), *rows, *columns]


@rule(
    "MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "Attention", "QAttention",
    "GroupQueryAttention",
)  # fmt: skip
def _new_last_axis(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    return [*_first(program, op)[:-1], STATIC]


@rule("EmbedLayerNormalization")
def _embedding(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    return [*_first(program, op), STATIC]


@rule("Transpose")
def _transpose(program: SessionGraph, op: Op, shape: Shape) -> Sequence[Axis] | None:
    x = _first(program, op)
    order = op.attributes.get("perm", range(len(x))[::-1])
    return [x[axis] for axis in order] if sorted(order) == list(range(len(x))) else None


@rule("Gather", "GatherBlockQuantized")
def _gather(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    x = _first(program, op)
    axis = op.attributes.get("axis", 0) % max(len(x), 1)
    return [*x[:axis], *program.known[op.inputs[1]], *x[axis + 1 :]]


@rule("GatherElements")
def _like_indices(program: SessionGraph, op: Op, shape: Shape) -> Known:
    return program.known[op.inputs[1]]


@rule("Concat")
def _concat(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    joined = op.attributes.get("axis", 0) % max(len(shape), 1)
    by_axis = zip(*(program.known[name] for name in op.inputs), strict=False)
    return [_derived(axes) if position == joined else _best_known(axes) for position, axes in enumerate(by_axis)]


def _best_known(axes: Sequence[Axis]) -> Axis:
    return STATIC if any(isinstance(axis, int) for axis in axes) else next(filter(None, axes), None)


def _changed(x: Known, positions: Iterable[int], change: Callable[[Axis], Axis]) -> list[Axis]:
    changed = {position % len(x) for position in positions} if x else set()
    return [change(axis) if position in changed else axis for position, axis in enumerate(x)]


@rule("Split")
def _split(program: SessionGraph, op: Op, shape: Shape) -> list[Axis] | None:
    if program.argument(op, "split", 1) is None:
        return None
    return _changed(_first(program, op), [op.attributes.get("axis", 0)], lambda axis: _derived([axis]))


@rule("Slice")
def _slice(program: SessionGraph, op: Op, shape: Shape) -> list[Axis] | None:
    starts, ends, axes, steps = (
        program.argument(op, name, position) for position, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if starts is None or ends is None or axes is None or steps is None:
        return None
    return _changed(_first(program, op), axes or range(len(starts)), lambda axis: _derived([axis]))


@rule("Pad")
def _pad(program: SessionGraph, op: Op, shape: Shape) -> list[Axis] | None:
    pads = program.argument(op, "pads", 1)
    if pads is None or len(pads) != 2 * len(shape):
        return None
    padded = [position for position in range(len(shape)) if pads[position] + pads[position + len(shape)]]
    return _changed(_first(program, op), padded, lambda axis: _derived([axis]))


@rule("Resize", "Upsample", "Tile")
def _scaled(program: SessionGraph, op: Op, shape: Shape) -> Sequence[Axis] | None:
    arguments = [name for name in op.inputs[1:] if name]
    if not all(name in program.constants for name in arguments):
        return None
    return shape if len(op.inputs) == 4 and op.inputs[3] else [_derived([axis]) for axis in _first(program, op)]


@rule(
    "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare",
    "ReduceLogSumExp",
)  # fmt: skip
def _reduce(program: SessionGraph, op: Op, shape: Shape) -> Sequence[Axis] | None:
    x, axes = _first(program, op), program.argument(op, "axes", 1)
    if not axes:
        return None if axes is None else shape
    return _changed(x, axes, lambda _: STATIC) if len(shape) == len(x) else _without(x, axes)


@rule("Squeeze")
def _squeeze(program: SessionGraph, op: Op, shape: Shape) -> Sequence[Axis] | None:
    axes = program.argument(op, "axes", 1)
    return _without(_first(program, op), axes) if axes else shape if program.is_static(op.inputs[0]) else None


def _without(x: Known, positions: Sequence[int]) -> list[Axis]:
    return [axis for position, axis in enumerate(x) if position not in positions and position - len(x) not in positions]


@rule("Unsqueeze")
def _unsqueeze(program: SessionGraph, op: Op, shape: Shape) -> list[Axis] | None:
    result = list(_first(program, op))
    for position in sorted(axis % len(shape) for axis in program.argument(op, "axes", 1) or () if shape):
        result.insert(position, STATIC)
    return result


@rule("Flatten")
def _flatten(program: SessionGraph, op: Op, shape: Shape) -> list[Axis]:
    x, axis = _first(program, op), op.attributes.get("axis", 1)
    return [part[0] if len(part) == 1 else _derived(part) for part in (x[:axis], x[axis:])]


@rule("Reshape")
def _reshape(program: SessionGraph, op: Op, shape: Shape) -> list[Axis] | None:
    x, target = _first(program, op), program.argument(op, "shape", 1)
    if target is None:
        return None
    copied = {position for position, extent in enumerate(target[: len(x)]) if extent == 0}
    rest = _derived(axis for position, axis in enumerate(x) if position not in copied)
    return [
        x[position] if position in copied else rest if extent == -1 else STATIC
        for position, extent in enumerate(target)
    ]
