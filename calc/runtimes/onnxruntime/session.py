"""A session's life as allocation events: load the weights, then run three times."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from calc.network.shapes import TensorInfo
from calc.runtimes.onnxruntime.memory_pattern import pattern_size
from calc.runtimes.onnxruntime.plan import Plan
from calc.runtimes.onnxruntime.program import Op
from calc.runtimes.onnxruntime.scratch import CONVOLUTIONS, SCRATCH, convolution
from calc.sources.onnx.graph import SizedGraph
from calc.sources.onnx.recovery.scopes import name_of
from calc.traces.events import Part, Phase, Workspace
from calc.traces.recorder import Recorder
from calc.traces.requests import DeviceTrace

RUNS = 3  # the second is the first with a memory pattern; the third finds the arena as later ones do
COMPUTE_STREAM = 1  # weights are loaded on none


class _Kernel(NamedTuple):
    layer: int
    results: dict[str, int]  # their sizes, by name
    scratch: Sequence[int | Workspace]
    frees: Sequence[str]


class Session:
    def __init__(self, graph: SizedGraph, plan: Plan, info: Callable[[str], TensorInfo]) -> None:
        self.plan, self.info, self._recorder = plan, info, Recorder()
        self.cache = graph.cache_inputs | graph.cache_outputs
        self.has_pattern = all(graph.declared(name).axes is not None for name in graph.inputs)
        on_card = [step for step in plan.steps if not step.op.on_host]
        self.layer_names = [name_of(step.op.node) for step in on_card]
        self._kernels = [
            _Kernel(layer, self._sizes(allocates), self._scratch(op), frees)
            for layer, (op, allocates, frees, _) in enumerate(on_card)
        ]

    def trace(self) -> DeviceTrace:
        recorder = self._recorder
        for size in self._sizes(self.plan.weights).values():
            recorder.allocate(size, Part.WEIGHTS, 0)
        recorder.stream = COMPUTE_STREAM
        intermediates = self._run(1, {}, 0)
        in_pattern, numbers = intermediates if self.has_pattern else {}, {*intermediates.values()}
        events = (each for each in recorder.logs[0][::2] if max(each, ~each) in numbers)
        size = pattern_size(events, recorder.buffers.sizes) if in_pattern else 0
        for step in range(2, RUNS + 1):
            self._run(step, in_pattern, size)
        return recorder.devices(steps=0)[0]

    def _run(self, step: int, in_pattern: dict[str, int], pattern_bytes: int) -> dict[str, int]:
        """The buffers that it frees on its way. The inputs and outputs go when the outputs have been copied back."""
        recorder, live, freed = self._recorder, dict[str, int](), dict[str, int]()
        recorder.enter(step, Phase.FORWARD)
        before = [self._allocate(*each) for each in self._sizes(self.plan.inputs).items()]
        if pattern_bytes:  # where this block doesn't fit, ONNX Runtime allocates as it did in the first run
            before.append(self._allocate("", pattern_bytes))
            recorder.buffers.optional.add(before[-1])
        for layer, results, scratch, frees in self._kernels:
            recorder.enter_layer(layer)
            live |= {name: self._allocate(name, size) for name, size in results.items() if name not in in_pattern}
            recorder.scratch(*scratch)
            for name in filter(live.__contains__, frees):
                freed[name] = live.pop(name)
                recorder.free(freed[name], 0)
        recorder.enter_layer(-1)
        for number in (*live.values(), *before):
            recorder.free(number, 0)
        return freed

    def _allocate(self, name: str, size: int) -> int:
        return self._recorder.allocate(size, Part.KV_CACHE if name in self.cache else Part.ACTIVATIONS, 0)

    def _sizes(self, names: Sequence[str]) -> dict[str, int]:
        return {name: size for name in names if (size := self.info(name).bytes)}

    def _scratch(self, op: Op) -> Sequence[int | Workspace]:
        if op.kind not in CONVOLUTIONS and op.kind not in SCRATCH:
            return ()
        inputs, outputs = ([self.info(name) for name in names if name] for names in (op.inputs, op.outputs))
        if op.kind in SCRATCH:
            return [size for size in SCRATCH[op.kind](op, inputs, outputs) if size > 0]
        is_sound = len(inputs[0].shape) == len(inputs[1].shape) == len(outputs[0].shape) > 2
        return [convolution(op, inputs, outputs)] if is_sound else ()
