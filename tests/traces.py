"""Traces as lists of events, and back."""

from dataclasses import replace

from calc import allocators
from calc.devices import Correction
from calc.devices.correction import no_workspace
from calc.devices.hardware import Hardware
from calc.evaluation import workspace_sizes
from calc.simulate import pytorch
from calc.simulate.tracing import trace_of
from calc.traces.recorder import recorded
from calc.traces.stretches import expand


def traced(model, scenario, card=None, workspace=no_workspace):
    """The trace, and each GPU's events on that card."""
    trace = trace_of(model, scenario, Hardware.of(card))
    size_of = workspace_sizes(card, Correction("planted", workspace=workspace))
    return trace, [list(device.requests(size_of).readable(trace.layer_names)) for device in trace.devices]


def replay(events, allocator, capacity=None):
    events = [event._replace(moment=event.moment._replace(layer="")) for event in events]
    sizes = {event.buffer.workspace: event.buffer.size for event in events}
    return allocators.replay(recorded(events).requests(sizes.get), allocator, capacity)


def contents(trace):
    """All that it holds, in types that compare by value. repr tells 1 from 1.0, and fails on a symbol left behind."""
    devices = [
        (expand(each.stretches).tolist(), repr(each.buffers), each.copies, each.steps, each.empties_cache)
        for each in trace.devices
    ]
    remarks = trace.notes, trace.decisions, trace.doubts, trace.unseen_bytes
    return devices, repr(trace.kernels), trace.layers(), trace.weights(), remarks


def check_at_sizes(model, scenario, sizes, card=None):
    """From its third sizes on, a job's traces can come from a template."""
    for job in (replace(scenario, **each) for each in sizes):
        plain = pytorch.trace(model.network(job), job, Hardware.of(card))
        assert contents(trace_of(model, job, Hardware.of(card))) == contents(plain), job
