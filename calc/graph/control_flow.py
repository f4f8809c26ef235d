"""If, Loop and Scan: lay out what runs as plain nodes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calc.dtypes import BOOL, INT64
from calc.graph.failures import Guess, Stuck
from calc.graph.guessing import ASSUMED_LENGTH
from calc.graph.inference import check_possible
from calc.graph.limits import MOST_ITEMS
from calc.graph.model import Node, TensorInfo, Weight
from calc.graph.program import Body, Step
from calc.graph.rules import Mismatch, Unknown
from calc.graph.rules.call import axis_in
from calc.graph.rules.sequences import sequence_of

if TYPE_CHECKING:
    from calc.graph.walk import Walk


def run(walk: "Walk", step: Step) -> bool:
    """False for an operator with subgraphs that is none of the three, such as BeamSearch."""
    handler = {"If": _if, "Loop": _loop, "Scan": _scan}.get(step.node.op)
    if handler is None or step.node.domain or (handler is _scan and step.operation.opset < 9):
        return False
    try:
        handler(walk, step)
    except (Mismatch, Unknown) as trouble:
        raise walk.stuck(step.node, trouble) from None
    except (LookupError, TypeError, ValueError):
        raise walk.stuck(step.node, "has a subgraph that doesn't match its inputs and outputs") from None
    return True


class _Trial(NamedTuple):
    """What a branch added to a walk."""

    taken: bool
    body: Body
    added: list[list[object]]
    tensors: dict[str, TensorInfo]


def _if(walk: "Walk", step: Step) -> None:
    node = step.node
    condition = walk.tensors[node.inputs[0]]
    bodies = {True: step.bodies["then_branch"], False: step.bodies["else_branch"]}
    if condition.value is not None and condition.exact:
        taken = bool(condition.value.item())
        walk.branches.append(taken)
        walk.run(bodies[taken])
        results = [walk.tensors[name] for name in bodies[taken].outputs]
    else:
        taken, results = _either_branch(walk, node, bodies, condition)
    for position, (inner, outer) in enumerate(zip(bodies[taken].outputs, node.outputs, strict=True)):
        if outer:
            walk.nodes.append(_link(node, f"output_{position}", "Identity", (inner,), outer))
    walk.assign(node, results)


def _either_branch(
    walk: "Walk", node: Node, bodies: dict[bool, Body], condition: TensorInfo
) -> tuple[bool, list[TensorInfo]]:
    """Of the branches that can run at these sizes, keep the one that makes the most bytes."""
    trials, failure = [], None
    for taken, body in bodies.items():
        try:
            trials.append(_tried(walk, taken, body))
        except Stuck as stuck:
            failure = failure or stuck
    if failure and not trials:
        raise failure
    if condition.value is not None:  # it follows from an assumed size
        chosen = max(trials, key=lambda trial: trial.taken == bool(np.all(condition.value)))
    else:
        chosen = max(trials, key=lambda trial: sum(tensor.bytes for tensor in trial.tensors.values()))
    walk.branches.append(chosen.taken)
    walk.tensors.update(chosen.tensors)
    for record, added in zip(walk.records, chosen.added, strict=True):
        record.extend(added)
    if len(trials) > 1 and condition.value is None:
        walk.guesses.append(
            Guess(node, "branches on the data; the branch that needs more memory is taken", sized=False)
        )
    results = []
    for position in range(len(node.outputs)):
        names = [(trial, trial.body.outputs[position]) for trial in (chosen, *trials)]
        first, *others = [trial.tensors.get(name) or walk.tensors[name] for trial, name in names]
        agreed = all(other.exact and other.shape == first.shape for other in others)
        results.append(first if len(trials) == 1 else replace(first, exact=agreed, value=None, largest=None))
    return chosen.taken, results


def _tried(walk: "Walk", taken: bool, body: Body) -> _Trial:
    """Run a body, and take back out of the walk all that it added."""
    marks, known = [len(record) for record in walk.records], len(walk.tensors)
    try:
        walk.run(body)
    finally:
        added = [record[mark:] for record, mark in zip(walk.records, marks, strict=True)]
        for record, mark in zip(walk.records, marks, strict=True):
            del record[mark:]
        tensors = dict(walk.tensors.popitem() for _ in range(len(walk.tensors) - known))
    return _Trial(taken, body, added, tensors)


def _loop(walk: "Walk", step: Step) -> None:
    node, body = step.node, step.bodies["body"]
    limit, condition = (walk.tensors.get(name) for name in node.inputs[:2])
    turn, going, *carried = body.inputs
    # A body that reads the turn's number may have other shapes in each turn.
    _constant(walk, turn, TensorInfo((), INT64, value=np.array(0)))
    _constant(walk, going, TensorInfo((), BOOL, value=np.array(True)))
    before = _carry(walk, node, node.inputs[2:], carried)
    sized_by_turn = _shapes_read(body, turn)
    walk.run(body)
    goes_on, *after = (walk.tensors[name] for name in body.outputs)

    counted = limit is not None and limit.value is not None and int(limit.value.item()) < 2**31 - 1
    turns = max(0, int(limit.value.item())) if counted and limit and limit.value is not None else ASSUMED_LENGTH
    endless = condition is None or (
        _is_true(condition) and _is_true(goes_on) and not _reads(body, turn, body.outputs[0])
    )
    certain = counted and endless and bool(limit and limit.exact)
    steady = not sized_by_turn and all(first.shape == last.shape for first, last in zip(before, after, strict=False))
    finals = [_after_turns(first, last, turns, steady) for first, last in zip(before, after, strict=False)]
    stacked = [_stacked(each, 0, turns, steady and certain) for each in after[len(before) :]]
    if not all(each.exact for each in finals + stacked):
        walk.guesses.append(Guess(node, f"is taken to run {turns:,} times, each like the first"))
    _close(walk, node, body, finals + stacked)


def _scan(walk: "Walk", step: Step) -> None:
    node, body = step.node, step.bodies["body"]
    states = len(node.inputs) - node.attributes["num_scan_inputs"]
    before = _carry(walk, node, node.inputs[:states], body.inputs[:states])
    turn = f"{node.name}/turn"
    _constant(walk, turn, TensorInfo((), INT64, value=np.array(0)))
    turns, exact = 0, True
    for position, (outer, inner) in enumerate(zip(node.inputs[states:], body.inputs[states:], strict=True)):
        whole = walk.tensors[outer]
        axis = axis_in(len(whole.shape), _listed(node, "scan_input_axes", position))
        turns, exact = whole.shape[axis], exact and whole.exact
        walk.tensors[inner] = TensorInfo(whole.shape[:axis] + whole.shape[axis + 1 :], whole.dtype, whole.exact)
        walk.nodes.append(_link(node, f"slice_{position}", "Gather", (outer, turn), inner, axis=axis))
    walk.run(body)
    after = [walk.tensors[name] for name in body.outputs]
    finals = [
        _after_turns(first, last, 1, first.shape == last.shape) for first, last in zip(before, after, strict=False)
    ]
    stacked = [
        _stacked(each, _listed(node, "scan_output_axes", position), turns, exact)
        for position, each in enumerate(after[states:])
    ]
    _close(walk, node, body, finals + stacked)


def _listed(node: Node, attribute: str, position: int) -> int:
    return int(node.attributes[attribute][position]) if attribute in node.attributes else 0


def _link(node: Node, suffix: str, op: str, inputs: tuple[str, ...], output: str, **attributes: int) -> Node:
    return Node(f"{node.name}/{suffix}", op, "", inputs, (output,), attributes, node.metadata)


def _constant(walk: "Walk", name: str, info: TensorInfo) -> None:
    walk.tensors[name] = info
    walk.weights.append({name: Weight(name, info.shape, info.dtype, source="constant")})


def _carry(walk: "Walk", node: Node, outer: Sequence[str], inner: Sequence[str]) -> list[TensorInfo]:
    """Hand the initial values to the body. What they hold changes from turn to turn."""
    for position, (source, name) in enumerate(zip(outer, inner, strict=True)):
        walk.tensors[name] = replace(walk.tensors[source], value=None, largest=None)
        walk.nodes.append(_link(node, f"input_{position}", "Identity", (source,), name))
    return [walk.tensors[name] for name in inner]


def _close(walk: "Walk", node: Node, body: Body, outputs: list[TensorInfo]) -> None:
    """The node itself reads the body's results, which keeps them alive."""
    for output in outputs:
        check_possible(output)
    walk.nodes.append(replace(node, inputs=node.inputs + body.outputs))
    walk.assign(node, outputs)


def _is_true(tensor: TensorInfo) -> bool:
    return tensor.exact and tensor.value is not None and bool(tensor.value.all())


def _following(body: Body, source: str) -> set[str]:
    """The tensors whose values may be computed from that of `source`. A lookup with it gives data, not sizes."""
    following = {source}
    for inner in body.nested():
        for node, _, bodies in inner.steps:
            looks_up = node.op == "Gather" and node.inputs[0] not in inner.stored and node.inputs[0] not in following
            if bodies or (not looks_up and not following.isdisjoint(node.inputs)):
                following.update(node.outputs)
    return following


def _reads(body: Body, source: str, name: str) -> bool:
    return name in _following(body, source)


def _shapes_read(body: Body, source: str) -> bool:
    following = _following(body, source)
    sizing = (
        "ConstantOfShape",
        "Expand",
        "If",
        "Loop",
        "Pad",
        "Range",
        "Reshape",
        "SequenceAt",
        "Slice",
        "Tile",
        "TopK",
    )
    nodes = (step.node for inner in body.nested() for step in inner.steps)
    return any(
        node.op in sizing and not following.isdisjoint(node.inputs[-4:][len(node.inputs) > 1 :]) for node in nodes
    )


def _after_turns(first: TensorInfo, last: TensorInfo, turns: int, steady: bool) -> TensorInfo:
    """What is carried grows in every turn as it did in the first."""
    if first.items is not None and last.items is not None:
        added = last.items[len(first.items) :]
        room = (MOST_ITEMS - len(first.items)) // max(1, len(added))
        return replace(sequence_of(first.items + added * min(turns, room), last.dtype), exact=steady and last.exact)
    shape = last.shape
    if len(first.shape) == len(shape) and prod(shape) > prod(first.shape):
        shape = tuple(max(end, start + (end - start) * turns) for start, end in zip(first.shape, shape, strict=True))
    return TensorInfo(shape, last.dtype, steady and last.exact)


def _stacked(each: TensorInfo, axis: int, turns: int, exact: bool) -> TensorInfo:
    axis = axis_in(len(each.shape) + 1, axis)
    return TensorInfo((*each.shape[:axis], turns, *each.shape[axis:]), each.dtype, exact and each.exact)
