"""Run a scenario's loop over a network, and record what it asks of the card."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from calc.core.assumptions import Assumptions
from calc.core.units import parse_version
from calc.devices.hardware import Hardware
from calc.network.network import Network
from calc.runtimes.pytorch.inductor import compile_model
from calc.runtimes.pytorch.loops.generation import Generation
from calc.runtimes.pytorch.loops.plain import Inference, Loop, Training
from calc.runtimes.pytorch.loops.trainer import Trainer
from calc.runtimes.pytorch.module import Module
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.strategies import STRATEGIES
from calc.scenario import Scenario
from calc.traces.repeats import NotPeriodic
from calc.traces.trace import Trace


def trace(network: Network, scenario: Scenario, hardware: Hardware = Hardware()) -> Trace:  # noqa: B008 (immutable)
    """The hardware only chooses among kernels, and `Trace.suits` tells which other cards would choose the same."""
    if network.repeated_blocks and STRATEGIES[scenario.strategy][0].treats_blocks_alike:
        with suppress(NotPeriodic):
            return _trace(network, scenario, hardware)
    return _trace(replace(network, repeated_blocks=None), scenario, hardware)


def _trace(network: Network, scenario: Scenario, hardware: Hardware) -> Trace:
    version = parse_version(scenario.torch_version or "")
    first = Process(hardware=hardware, assumptions=Assumptions(network.worst_case), torch_version=version)
    on_one_gpu = partial(_on_one_gpu, network, scenario, hardware)
    modules: list[Module] = []
    doubt = 0
    devices, repeats = [], network.repeated_blocks.repeats if network.repeated_blocks else ()
    for strategy in STRATEGIES[scenario.strategy]:
        modules.append(Module(network, first.fresh() if modules else first, scenario))
        loop = _loop_for(scenario)(strategy(modules[-1], scenario, on_one_gpu))
        if scenario.compile:
            loop.process.dataflow, loop.process.convolves_channels_last = [], True
        loop.run()
        if scenario.compile:
            doubt = max(doubt, compile_model(loop.process, cuda_graphs=scenario.compile == "reduce-overhead"))
        devices += loop.process.devices(loop.steps, repeats)
        loop.module.wrappers.clear()  # they refer to it, and the garbage collector is paused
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
        assumptions=(*architecture.assumptions, *first.assumptions.readings),
        unseen_bytes=unseen + doubt,
        kernels=(first.kernels.finish(len(architecture.layers), repeats),),
    )


def _loop_for(scenario: Scenario) -> type[Loop]:
    if scenario.training:
        return Trainer if scenario.with_trainer else Training
    return Generation if scenario.generate else Inference


def _on_one_gpu(network: Network, scenario: Scenario, hardware: Hardware) -> Trace:
    return trace(network, replace(scenario, strategy=None, gpus=1), hardware)
