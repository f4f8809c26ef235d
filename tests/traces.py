"""Traces as lists of events, and back."""

from dataclasses import dataclass
from typing import NamedTuple

from calc.allocators.replay import replay as replay_requests
from calc.devices import Correction
from calc.devices.correction import no_workspace
from calc.devices.hardware import Hardware
from calc.engine.evaluation import workspace_sizes
from calc.runtimes.registry import RUNTIMES
from calc.traces.events import Moment, Part, Workspace, decode, encode
from calc.traces.recorder import Recorder


@dataclass(slots=True, eq=False)
class Buffer:
    """One request for memory. It may be allocated again once it has been freed."""

    size: int  # as requested, and not rounded
    part: Part
    stream: int = 0
    optional: bool = False  # where it doesn't fit, the library picks a kernel that needs none
    workspace: Workspace | None = None  # it sets the size, once the card is known


class Event(NamedTuple):
    buffer: Buffer
    allocates: bool  # otherwise it frees
    moment: Moment


def recorded(events, layer_names=()):
    """A trace of events that were written out one by one."""
    recorder, numbers = Recorder(), dict[Buffer, int]()
    layers = {name: index for index, name in enumerate(("", *layer_names), -1)}
    for buffer, allocates, (step, phase, layer) in events:
        recorder.moment = encode(step, phase, layers[layer])
        if buffer in numbers:
            recorder.logs[0] += numbers[buffer] if allocates else ~numbers[buffer], recorder.moment
            continue
        recorder.stream = buffer.stream
        number = numbers[buffer] = recorder.allocate(buffer.size, buffer.part, 0)
        if buffer.workspace is not None:
            recorder.buffers.workspaces[number] = buffer.workspace
        if buffer.optional:
            recorder.buffers.optional.add(number)
    return recorder.devices(steps=0)[0]


def readable(requests, layer_names):
    known, columns = {}, requests.buffers
    for event, moment in requests.events().tolist():
        number = max(event, ~event)
        if number not in known:
            row = number % len(requests.sizes)
            stream, optional = columns.streams.get(row, 0), row in columns.optional
            known[number] = Buffer(
                requests.sizes[row], columns.parts[row], stream, optional, columns.workspaces.get(row)
            )
        yield Event(known[number], event >= 0, decode(moment, layer_names))


def trace_of(model, scenario, hardware, worst_case=False):
    return RUNTIMES[scenario.runtime].trace(model, scenario, hardware, worst_case)


def traced(model, scenario, card=None, workspace=no_workspace):
    """The trace, and each GPU's events on that card."""
    trace = trace_of(model, scenario, Hardware.of(card))
    size_of = workspace_sizes(card, Correction("planted", workspace=workspace))
    return trace, [list(readable(device.requests(size_of), trace.layer_names)) for device in trace.devices]


def replay(events, allocator, capacity=None):
    events = [event._replace(moment=event.moment._replace(layer="")) for event in events]
    sizes = {event.buffer.workspace: event.buffer.size for event in events}
    return replay_requests(recorded(events).requests(sizes.get), allocator, capacity)
