"""Slices that take a tensor apart become one Split, which writes them all at once (core/optimizer/gather_fusion.cc)."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from calc.runtimes.onnxruntime.program import Op, SessionGraph


class Piece(NamedTuple):
    start: int
    end: int
    op: Op


def join_slices(program: SessionGraph) -> None:
    for source in dict.fromkeys(op.inputs[0] for op in program.each("Slice", "Gather")):
        by_axis = defaultdict(list)
        for op in program.consumers[source]:
            if op.inputs[0] == source and (found := _piece(program, op)):
                by_axis[found[0]].append(found[1])
        for axis, pieces in by_axis.items():
            pieces.sort(key=lambda piece: piece.start)
            whole = (pieces[0].start, pieces[-1].end) == (0, program.known[source][axis])
            if whole and len(pieces) > 1 and all(left.end == right.start for left, right in pairwise(pieces)):
                _split(program, source, axis, [piece.op for piece in pieces])


def _piece(program: SessionGraph, op: Op) -> tuple[int, Piece] | None:
    """The axis and the stretch of it that an operator takes, where all that is static."""
    if op.kind == "Gather":
        starts, axes = program.values(op.inputs[1]), [op.attributes.get("axis", 0)]
        ends = [start + 1 or 2**63 for start in starts or ()]
    elif op.kind == "Slice" and len(op.inputs) > 3 and program.argument(op, "steps", 4) in ([], [1]):
        starts, ends = (program.values(name) or [] for name in op.inputs[1:3])
        axes = program.argument(op, "axes", 3) or []
    else:
        return None
    known = program.known[op.inputs[0]]
    if not starts or not len(starts) == len(ends) == len(axes) == 1 or not -len(known) <= axes[0] < len(known):
        return None
    if not isinstance(extent := known[axes[0]], int):
        return None
    start, end, _ = slice(int(starts[0]), int(ends[0])).indices(extent)
    return axes[0] % len(known), Piece(start, end, op)


def _split(program: SessionGraph, source: str, axis: int, ops: list[Op]) -> None:
    parts = []
    for op in ops:
        program.remove(op)
        name, known = op.outputs[0], program.known[op.outputs[0]]
        if len(known) < len(program.known[source]):
            name = program.add_tensor(name, (*known[:axis], 1, *known[axis:]))
            program.add("Squeeze", [name], op.outputs, op.node, {})
        parts.append(name)
    program.add("Split", [source], parts, ops[0].node, {})
