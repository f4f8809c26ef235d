"""A model's trace for a scenario, simulated once for all the cards that it suits."""

from calc.devices.hardware import Hardware
from calc.network.model import Model
from calc.runtimes import onnxruntime, pytorch
from calc.scenario import Scenario
from calc.traces.trace import Trace


def trace_of(model: Model, scenario: Scenario, hardware: Hardware, worst_case: bool = False) -> Trace:
    known: list[Trace] = model.simulated.get((worst_case, scenario.key("sizes", "network", "trace")), list)
    if not (found := next((each for each in known if each.suits(hardware)), None)):
        if scenario.framework == "onnxruntime":
            found = onnxruntime.trace(model, scenario)
        else:
            network = model.network(scenario, worst_case)
            found = pytorch.trace(network, scenario, hardware)
        known.append(found)
    return found
