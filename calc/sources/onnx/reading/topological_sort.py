"""Put a graph's nodes in an order in which each follows those that it reads."""

from collections.abc import Iterator

from calc.sources.onnx.program import BoundNode
from calc.sources.onnx.reading.validation import damaged


def topologically_sorted(steps: list[BoundNode]) -> list[BoundNode]:
    """The file's own order wherever that works; some converters append nodes after those that read them."""
    if _is_sorted(steps):
        return steps
    pending = {name: step for step in steps for name in step.node.outputs if name}
    ordered: dict[int, BoundNode] = {}  # by identity
    for step in steps:
        if id(step) in ordered:
            continue
        path, on_path = [(step, _reads(step))], {id(step)}
        while path:
            current, reads = path[-1]
            needed = next((pending[name] for name in reads if name in pending), None)
            if needed is None:
                path.pop()
                ordered[id(current)] = current
                for name in current.node.outputs:
                    pending.pop(name, None)
            elif id(needed) in on_path:
                raise damaged(f"The graph has a cycle: the node {needed.node.name!r} depends on its own output.")
            else:
                on_path.add(id(needed))
                path.append((needed, _reads(needed)))
    return [*ordered.values()]


def _is_sorted(steps: list[BoundNode]) -> bool:
    made_later: set[str] = set()
    for step in reversed(steps):
        made_later.update(step.node.outputs)
        made_later.discard("")
        if not made_later.isdisjoint(_reads(step) if step.bodies else step.node.inputs):
            return False
    return True


def _reads(step: BoundNode) -> Iterator[str]:
    yield from step.node.inputs
    for body in step.bodies.values():
        yield from body.outputs
        for inner in body.steps:
            yield from _reads(inner)
