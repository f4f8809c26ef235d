"""If: lay out the branch that runs as plain nodes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from calc.network.shapes import TensorInfo
from calc.sources.onnx.failures import Guess, Stuck
from calc.sources.onnx.graph import Node
from calc.sources.onnx.program import Body, BoundNode, link
from calc.sources.onnx.shapes.rules.call import Mismatch
from calc.sources.onnx.shapes.subgraphs import only_element, subgraph
from calc.sources.onnx.shapes.walk_state import WalkState


class _Trial(NamedTuple):
    """What a branch added to a walk."""

    taken: bool
    records: list[list[Any]]
    tensors: dict[str, TensorInfo]
    results: list[TensorInfo]


def run_if(walk: WalkState, step: BoundNode) -> None:
    node = step.node
    if not any(node.inputs[:1]):
        raise Mismatch("lacks its condition")
    condition = walk.tensors[node.inputs[0]]
    bodies = {
        True: subgraph(step, "then_branch", inputs=0, outputs=len(node.outputs)),
        False: subgraph(step, "else_branch", inputs=0, outputs=len(node.outputs)),
    }
    if condition.value is not None and condition.exact:
        taken = bool(only_element(condition.value, "condition"))
        walk.branches.append(taken)
        results = walk.run(bodies[taken])
    else:
        taken, results = _either(walk, node, bodies, condition)
    for position, (inner, outer) in enumerate(zip(bodies[taken].outputs, node.outputs, strict=True)):
        if outer:
            walk.nodes.append(link(node, f"output_{position}", "Identity", (inner,), outer))
    walk.assign(node, results)


def _either(
    walk: WalkState, node: Node, bodies: Mapping[bool, Body], condition: TensorInfo
) -> tuple[bool, list[TensorInfo]]:
    """Of the branches that can run at these sizes, keep the one that makes the most bytes."""
    trials, failures = [], []
    for taken, body in bodies.items():
        try:
            trials.append(_tried(walk, taken, body))
        except Stuck as stuck:
            failures.append(stuck)
    if not trials:
        raise failures[0]
    if (assumed := condition.value) is not None:  # it follows from an assumed size, and should agree with that
        chosen = max(trials, key=lambda trial: trial.taken == bool(assumed.all()))
    else:
        chosen = max(trials, key=lambda trial: sum(tensor.bytes for tensor in trial.tensors.values()))
    walk.branches.append(chosen.taken)
    walk.tensors.update(chosen.tensors)
    for record, added in zip(walk.records, chosen.records, strict=True):
        record.extend(added)
    if failures:
        return chosen.taken, chosen.results
    if assumed is None:
        walk.guesses.append(
            Guess(node, "branches on the data. The branch that needs more memory is taken", sized=False)
        )
    return chosen.taken, [
        replace(result, exact=one.exact and other.exact and one.shape == other.shape, value=None, largest=None)
        for result, one, other in zip(chosen.results, trials[0].results, trials[1].results, strict=True)
    ]


def _tried(walk: WalkState, taken: bool, body: Body) -> _Trial:
    """Run a body, and take all that it added back out of the walk."""
    marks, known = [len(record) for record in walk.records], len(walk.tensors)
    try:
        results = walk.run(body)
    finally:
        records = [record[mark:] for record, mark in zip(walk.records, marks, strict=True)]
        for record, mark in zip(walk.records, marks, strict=True):
            del record[mark:]
        tensors = dict(walk.tensors.popitem() for _ in range(len(walk.tensors) - known))
    return _Trial(taken, records, tensors, results)
