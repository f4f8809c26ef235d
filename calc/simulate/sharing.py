"""Several models in one process: all are loaded, then each takes its turn in every step."""

from collections.abc import Sequence
from dataclasses import replace

from calc.allocators.events import Buffer, Event, Part
from calc.simulate.simulation import Simulation


def in_one_process(named: Sequence[tuple[str, Simulation]]) -> Simulation:
    """Layers, weights and notes get their model's name in front."""
    if len(named) == 1:
        return named[0][1]
    devices = []
    for gpu in range(max(len(simulation.devices) for _, simulation in named)):
        events: list[Event] = []
        workspaces: list[int] = []
        for name, simulation in named:
            own = simulation.devices[min(gpu, len(simulation.devices) - 1)]
            shared = _already_there(own, workspaces)
            events += (_named(name, event) for event in own if event.buffer not in shared)
        devices.append(sorted(events, key=lambda event: event.moment.step))
    return Simulation(
        devices,
        [
            replace(row, module=_within(name, row.module), layer=f"{name}: {row.layer}")
            for name, simulation in named
            for row in simulation.weights
        ],
        [
            replace(row, module=_within(name, row.module), name=f"{name}: {row.name}")
            for name, simulation in named
            for row in simulation.layers
        ],
        [convolution for _, simulation in named for convolution in simulation.convolutions],
        tuple(replace(note, text=f"{name}: {note.text}") for name, simulation in named for note in simulation.notes),
    )


def _already_there(events: Sequence[Event], sizes: list[int]) -> set[Buffer]:
    """A temporary that is never freed is a library's workspace, which the models share. `sizes` gains the new ones."""
    freed = {event.buffer for event in events if not event.allocates}
    kept = [event.buffer for event in events if event.buffer.part == Part.TEMPORARIES and event.buffer not in freed]
    shared = {buffer for buffer, size in zip(kept, sizes, strict=False) if buffer.size == size}
    sizes += (buffer.size for buffer in kept[len(sizes) :])
    return shared


def _named(name: str, event: Event) -> Event:
    moment = event.moment
    return event._replace(moment=moment._replace(layer=f"{name}: {moment.layer}")) if moment.layer else event


def _within(name: str, module: str) -> str:
    return ".".join(filter(None, [name.replace(".", "_"), module]))
