"""Run a scenario's loop over a network, and record what it asks of the card."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from calc.devices.hardware import Hardware
from calc.doubts import Doubts
from calc.network.network import Network
from calc.scenario import Scenario
from calc.simulate.pytorch.loops.generation import Generation
from calc.simulate.pytorch.loops.plain import Inference, Loop, Training
from calc.simulate.pytorch.loops.trainer import Trainer
from calc.simulate.pytorch.module import Module
from calc.simulate.pytorch.runtime import Runtime
from calc.simulate.pytorch.strategies import STRATEGIES
from calc.traces.repeats import NotPeriodic
from calc.traces.trace import Trace
from calc.units import parse_version


def trace(network: Network, scenario: Scenario, hardware: Hardware = Hardware()) -> Trace:  # noqa: B008 (immutable)
    """The hardware only chooses among kernels, and `Trace.suits` tells which other cards would choose the same."""
    if runs_abridged(network, scenario):
        with suppress(NotPeriodic):
            return _trace(network, scenario, hardware)
    return _trace(replace(network, abridged=None), scenario, hardware)


def runs_abridged(network: Network, scenario: Scenario) -> bool:
    return bool(network.abridged) and STRATEGIES[scenario.strategy][0].treats_blocks_alike


def _trace(network: Network, scenario: Scenario, hardware: Hardware) -> Trace:
    version = parse_version(scenario.torch_version or "")
    first = Runtime(hardware=hardware, doubts=Doubts(network.worst_case), torch_version=version)
    on_one_gpu = partial(_on_one_gpu, network, scenario, hardware)
    modules: list[Module] = []
    devices, repeats = [], network.abridged.repeats if network.abridged else ()
    for strategy in STRATEGIES[scenario.strategy]:
        modules.append(Module(network, first.fresh() if modules else first, scenario))
        loop = _loop_for(scenario)(strategy(modules[-1], scenario, on_one_gpu))
        loop.run()
        devices += loop.runtime.devices(loop.steps, repeats)
    architecture, tables = network.architecture, modules[0].tables()
    # A local variable can keep an activation alive. Training keeps most of them anyway.
    certain = scenario.training or architecture.knows_lifetimes or architecture.pretrained
    unseen = 0 if certain else max((size for _, _, size in [*tables.results.values()][:-1]), default=0)
    return Trace(
        devices=tuple(devices),
        layer_names=architecture.layer_names,
        weights=tables.weights,
        layers=tables.layers,
        notes=(*architecture.notes, *first.notes),
        decisions=first.decisions,
        doubts=(*architecture.doubts, *first.doubts.readings),
        unseen_bytes=unseen,
        kernels=(first.kernels.finish(len(architecture.layers), repeats),),
    )


def _loop_for(scenario: Scenario) -> type[Loop]:
    if scenario.training:
        return Trainer if scenario.loop == "trainer" else Training
    return Generation if scenario.generate else Inference


def _on_one_gpu(network: Network, scenario: Scenario, hardware: Hardware) -> Trace:
    return trace(network, replace(scenario, strategy=None, gpus=1), hardware)
