"""Push transposes down the graph where they then cancel or shrink (core/optimizer/transpose_optimization)."""

from collections.abc import Sequence

from calc.runtimes.onnxruntime.program import Op, SessionGraph

Order = tuple[int, ...]

BROADCASTING = {
    "Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "PRelu", "And", "Or", "Xor",
    "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Concat",
}  # fmt: skip
ON_FIRST_INPUT = {
    "Cast", "Clip", "Abs", "Neg", "Not", "Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sin", "Cos", "Floor", "Ceil",
    "Round", "Sign", "IsNaN", "IsInf", "Relu", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "HardSwish",
    "Tanh", "Softplus", "Softsign", "Split", "Slice", "Pad", "Tile", "Softmax", "LogSoftmax", "ReduceMean",
    "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "Squeeze", "Unsqueeze",
    "QuantizeLinear", "DequantizeLinear", "Gather", "Shape", "Transpose",
}  # fmt: skip


def order_of(program: SessionGraph, transpose: Op) -> Order:
    return tuple(transpose.attributes.get("perm", range(len(program.known[transpose.inputs[0]]))[::-1]))


def push_transposes(program: SessionGraph) -> None:
    if not any(op.kind == "Transpose" for op in program.ops):
        return
    ops = program.in_order()
    leading_to_transpose: set[str] = set()
    for op in reversed(ops):
        if op.kind == "Transpose" or (op.kind != "Shape" and not leading_to_transpose.isdisjoint(op.outputs)):
            leading_to_transpose.update(_movable_inputs(op))
    for op in ops:
        for name in _movable_inputs(op) if op in program.ops else ():
            order = _order_behind(program, name)
            if order and _pays(program, op, order, leading_to_transpose) and _push(program, op, order):
                break


def _movable_inputs(op: Op) -> Sequence[str]:
    return op.inputs if op.kind in BROADCASTING else op.inputs[:1] if op.kind in ON_FIRST_INPUT else ()


def _order_behind(program: SessionGraph, name: str) -> Order | None:
    source = program.producer(name)
    return order_of(program, source) if source and source.kind == "Transpose" else None


def _pays(program: SessionGraph, op: Op, order: Order, leading_to_transpose: set[str]) -> bool:
    """A transpose is priced by how many axes longer than one it moves."""

    def price(name: str) -> int:
        return sum(axis != 1 for axis in program.known[name])

    def change(name: str) -> int:
        if (behind := _order_behind(program, name)) is None:
            return 0 if name in program.constants else price(name)
        goes = name not in program.outputs and all(map(_movable_inputs, program.consumers[name]))
        return -price(name) if behind == order and goes else 0

    cancels_later = op.kind == "Shape" or not leading_to_transpose.isdisjoint(op.outputs)
    after = 0 if cancels_later else max(map(price, op.outputs))
    return op.kind == "Transpose" or sum(map(change, _movable_inputs(op))) + after < 0


def _push(program: SessionGraph, op: Op, order: Order) -> bool:
    movable = list(_movable_inputs(op))
    if op.kind == "Transpose":
        _merge(program, op, order)
        return True
    after = order if op.kind == "Shape" else _order_after(program, op, order)
    if after is None or any(len(program.known[name]) > len(order) for name in movable):
        return False
    moved = [_transposed(program, name, _inverse(order), op) for name in movable]
    program.set_inputs(op, [*moved, *op.inputs[len(moved) :]])
    program.prune(movable)
    op.attributes = {**op.attributes, **_moved_axes(program, op, order)}
    for position, name in enumerate(op.outputs if after != tuple(sorted(after)) else ()):
        known = program.known[name]
        is_shape = op.kind == "Shape"
        early = program.add_tensor(name, known if is_shape else tuple(known[axis] for axis in _inverse(after)))
        op.outputs[position], program.producers[early] = early, op
        program.add("ReorderShape" if is_shape else "Transpose", [early], [name], op.node, {"perm": after})
    return True


def _moved_axes(program: SessionGraph, op: Op, order: Order) -> dict[str, object]:
    if op.kind in ("Gather", "Softmax", "LogSoftmax"):
        return {"axis": order[op.attributes.get("axis", 0 if op.kind == "Gather" else -1) % len(order)]}
    takes_axes = op.kind in ("Slice", "Squeeze") or op.kind.startswith("Reduce")
    axes = program.argument(op, "axes", 3 if op.kind == "Slice" else 1) if takes_axes else None
    return {"axes": [order[axis % len(order)] for axis in axes]} if axes else {}


def _order_after(program: SessionGraph, op: Op, order: Order) -> Order | None:
    """The transpose that is still due after an operator, which may drop or add axes."""
    rank = len(program.known[op.outputs[0]])
    if op.kind == "Gather":
        picks_one = op.inputs[1] in program.constants and not program.known[op.inputs[1]]
        axes: Sequence[int] | None = [op.attributes.get("axis", 0)] if picks_one else None
    elif rank == len(order):
        return order
    else:
        axes = program.argument(op, "axes", 1) if op.kind not in BROADCASTING else None
    if not axes or len(axes) != abs(rank - len(order)):
        return None
    positions = {axis % max(rank, len(order)) for axis in axes}
    if rank < len(order):
        kept = [axis for position, axis in enumerate(order) if position not in positions]
        return tuple(sorted(kept).index(axis) for axis in kept)
    old = [position for position in range(rank) if position not in positions]
    return tuple(position if position in positions else old[order[old.index(position)]] for position in range(rank))


def _merge(program: SessionGraph, op: Op, first: Order) -> None:
    order = tuple(first[axis] for axis in order_of(program, op))
    between = op.inputs
    source = program.producers[between[0]].inputs[0]
    if order == tuple(sorted(order)) and op.outputs[0] not in program.outputs:
        program.redirect(op.outputs[0], source)
        program.remove(op)
    else:
        op.attributes = {"perm": order}
        program.set_inputs(op, [source])
    program.prune(between)


def _transposed(program: SessionGraph, name: str, order: Order, user: Op) -> str:
    """A tensor in another order: by undoing a transpose, by finding one, or by adding one."""
    known = program.known[name]
    if set(known) <= {1}:
        return name
    padded = (1,) * (len(order) - len(known)) + known
    result = tuple(padded[axis] for axis in order)
    if name in program.constants:
        return program.rewritten(name, result)
    if padded != known:
        [name] = program.add("Unsqueeze", [name], [program.add_tensor(name, padded)], user.node, {}).outputs
    if behind := _order_behind(program, name):
        name, order = program.producers[name].inputs[0], tuple(behind[axis] for axis in order)
        if order == tuple(sorted(order)):
            return name
    for other in program.consumers[name]:
        if other.kind == "Transpose" and order_of(program, other) == order:
            return other.outputs[0]
    return program.add("Transpose", [name], [program.add_tensor(name, result)], user.node, {"perm": order}).outputs[0]


def _inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
