"""The first walk over the graph: drop what does nothing, fold constants, and compute each expression once."""

from collections.abc import Callable, Hashable
from math import prod

import numpy

from calc.core.dtypes import INT64
from calc.network.layers import OPAQUE
from calc.network.shapes import TensorInfo
from calc.runtimes.onnxruntime import known_shapes
from calc.runtimes.onnxruntime.kernels import RANDOM
from calc.runtimes.onnxruntime.program import MOST_ROUNDS, Op, SessionGraph
from calc.sources.onnx.graph import Declared

MOST_SHARED_ELEMENTS = 8  # equal constants up to this size become one (core/optimizer/constant_sharing.h)
NEVER_FOLDED = RANDOM | {"DequantizeLinear", "If", "Loop", "Scan"}
NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}

Seen = dict[Hashable, list[str]]  # an expression or a value, and the first tensors that had it


def simplify(program: SessionGraph, declared: Callable[[str], Declared]) -> None:
    for name in program.inputs:
        program.known[name] = known_shapes.settle(program.tensors[name].shape, None, declared(name).axes)
    shared: Seen = {}
    for name in list(program.constants):
        _share(program, name, shared)
    for _ in range(MOST_ROUNDS):
        _walk(program, declared, shared)
        if not sum(_fix_target_shape(program, op) for op in program.each("Reshape")):
            break


def _walk(program: SessionGraph, declared: Callable[[str], Declared], shared: Seen) -> None:
    computed: Seen = {}
    for op in program.in_order():
        for name in op.outputs:
            program.known[name] = known_shapes.infer(program, op, name, declared(name).axes)
        if _is_constant(program, op):
            _fold(program, op, shared)
        elif program.outputs.isdisjoint(op.outputs):
            same = op.inputs[:1] if _does_nothing(program, op) else computed.setdefault(_expression(op), op.outputs)
            if same is not op.outputs:
                for old, new in zip(op.outputs, same, strict=False):
                    program.redirect(old, new)
                program.remove(op)
        elif _does_nothing(program, op) and program.used_once(op.inputs[0]) and op.inputs[0] in program.producers:
            program.absorb(program.producers[op.inputs[0]], op)
    program.prune(list(program.producers))


def _expression(op: Op) -> Hashable:
    if op.kind in RANDOM or op.kind in ("Loop", "Scan", "DequantizeLinear"):
        return op
    return op.kind, tuple(op.inputs), len(op.outputs), repr(op.attributes)


def _share(program: SessionGraph, name: str, seen: Seen) -> None:
    info = program.tensors[name]
    if info.value is not None and info.value.size <= MOST_SHARED_ELEMENTS and name not in program.outputs:
        [first] = seen.setdefault((info.shape, info.dtype, info.value.tobytes()), [name])
        if first != name:
            program.redirect(name, first)


def _is_constant(program: SessionGraph, op: Op) -> bool:
    if op.kind == "Shape":
        return program.is_static(op.inputs[0])
    foldable = op.kind not in NEVER_FOLDED and not op.kind.startswith(OPAQUE)
    return foldable and all(name in program.constants for name in op.inputs if name)


def _fold(program: SessionGraph, op: Op, seen: Seen) -> None:
    needed = op.inputs
    program.remove(op)
    same = needed[:1] if op.kind == "Identity" else seen.setdefault((op.kind, *needed, repr(op.attributes)), op.outputs)
    for position, name in enumerate(op.outputs):
        program.add_constant(name, program.tensors[name])
        if same is op.outputs:
            _share(program, name, seen)
        elif position < len(same):
            program.redirect(name, same[position])


def _does_nothing(program: SessionGraph, op: Op) -> bool:
    if op.kind in ("Identity", "Dropout"):
        return not any(program.consumers[name] for name in op.outputs[1:])
    if op.kind in ("Cast", "CastLike"):
        return program.tensors[op.inputs[0]].dtype == program.tensors[op.outputs[0]].dtype
    if op.kind in NEUTRAL:
        same_rank = len(program.known[op.inputs[0]]) == len(program.known[op.outputs[0]])
        return same_rank and program.values(op.inputs[1]) == [NEUTRAL[op.kind]]
    if op.kind == "Expand":
        x = program.known[op.inputs[0]]
        return op.inputs[1] in program.constants and None not in x and x == program.known[op.outputs[0]]
    if op.kind == "Slice":
        starts, ends, steps = (program.argument(op, *each) for each in (("starts", 1), ("ends", 2), ("steps", 4)))
        return bool(
            starts and ends and steps is not None and {*starts} == {0} and min(ends) >= 2**63 - 1 and {*steps} <= {1}
        )
    return False


def _fix_target_shape(program: SessionGraph, reshape: Op) -> bool:
    """A computed shape becomes a constant where each entry is one, copies its axis, or is the only other (-1)."""
    concat = program.sole_producer(reshape.inputs[-1], "Concat")
    if not concat or len(reshape.inputs) < 2 or reshape.attributes.get("allowzero"):
        return False
    target: list[int] = []
    for part in concat.inputs:
        if (values := program.values(part)) is not None:
            target += values
        elif _copies_axis(program, part, reshape.inputs[0], len(target)):
            target.append(0)
        elif prod(program.tensors[part].shape) == 1 and program.is_static(part):
            target.append(-1)
        else:
            return False
    if target.count(-1) > 1:
        return False
    needed = concat.inputs
    program.remove(concat)
    program.prune(needed)
    program.add_constant(concat.outputs[0], TensorInfo((len(target),), INT64, value=numpy.array(target)))
    return True


def _copies_axis(program: SessionGraph, part: str, data: str, position: int) -> bool:
    """Whether `part` is Unsqueeze(Gather(Shape(x), position)), with that axis of x known to be the data's."""
    chain = []
    for kind in ("Unsqueeze", "Gather", "Shape"):
        op = program.producer(part)
        if not op or op.kind != kind:
            return False
        chain.append(op)
        part = op.inputs[0]
    if program.values(chain[1].inputs[1]) != [position]:
        return False
    axis = program.known[part][position : position + 1]
    return part in (data, _input_of_linear(program, data)) or (
        None not in axis and axis == program.known[data][position : position + 1]
    )


def _input_of_linear(program: SessionGraph, name: str) -> str | None:
    add = program.producer(name)
    matmul = program.producer(add.inputs[0]) if add and add.kind == "Add" else None
    return matmul.inputs[0] if matmul and matmul.kind == "MatMul" else None
