"""What a node's name and metadata tell about the Python that made it."""

import re
from functools import lru_cache

from calc.network.layers import Origin, Statement
from calc.sources.onnx.graph import Node

_QUOTED = re.compile(r"'([^']*)'")
_FX_NODE = re.compile(r"%(\w+) : .*?target=(?:torch\.ops\.)?(?:\w+\.)?(\w+).*?args = \((.*)", re.DOTALL)
_FRAME = re.compile(r'^ *File "(.*), in forward\n *(.*)', re.MULTILINE)
_LONGEST_TRACE = 10_000  # characters: some fifty modules deep


def scope_of(node: Node) -> tuple[str, ...]:
    """The dotted paths of the modules that were running, outermost first."""
    if recorded := node.metadata.get("pkg.torch.onnx.name_scopes"):
        return tuple(path for path in _QUOTED.findall(recorded)[:-1] if path and not path.startswith("_empty_nn"))
    paths: list[str] = []
    parent = ""
    for atom in filter(None, node.name.split("/")[:-1]):
        # The older exporter repeats a container's name in its children's: /layer1/layer1.0/conv1.
        own = atom.removeprefix(f"{parent}.") if parent else atom
        paths.append(f"{paths[-1]}.{own}" if paths else own)
        parent = atom
    return tuple(paths)


def module_of(node: Node) -> str:
    """The innermost module's path; empty where the file doesn't tell."""
    scope = scope_of(node)
    return scope[-1] if scope else ""


def name_of(node: Node) -> str:
    """The layer's. The dynamo exporter's names, such as node_Conv_296, say nothing without their module."""
    module = "" if "/" in node.name else module_of(node)
    return f"{module}/{node.name.removeprefix('node_')}" if module else node.name


def origin_of(node: Node, scope: tuple[str, ...]) -> Origin:
    match = _FX_NODE.match(node.metadata.get("pkg.torch.onnx.fx_node", ""))
    if not match:
        return Origin()
    statements = _statements(node.metadata.get("pkg.torch.onnx.stack_trace", "")[:_LONGEST_TRACE])
    if len(statements) != len(scope) + 1:
        statements = ()
    return Origin(match[1], match[2], tuple(re.findall(r"%(\w+)", match[3])), "torch.float32" in match[3], statements)


@lru_cache(maxsize=1024)
def _statements(trace: str) -> tuple[Statement, ...]:
    return tuple(map(Statement._make, _FRAME.findall(trace)))
