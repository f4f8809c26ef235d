"""A tiny eager PyTorch without values: strided tensors over counted storage, an autograd tape, and autocast."""

from collections.abc import Callable

from calc.devices import Card, Convolution
from calc.doubts import Doubts
from calc.graph.model import SizedGraph
from calc.layers import recover
from calc.scenario import Scenario
from calc.simulate.pytorch.module import Module
from calc.simulate.pytorch.parallel import JOBS
from calc.simulate.pytorch.runtime import Hardware, Runtime
from calc.simulate.simulation import Simulation
from calc.units import parse_version


def simulate(
    graph: SizedGraph,
    scenario: Scenario,
    card: Card | None,
    workspace: Callable[[Convolution], int],
    worst_case: bool = False,
) -> Simulation:
    network = recover(graph, scenario, worst_case)
    runtime = Runtime(Hardware.of(card), workspace, Doubts(worst_case), parse_version(scenario.torch_version or ""))
    module = Module(network, graph, runtime)
    job = JOBS[scenario.strategy](module, scenario)
    devices = job.run()
    notes = (*network.notes, *runtime.notes)
    layers = module.layer_runs()
    doubts = (*network.doubts.readings, *runtime.doubts.readings)
    # A local variable can keep an activation alive. Training keeps most of them anyway.
    unseen = 0 if scenario.training else max((layer.output_bytes for layer in layers[:-1]), default=0)
    return Simulation(devices, module.weight_rows(), layers, [*runtime.convolutions], notes, doubts, unseen)
