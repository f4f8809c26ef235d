"""Refuse a graph that is too large or too deeply nested, or whose functions recurse."""

from collections.abc import Iterable, Mapping

from onnx import FunctionProto, NodeProto

from calc.core.errors import Error
from calc.sources.onnx.limits import DEEPEST_NESTING, MOST_NODES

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
