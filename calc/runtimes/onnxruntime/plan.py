"""What a session decides once, before it sees any input: the order, and which tensors share a buffer."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from calc.runtimes.onnxruntime.fusions import fuse
from calc.runtimes.onnxruntime.kernels import ALIASES, IN_PLACE
from calc.runtimes.onnxruntime.placement import add_copies, place, reads_on_host, writes_on_host
from calc.runtimes.onnxruntime.program import Op, SessionGraph
from calc.runtimes.onnxruntime.simplify import simplify
from calc.sources.onnx.graph import SizedGraph


class PlannedOp(NamedTuple):
    """A buffer goes by the name of the first tensor in it."""

    op: Op
    allocates: list[str]
    frees: list[str]
    fills: list[str]  # the outputs that are neither views nor written over their input


@dataclass(frozen=True)
class Plan:
    weights: Sequence[str]  # on the card, in the order that they are loaded
    inputs: Sequence[str]  # those that are copied to the card
    steps: Sequence[PlannedOp]
    copy_of: Mapping[str, str]  # tensors that are not in the file, and the one whose size each has
    stored: frozenset[str]  # weights and folded constants


def make_plan(graph: SizedGraph) -> Plan:
    program = SessionGraph(graph)
    simplify(program, graph.declared)
    fuse(program)
    place(program)
    add_copies(program)
    read_on_card = dict.fromkeys(
        name for op in program.ops for position, name in enumerate(op.inputs) if not reads_on_host(op, position)
    )

    stored = frozenset({*graph.weights, *program.constants})

    def offset(name: str) -> int:
        """Weights inside the file load in the order of their first use; then those outside it, as they are stored."""
        weight = graph.weights.get(name)
        return -1 if weight is None or weight.external_offset is None else weight.external_offset

    return Plan(
        weights=sorted((name for name in read_on_card if name in stored), key=offset),
        inputs=[name for name in graph.inputs if name in read_on_card],
        steps=_steps(program),
        copy_of=program.copy_of,
        stored=stored,
    )


def _steps(program: SessionGraph) -> list[PlannedOp]:
    """A buffer that is used again stays allocated between its users (core/framework/allocation_planner.cc)."""
    steps = [PlannedOp(op, [], [], []) for op in program.in_order()]
    uses = Counter(name for op in program.ops for name in op.inputs)
    buffer_of: dict[str, str] = {}  # for tensors on the card that the run frees
    remaining: Counter[str] = Counter()
    dead: defaultdict[Hashable, list[str]] = defaultdict(list)
    last_use: dict[str, PlannedOp] = {}

    def likeness(name: str) -> Hashable:
        known = program.known[name]
        return name if None in known else (known, program.tensors[name].dtype.bits)

    def reusable(op: Op, name: str) -> str | None:
        source = op.inputs[0] if op.inputs else ""
        if op.kind in ALIASES:
            return buffer_of.get(source, "")
        in_place = op.kind in IN_PLACE and name == op.outputs[0] and source in buffer_of
        if in_place and remaining[buffer_of[source]] == 1 and likeness(source) == likeness(name):
            return buffer_of[source]
        alike = dead[likeness(name)]
        return alike.pop() if alike and uses[name] and program.known[name] else None

    for step in steps:
        op = step.op
        for name in () if writes_on_host(op) else op.outputs:
            buffer = None if name in program.outputs else reusable(op, name)
            if buffer is None:
                step.allocates.append(buffer := name)
            if buffer and buffer not in map(buffer_of.get, op.inputs):
                step.fills.append(name)
            if buffer and name not in program.outputs:
                buffer_of[name] = buffer
                remaining[buffer] += uses[name] + 1  # its definition counts as a use
        for name in (*op.inputs, *op.outputs):
            if buffer := buffer_of.get(name):
                last_use[buffer] = step
                remaining[buffer] -= 1
                if not remaining[buffer]:
                    dead[likeness(buffer)].append(buffer)
    for buffer, step in last_use.items():
        step.frees.append(buffer)
    return steps
