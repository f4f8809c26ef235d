"""A session's life as allocation events: load the weights, then run three times."""

from collections.abc import Callable, Iterator, Sequence

from calc.network.shapes import TensorInfo
from calc.runtimes.onnxruntime.memory_pattern import pattern_size
from calc.runtimes.onnxruntime.plan import Plan
from calc.runtimes.onnxruntime.program import Op
from calc.runtimes.onnxruntime.scratch import CONVOLUTIONS, SCRATCH, convolution
from calc.sources.onnx.graph import SizedGraph
from calc.sources.onnx.recovery.scopes import name_of
from calc.traces.events import Buffer, Event, Moment, Part, Phase

RUNS = 3  # the second is the first with a memory pattern; the third finds the arena as later ones do
COMPUTE_STREAM = 1  # weights are loaded on none


class Session:
    def __init__(self, graph: SizedGraph, plan: Plan, info: Callable[[str], TensorInfo]) -> None:
        self.plan, self.info = plan, info
        self.cache = graph.cache_inputs | graph.cache_outputs
        self.has_pattern = all(graph.declared(name).axes is not None for name in graph.inputs)

    def events(self) -> list[Event]:
        loading = Moment(0, Phase.LOAD)
        sizes = (self.info(name).bytes for name in self.plan.weights)
        events = [Event(Buffer(size, Part.WEIGHTS), True, loading) for size in sizes if size]
        inputs = list(self._buffers(self.plan.inputs).values())
        first, intermediates, outputs = self._first_run()
        events += self._run(1, inputs, first, outputs)
        later = first
        if self.has_pattern and intermediates:
            # Where this block doesn't fit, ONNX Runtime allocates as it did in the first run.
            size = pattern_size(event for event in first if event.buffer in intermediates)
            inputs.append(Buffer(size, Part.ACTIVATIONS, COMPUTE_STREAM, optional=True))
            later = [event for event in first if event.buffer not in intermediates]
        for step in range(2, RUNS + 1):
            renumbered = [Event(buffer, allocates, Moment(step, *moment[1:])) for buffer, allocates, moment in later]
            events += self._run(step, inputs, renumbered, outputs)
        return events

    def _run(self, step: int, before: list[Buffer], body: list[Event], outputs: list[Buffer]) -> list[Event]:
        """Inputs are copied to the card first. They and the outputs go when the outputs have been copied back."""
        moment = Moment(step, Phase.FORWARD)
        return [
            *(Event(buffer, True, moment) for buffer in before),
            *body,
            *(Event(buffer, False, moment) for buffer in (*outputs, *before)),
        ]

    def _first_run(self) -> tuple[list[Event], set[Buffer], list[Buffer]]:
        """Its events, the buffers that it frees on its way, and those that it leaves as outputs."""
        events: list[Event] = []
        live: dict[str, Buffer] = {}
        intermediates: set[Buffer] = set()
        for op, allocates, frees, _ in self.plan.steps:
            if op.on_host:
                continue
            moment = Moment(1, Phase.FORWARD, name_of(op.node))
            results, scratch = self._buffers(allocates), list(self._scratch(op))
            live |= results
            dying = [live.pop(name) for name in frees if name in live]
            intermediates.update(dying)
            events += [Event(buffer, True, moment) for buffer in (*results.values(), *scratch)]
            events += [Event(buffer, False, moment) for buffer in (*scratch[::-1], *dying)]
        return events, intermediates, list(live.values())

    def _buffers(self, names: Sequence[str]) -> dict[str, Buffer]:
        return {
            name: Buffer(size, Part.KV_CACHE if name in self.cache else Part.ACTIVATIONS, COMPUTE_STREAM)
            for name in names
            if (size := self.info(name).bytes)
        }

    def _scratch(self, op: Op) -> Iterator[Buffer]:
        if op.kind not in CONVOLUTIONS and op.kind not in SCRATCH:
            return
        inputs, outputs = ([self.info(name) for name in names if name] for names in (op.inputs, op.outputs))
        if op.kind in SCRATCH:
            sizes = SCRATCH[op.kind](op, inputs, outputs)
            yield from (Buffer(size, Part.TEMPORARIES, COMPUTE_STREAM) for size in sizes if size > 0)
        elif len(inputs[0].shape) == len(inputs[1].shape) == len(outputs[0].shape) > 2:  # else the node is damaged
            yield Buffer(0, Part.TEMPORARIES, COMPUTE_STREAM, workspace=convolution(op, inputs, outputs))
