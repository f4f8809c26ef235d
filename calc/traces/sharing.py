"""Several models in one process: all are loaded, then each takes its turn in every step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from calc.traces.events import LAYER, STEP, Part, Workspace
from calc.traces.requests import DeviceTrace, Requests
from calc.traces.rows import LayerRun, WeightRow
from calc.traces.stretches import Buffers, Events, Stretch, numbers_of
from calc.traces.trace import Trace

Named = Sequence[tuple[str, Trace]]


def in_one_process(named: Named, size_of: Callable[[Workspace], int]) -> Trace:
    """Layers, weights and notes get their model's name in front. Which workspaces they share depends on the sizes."""
    if len(named) == 1:
        return named[0][1]
    layer_names = [f"{name}: {layer}" for name, trace in named for layer in trace.layer_names]
    devices = [_device(named, gpu, size_of) for gpu in range(max(len(trace.devices) for _, trace in named))]
    notes = tuple(replace(note, text=f"{name}: {note.text}") for name, trace in named for note in trace.notes)
    kernels = [each for _, trace in named for each in trace.kernels] if all(each.kernels for _, each in named) else []
    tables = partial(_weights, named), partial(_layers, named)
    first = named[0][1]
    return Trace(devices, layer_names, *tables, notes, kernels=kernels, timed=first.timed, step_shown=first.step_shown)


def _device(named: Named, gpu: int, size_of: Callable[[Workspace], int]) -> DeviceTrace:
    """Each model's buffers and layers are numbered after those of the models before it."""
    buffers, workspaces, pieces, layers = Buffers(), list[int](), [], 0
    for _, trace in named:
        requests = trace.devices[min(gpu, len(trace.devices) - 1)].requests(size_of)
        events, own = _without_shared(requests, workspaces), requests.buffers
        old, new = np.unique(numbers_of(events), return_inverse=True)
        new += len(buffers.sizes)
        rows = dict(enumerate((old % max(len(own.sizes), 1)).tolist(), len(buffers.sizes)))
        buffers.sizes += map(own.sizes.__getitem__, rows.values())
        buffers.parts += map(own.parts.__getitem__, rows.values())
        buffers.streams |= {number: own.streams[row] for number, row in rows.items() if row in own.streams}
        buffers.workspaces |= {number: own.workspaces[row] for number, row in rows.items() if row in own.workspaces}
        buffers.optional |= {number for number, row in rows.items() if row in own.optional}
        moments = events[:, 1] + (events[:, 1] >= LAYER) * layers * LAYER
        pieces.append(np.stack([np.where(events[:, 0] < 0, ~new, new), moments], 1))
        layers += len(trace.layer_names)
    events = np.concatenate(pieces)
    return DeviceTrace(buffers, (Stretch(events[np.argsort(events[:, 1] % LAYER // STEP, kind="stable")]),), 1, 0)


def _without_shared(requests: Requests, sizes: list[int]) -> Events:
    """A temporary that is never freed is a library's workspace, which the models share. `sizes` gains the new ones."""
    events, rows = requests.events(), len(requests.sizes)
    lasting = events[~np.isin(numbers_of(events), ~events[:, 0]), 0].tolist()
    kept = {
        each: requests.sizes[each % rows] for each in lasting if requests.buffers.parts[each % rows] == Part.TEMPORARIES
    }
    shared = [each for each, size in zip(kept, sizes, strict=False) if kept[each] == size]
    sizes += [*kept.values()][len(sizes) :]
    return events[~np.isin(events[:, 0], shared)]


def _weights(named: Named) -> list[WeightRow]:
    rows = ((name, row) for name, trace in named for row in trace.weights())
    return [replace(row, module=_within(name, row.module), layer=f"{name}: {row.layer}") for name, row in rows]


def _layers(named: Named) -> list[LayerRun]:
    rows = ((name, row) for name, trace in named for row in trace.layers())
    return [replace(row, module=_within(name, row.module), name=f"{name}: {row.name}") for name, row in rows]


def _within(name: str, module: str) -> str:
    return ".".join(filter(None, [name.replace(".", "_"), module]))
