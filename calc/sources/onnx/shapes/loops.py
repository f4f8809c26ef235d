"""Loop and Scan: lay out one iteration of the body as plain nodes, followed by the node itself."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from calc.core.dtypes import INT64
from calc.network.shapes import TensorInfo
from calc.sources.onnx.failures import Guess
from calc.sources.onnx.graph import Node
from calc.sources.onnx.limits import MOST_ITEMS
from calc.sources.onnx.program import Body, BoundNode, link, scan_iteration
from calc.sources.onnx.shapes.guessing import ASSUMED_LENGTH
from calc.sources.onnx.shapes.inference import check_possible
from calc.sources.onnx.shapes.rules.call import Mismatch, NodeCall, as_int, axis_in
from calc.sources.onnx.shapes.rules.sequences import sequence_of
from calc.sources.onnx.shapes.subgraphs import only_element, subgraph
from calc.sources.onnx.shapes.walk_state import WalkState

_NO_LIMIT = 2**31 - 1  # exporters write this, or more, for a `while`
_FIRST_ITERATION = TensorInfo((), INT64, value=np.array(0, np.int64))


def run_loop(walk: WalkState, step: BoundNode) -> None:
    node = step.node
    if len(node.inputs) < 2:
        raise Mismatch("lacks the inputs for its trip count and its condition")
    body = subgraph(step, "body", inputs=len(node.inputs), outputs=1 + len(node.outputs))
    limit, condition = (walk.tensors.get(name) for name in node.inputs[:2])
    walk.guesser.hint(body.inputs[0], _FIRST_ITERATION)
    start = len(walk.nodes)
    before = _carry(walk, node, node.inputs[2:], body.inputs[2 : len(node.inputs)])
    goes_on, *after = walk.run(body)
    steady = _is_steady(before, after)
    most = max(0, as_int(only_element(limit.value, "trip count"))) if limit and limit.value is not None else _NO_LIMIT
    certain = steady and (limit is None or limit.known)
    if condition is None or (_is_true(condition) and _is_true(goes_on)):
        counted = most if most < _NO_LIMIT else None
    else:
        initial = [walk.tensors[name] for name in node.inputs[2:]]
        counted = walk.trip_counter.count(body, initial, most) if _is_true(condition) else None
    trip_count = counted if counted is not None else most if most < _NO_LIMIT else ASSUMED_LENGTH
    outputs = [_after_loop(first, last, trip_count, steady) for first, last in zip(before, after, strict=False)]
    outputs += [_stacked(each, 0, trip_count, certain and counted is not None) for each in after[len(before) :]]
    _close(walk, node, body, start, len(before), trip_count, outputs)


def run_scan(walk: WalkState, step: BoundNode) -> None:
    node = step.node
    body = subgraph(step, "body", inputs=len(node.inputs), outputs=len(node.outputs))
    call = NodeCall(node, step.operation, [walk.tensors.get(name) for name in node.inputs])
    scanned = call.int_attribute("num_scan_inputs")
    if not 0 < scanned <= len(node.inputs):
        raise Mismatch(f"can't scan {scanned} of its {len(node.inputs)} inputs")
    states = len(node.inputs) - scanned
    start = len(walk.nodes)
    before = _carry(walk, node, node.inputs[:states], body.inputs[:states])
    trip_count, certain = 0, True
    for position, (outer, inner) in enumerate(zip(node.inputs[states:], body.inputs[states:], strict=False)):
        whole = call[states + position]
        axis = axis_in(len(whole.shape), _scan_axis(call, "scan_input_axes", position))
        trip_count, certain = whole.shape[axis], certain and whole.exact
        walk.tensors[inner] = TensorInfo(whole.shape[:axis] + whole.shape[axis + 1 :], whole.dtype, whole.exact)
        walk.nodes.append(link(node, f"slice_{position}", "Gather", (outer, scan_iteration(node)), inner, axis=axis))
    after = walk.run(body)
    steady = _is_steady(before, after)
    outputs = [_after_loop(first, last, trip_count, steady) for first, last in zip(before, after, strict=False)]
    for position, each in enumerate(after[states:]):
        outputs.append(_stacked(each, _scan_axis(call, "scan_output_axes", position), trip_count, steady and certain))
    _close(walk, node, body, start, states, trip_count, outputs)


def _scan_axis(call: NodeCall, attribute: str, position: int) -> int:
    axes = call.ints_attribute(attribute, ())
    if 0 < len(axes) <= position:
        raise Mismatch(f"lists too few axes in its attribute {attribute!r}")
    return axes[position] if axes else 0


def _carry(walk: WalkState, node: Node, outer: Sequence[str], inner: Sequence[str]) -> list[TensorInfo]:
    """Hand the initial tensors to the body. Their values change with each iteration, so those are only hints."""
    if not all(outer) or len(node.outputs) < len(outer):
        raise Mismatch("needs an input and an output for each tensor that it carries")
    for position, (source, name) in enumerate(zip(outer, inner, strict=True)):
        walk.guesser.hint(name, walk.tensors[source])
        walk.tensors[name] = replace(walk.tensors[source], value=None, largest=None)
        walk.nodes.append(link(node, f"input_{position}", "Identity", (source,), name))
    return [walk.tensors[name] for name in inner]


def _close(
    walk: WalkState, node: Node, body: Body, start: int, carried: int, trip_count: int, outputs: list[TensorInfo]
) -> None:
    """The node gains the body's results as inputs, which keeps them alive, and attributes that say what repeats."""
    for output in outputs:
        check_possible(output)
    if not all(output.exact for output in outputs):
        walk.guesses.append(Guess(node, f"is taken to run {trip_count:,} times, each like the first"))
    walk.trip_counts[node.name] = trip_count
    first = 2 * (node.op == "Loop")  # a Loop's body takes the iteration and the condition first
    repeats = {"body_nodes": len(walk.nodes) - start, "carried": body.inputs[first : first + carried]}
    walk.nodes.append(replace(node, inputs=node.inputs + body.outputs, attributes={**node.attributes, **repeats}))
    walk.assign(node, outputs)


def _is_true(tensor: TensorInfo) -> bool:
    return tensor.known and bool(np.all(tensor.value))


def _is_steady(before: Sequence[TensorInfo], after: Sequence[TensorInfo]) -> bool:
    """Whether each iteration hands on the shapes that it was given, so that all iterations are alike."""
    return all(last.exact and last.shape == first.shape for first, last in zip(before, after, strict=False))


def _after_loop(first: TensorInfo, last: TensorInfo, trip_count: int, steady: bool) -> TensorInfo:
    """A loop-carried tensor grows in every iteration as it did in the first."""
    if first.items is not None and last.items is not None:
        added = last.items[len(first.items) :]
        room = (MOST_ITEMS - len(first.items)) // max(1, len(added))
        return replace(sequence_of(first.items + added * min(trip_count, room), last.dtype), exact=steady and not added)
    shape = last.shape
    if len(first.shape) == len(shape) and prod(shape) > prod(first.shape):
        shape = tuple(
            max(end, start + (end - start) * trip_count) for start, end in zip(first.shape, shape, strict=True)
        )
    return TensorInfo(shape, last.dtype, steady)


def _stacked(each: TensorInfo, axis: int, trip_count: int, exact: bool) -> TensorInfo:
    axis = axis_in(len(each.shape) + 1, axis)
    return TensorInfo((*each.shape[:axis], trip_count, *each.shape[axis:]), each.dtype, exact and each.exact)
