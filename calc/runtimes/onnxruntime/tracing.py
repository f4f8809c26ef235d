"""From a graph and a scenario to a trace."""

from collections.abc import Iterator
from dataclasses import replace

from calc.core.dtypes import FLOAT_TYPES, DType
from calc.core.errors import Error
from calc.core.notes import Note
from calc.network.layers import OPAQUE
from calc.network.model import Model
from calc.network.naming import last_named
from calc.network.shapes import Shapes, TensorInfo
from calc.runtimes.onnxruntime.kernels import MEASURED, OWN_IN_THE_STANDARD_DOMAIN, QUANTISED, UNMEASURED
from calc.runtimes.onnxruntime.known_shapes import settle
from calc.runtimes.onnxruntime.plan import Plan, make_plan
from calc.runtimes.onnxruntime.program import Op
from calc.runtimes.onnxruntime.rows import layer_rows, weight_rows
from calc.runtimes.onnxruntime.session import Session
from calc.scenario import Scenario
from calc.sources.onnx.graph import SizedGraph
from calc.sources.onnx.model import OnnxModel
from calc.sources.onnx.recovery.scopes import name_of, scope_of
from calc.sources.perceptron import Perceptron
from calc.traces.trace import Trace


def only_runs_here(shapes: Shapes) -> bool:
    """Whether it has ONNX Runtime's own operators or quantised ones, which PyTorch's eager mode lacks."""
    return isinstance(shapes, SizedGraph) and any(
        node.domain.startswith("com.microsoft") or node.op in QUANTISED or node.op in OWN_IN_THE_STANDARD_DOMAIN
        for node in shapes.nodes
    )


def trace(model: Model, scenario: Scenario) -> Trace:
    """It runs the file's own graph, not the layers that were recovered from it."""
    file = model.exported if isinstance(model, Perceptron) else model
    if not isinstance(file, OnnxModel):
        raise Error(f"ONNX Runtime runs exported graphs, and {model.name} is not one. Choose the pytorch allocator.")
    graph, dtype = file.shapes(scenario), scenario.float_type
    plan = _plan(file, graph, scenario)

    def info(name: str) -> TensorInfo:
        return _converted(graph.tensors[plan.copy_of.get(name, name)], dtype)

    session = Session(graph, plan, info)
    weights, layers = weight_rows(plan, info), layer_rows(plan, info)
    notes = tuple(_notes(graph, scenario, plan))
    # After the first run all activations are in one block, which says nothing of any layer.
    return Trace([session.trace()], session.layer_names, weights.copy, layers.copy, notes, step_shown=1)


def _converted(info: TensorInfo, dtype: DType | None) -> TensorInfo:
    if dtype is None or info.dtype not in FLOAT_TYPES.values():
        return info
    return TensorInfo(info.shape, dtype, info.exact, info.value)


def _plan(model: Model, graph: SizedGraph, scenario: Scenario) -> Plan:
    """Like a session's, a plan serves every size of the free axes."""

    def make() -> Plan:
        converted = graph
        if dtype := scenario.float_type:
            converted = replace(graph, tensors={name: _converted(info, dtype) for name, info in graph.tensors.items()})
        return make_plan(_cut(converted, scenario.cut) if scenario.cut else converted)

    inputs = tuple(settle(graph.tensors[name].shape, None, graph.declared(name).axes) for name in graph.inputs)
    overrides = frozenset(each for each in scenario.shapes.items() if each[0] not in graph.inputs)
    plan: Plan = model.simulated.get((Plan, graph.branches, inputs, overrides, scenario.cut, scenario.precision), make)
    return plan


def _cut(graph: SizedGraph, name: str) -> SizedGraph:
    last = last_named([(name_of(node), scope_of(node), node.outputs) for node in graph.nodes], name, "cut")
    return replace(graph, nodes=graph.nodes[: last + 1], outputs=tuple(filter(None, graph.nodes[last].outputs)))


def _notes(graph: SizedGraph, scenario: Scenario, plan: Plan) -> Iterator[Note]:
    yield Note("Simulated as ONNX Runtime's CUDA provider runs it by default, with inputs and outputs on the host.")
    if scenario.precision:
        yield Note(f"Every floating-point tensor is taken as converted to {scenario.precision}.", setting="precision")
    if on_cpu := sorted({step.op.node.op for step in plan.steps if step.op.lacks_kernel}):
        yield Note(f"The CUDA provider has no kernel for {', '.join(on_cpu)}: they and their weights stay on the CPU.")
    if unmeasured := {step.op.node.op for step in plan.steps if _is_unmeasured(step.op)}:
        yield Note(f"What ONNX Runtime needs inside {', '.join(sorted(unmeasured))} is a guess.", guess=True)
    if graph.cache_inputs:
        yield Note("The cache that goes in and the one that comes out are both held. I/O binding can make them one.")


def _is_unmeasured(op: Op) -> bool:
    foreign = bool(op.node.domain) and op.node.op not in MEASURED
    return not op.on_host and (foreign or op.kind in UNMEASURED or op.kind.startswith(OPAQUE))
