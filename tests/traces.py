"""Traces as lists of events, and back."""

from calc import allocators
from calc.devices import Correction
from calc.devices.correction import no_workspace
from calc.devices.hardware import Hardware
from calc.engine.evaluation import workspace_sizes
from calc.runtimes.registry import RUNTIMES
from calc.traces.recorder import recorded


def trace_of(model, scenario, hardware, worst_case=False):
    return RUNTIMES[scenario.runtime].trace(model, scenario, hardware, worst_case)


def traced(model, scenario, card=None, workspace=no_workspace):
    """The trace, and each GPU's events on that card."""
    trace = trace_of(model, scenario, Hardware.of(card))
    size_of = workspace_sizes(card, Correction("planted", workspace=workspace))
    return trace, [list(device.requests(size_of).readable(trace.layer_names)) for device in trace.devices]


def replay(events, allocator, capacity=None):
    events = [event._replace(moment=event.moment._replace(layer="")) for event in events]
    sizes = {event.buffer.workspace: event.buffer.size for event in events}
    return allocators.replay(recorded(events).requests(sizes.get), allocator, capacity)
