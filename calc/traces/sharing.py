"""Several models in one process: all are loaded, then each takes its turn in every step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from calc.traces.events import Buffer, Event, Part, Workspace
from calc.traces.recorder import recorded
from calc.traces.rows import LayerRun, WeightRow
from calc.traces.trace import Trace

Named = Sequence[tuple[str, Trace]]


def in_one_process(named: Named, size_of: Callable[[Workspace], int]) -> Trace:
    """Layers, weights and notes get their model's name in front. Which workspaces they share depends on the sizes."""
    if len(named) == 1:
        return named[0][1]
    layer_names = [f"{name}: {layer}" for name, trace in named for layer in trace.layer_names]
    devices = [
        recorded(sorted(_events(named, gpu, size_of), key=lambda event: event.moment.step), layer_names)
        for gpu in range(max(len(trace.devices) for _, trace in named))
    ]
    notes = tuple(replace(note, text=f"{name}: {note.text}") for name, trace in named for note in trace.notes)
    kernels = [each for _, trace in named for each in trace.kernels] if all(each.kernels for _, each in named) else []
    tables = partial(_weights, named), partial(_layers, named)
    first = named[0][1]
    return Trace(devices, layer_names, *tables, notes, kernels=kernels, timed=first.timed, step_shown=first.step_shown)


def _events(named: Named, gpu: int, size_of: Callable[[Workspace], int]) -> Iterator[Event]:
    workspaces: list[int] = []
    for name, trace in named:
        requests = trace.devices[min(gpu, len(trace.devices) - 1)].requests(size_of)
        own = list(requests.readable([f"{name}: {layer}" for layer in trace.layer_names]))
        shared = _already_there(own, workspaces)
        yield from (event for event in own if event.buffer not in shared)


def _already_there(events: Sequence[Event], sizes: list[int]) -> set[Buffer]:
    """A temporary that is never freed is a library's workspace, which the models share. `sizes` gains the new ones."""
    freed = {event.buffer for event in events if not event.allocates}
    kept = [event.buffer for event in events if event.buffer.part == Part.TEMPORARIES and event.buffer not in freed]
    shared = {buffer for buffer, size in zip(kept, sizes, strict=False) if buffer.size == size}
    sizes += (buffer.size for buffer in kept[len(sizes) :])
    return shared


def _weights(named: Named) -> list[WeightRow]:
    rows = ((name, row) for name, trace in named for row in trace.weights())
    return [replace(row, module=_within(name, row.module), layer=f"{name}: {row.layer}") for name, row in rows]


def _layers(named: Named) -> list[LayerRun]:
    rows = ((name, row) for name, trace in named for row in trace.layers())
    return [replace(row, module=_within(name, row.module), name=f"{name}: {row.name}") for name, row in rows]


def _within(name: str, module: str) -> str:
    return ".".join(filter(None, [name.replace(".", "_"), module]))
