"""From a graph and a scenario to a simulation."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from calc.devices import Card
from calc.devices.convolution import Convolution
from calc.dtypes import BFLOAT16, FLOAT16, FLOAT32
from calc.errors import Error, did_you_mean
from calc.graph.model import Model, Node, SizedGraph, TensorInfo
from calc.layers.scopes import scope_of
from calc.notes import Note
from calc.scenario import Scenario
from calc.simulate.onnxruntime.kernels import MEASURED, OWN_IN_THE_STANDARD_DOMAIN, QUANTISED, UNMEASURED
from calc.simulate.onnxruntime.known_shapes import settle
from calc.simulate.onnxruntime.plan import Plan, make_plan
from calc.simulate.onnxruntime.rows import layer_rows, weight_rows
from calc.simulate.onnxruntime.session import Session
from calc.simulate.simulation import Simulation

PRECISIONS = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}

_last_plans: WeakKeyDictionary[Model, tuple[Hashable, Plan]] = WeakKeyDictionary()


def only_runs_here(graph: SizedGraph) -> bool:
    """Whether it has ONNX Runtime's own operators or quantised ones, which PyTorch's eager mode lacks."""
    return any(
        node.domain.startswith("com.microsoft") or node.op in QUANTISED or node.op in OWN_IN_THE_STANDARD_DOMAIN
        for node in graph.nodes
    )


def simulate(
    graph: SizedGraph, scenario: Scenario, card: Card | None, workspace: Callable[[Convolution], int]
) -> Simulation:
    if scenario.precision:
        graph = _converted(graph, scenario.precision)
    plan = _plan(graph, scenario)

    def info(name: str) -> TensorInfo:
        return graph.tensors[plan.copy_of.get(name, name)]

    session = Session(graph, plan, info, workspace)
    return Simulation(
        devices=[session.events()],
        weights=weight_rows(plan, info),
        layers=layer_rows(plan, info),
        convolutions=list(session.convolutions),
        notes=tuple(_notes(graph, scenario, plan)),
    )


def _converted(graph: SizedGraph, precision: str) -> SizedGraph:
    dtype = PRECISIONS[precision]
    tensors = {
        name: replace(info, dtype=dtype) if info.dtype != dtype and info.dtype in PRECISIONS.values() else info
        for name, info in graph.tensors.items()
    }
    return replace(graph, tensors=tensors)


def _plan(graph: SizedGraph, scenario: Scenario) -> Plan:
    """Like a session's, a plan serves every size of the free axes."""
    inputs = tuple(settle(graph.tensors[name].shape, None, graph.declared.get(name)) for name in graph.inputs)
    key = (tuple(graph.nodes), inputs, scenario.cut, scenario.precision, frozenset(scenario.shapes))
    last = _last_plans.get(graph.model)
    if last is None or last[0] != key:
        nodes = _up_to(graph.nodes, scenario.cut) if scenario.cut else graph.nodes
        outputs = [name for name in nodes[-1].outputs if name] if scenario.cut else graph.outputs
        last = _last_plans[graph.model] = (key, make_plan(graph, nodes, outputs))
    return last[1]


def _up_to(nodes: Sequence[Node], cut: str) -> Sequence[Node]:
    for index in reversed(range(len(nodes))):
        if cut == nodes[index].name or cut in scope_of(nodes[index]):
            return nodes[: index + 1]
    names = {name for node in nodes for name in (node.name, *scope_of(node))}
    raise Error(f"There is no layer {cut!r} to cut at.{did_you_mean(cut, names)} `vramplan layers` lists them.")


def _notes(graph: SizedGraph, scenario: Scenario, plan: Plan) -> Iterator[Note]:
    yield Note("Simulated as ONNX Runtime's CUDA provider runs it by default, with inputs and outputs on the host.")
    if scenario.precision:
        yield Note(f"Every floating-point tensor is taken as converted to {scenario.precision}.", setting="precision")
    if on_cpu := sorted({step.op.kind for step in plan.steps if step.op.lacks_kernel}):
        yield Note(f"The CUDA provider has no kernel for {', '.join(on_cpu)}: they and their weights stay on the CPU.")
    on_card = [step.op for step in plan.steps if not step.op.on_host]
    unmeasured = {
        op.node.op for op in on_card if op.node.op in UNMEASURED or (op.node.domain and op.node.op not in MEASURED)
    }
    if unmeasured:
        yield Note(f"What ONNX Runtime needs inside {', '.join(sorted(unmeasured))} is a guess.", guess=True)
    if graph.cache_inputs:
        yield Note("The cache that goes in and the one that comes out are both held. I/O binding can make them one.")
