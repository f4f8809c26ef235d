"""From a graph and a scenario to a simulation."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

from calc.devices import Card
from calc.devices.convolution import Convolution
from calc.dtypes import FLOAT_TYPES, DType
from calc.graph.model import Model, SizedGraph, TensorInfo
from calc.layers.kinds import OPAQUE
from calc.layers.naming import last_named
from calc.layers.scopes import name_of, scope_of
from calc.notes import Note
from calc.scenario import Scenario
from calc.simulate.onnxruntime.kernels import MEASURED, OWN_IN_THE_STANDARD_DOMAIN, QUANTISED, UNMEASURED
from calc.simulate.onnxruntime.known_shapes import settle
from calc.simulate.onnxruntime.plan import Plan, make_plan
from calc.simulate.onnxruntime.program import Op
from calc.simulate.onnxruntime.rows import layer_rows, weight_rows
from calc.simulate.onnxruntime.session import Session
from calc.simulate.simulation import Simulation

MOST_PLANS = 4  # kept for each model

_recent_plans: WeakKeyDictionary[Model, dict[Hashable, Plan]] = WeakKeyDictionary()


def only_runs_here(graph: SizedGraph) -> bool:
    """Whether it has ONNX Runtime's own operators or quantised ones, which PyTorch's eager mode lacks."""
    return any(
        node.domain.startswith("com.microsoft") or node.op in QUANTISED or node.op in OWN_IN_THE_STANDARD_DOMAIN
        for node in graph.nodes
    )


def simulate(
    graph: SizedGraph, scenario: Scenario, card: Card | None, workspace: Callable[[Convolution], int]
) -> Simulation:
    plan = _plan(graph, scenario)
    dtype = scenario.float_type

    def info(name: str) -> TensorInfo:
        return _converted(graph.tensors[plan.copy_of.get(name, name)], dtype)

    session = Session(graph, plan, info, workspace)
    return Simulation(
        devices=[session.events()],
        weights=weight_rows(plan, info),
        layers=layer_rows(plan, info),
        convolutions=list(session.convolutions),
        notes=tuple(_notes(graph, scenario, plan)),
    )


def _converted(info: TensorInfo, dtype: DType | None) -> TensorInfo:
    if dtype is None or info.dtype not in FLOAT_TYPES.values():
        return info
    return TensorInfo(info.shape, dtype, info.exact, info.value)


def _plan(graph: SizedGraph, scenario: Scenario) -> Plan:
    """Like a session's, a plan serves every size of the free axes."""
    inputs = tuple(settle(graph.tensors[name].shape, None, graph.declared.get(name)) for name in graph.inputs)
    overrides = frozenset(each for each in scenario.shapes.items() if each[0] not in graph.inputs)
    key = (tuple(graph.nodes), inputs, overrides, scenario.cut, scenario.precision)
    recent = _recent_plans.get(graph.model, {})
    if key in recent:
        return recent[key]
    if dtype := scenario.float_type:
        graph = replace(graph, tensors={name: _converted(info, dtype) for name, info in graph.tensors.items()})
    plan = make_plan(_cut(graph, scenario.cut) if scenario.cut else graph)
    _recent_plans[graph.model] = dict([*recent.items(), (key, plan)][-MOST_PLANS:])  # a new dict: threads share it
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
