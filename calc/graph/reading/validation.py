"""Check that a graph's structure can run, and put its nodes in an order in which it does."""

from collections.abc import Iterable, Iterator, Mapping

from onnx import FunctionProto, NodeProto

from calc.errors import Error
from calc.graph.limits import DEEPEST_NESTING, MOST_NODES
from calc.graph.program import Step

FunctionKey = tuple[str, str, str]  # domain, name, overload

_BYTES_PER_NODE = 2048


def damaged(fault: str) -> Error:
    return Error(f"{fault} The file is damaged: export or download it again.")


def check_expansion(nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Count before inlining: a few functions that each call the next twice would make billions of nodes."""
    sizes: dict[FunctionKey, int] = {}

    def count(nodes: Iterable[NodeProto], calling: tuple[FunctionKey, ...]) -> int:
        check_depth(len(calling))
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in calling:
                raise damaged(f"The function {node.op_type!r} calls itself, which ONNX forbids.")
            if key in functions and key not in sizes:
                sizes[key] = count(functions[key].node, (*calling, key))
            subgraphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
            if calling:  # every call repeats the node's names and attributes, so a bulky one counts as several
                total += node.ByteSize() // _BYTES_PER_NODE
            total += 1 + sizes.get(key, 0) + sum(count(graph.node, (*calling, ("", "", "."))) for graph in subgraphs)
        return total

    check_count(count(nodes, ()))


def check_count(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise Error(f"The graph has over {MOST_NODES:,} nodes, which is the limit. Export a part of the model.")


def check_depth(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise Error(
            f"Subgraphs and functions nest over {DEEPEST_NESTING} deep, which is the limit. "
            "Export the model without functions."
        )


def in_order(steps: list[Step]) -> list[Step]:
    """The file's own order wherever that works; some converters append nodes after those that read them."""
    if _is_in_order(steps):
        return steps
    pending = {name: step for step in steps for name in step.node.outputs if name}
    ordered: list[Step] = []
    done: set[int] = set()
    for step in steps:
        if id(step) in done:
            continue
        path, on_path = [(step, _reads(step))], {id(step)}
        while path:
            current, reads = path[-1]
            needed = next((pending[name] for name in reads if name in pending), None)
            if needed is None:
                path.pop()
                done.add(id(current))
                ordered.append(current)
                for name in current.node.outputs:
                    pending.pop(name, None)
            elif id(needed) in on_path:
                raise damaged(f"The graph has a cycle: the node {needed.node.name!r} depends on its own output.")
            else:
                on_path.add(id(needed))
                path.append((needed, _reads(needed)))
    return ordered


def _is_in_order(steps: list[Step]) -> bool:
    made_later: set[str] = set()
    for step in reversed(steps):
        made_later.update(step.node.outputs)
        made_later.discard("")
        if not made_later.isdisjoint(_reads(step) if step.bodies else step.node.inputs):
            return False
    return True


def _reads(step: Step) -> Iterator[str]:
    yield from step.node.inputs
    for body in step.bodies.values():
        yield from body.outputs
        for inner in body.steps:
            yield from _reads(inner)
