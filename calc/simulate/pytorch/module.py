"""A network's parameters on the card, and its forward pass."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod

from calc.allocators.events import Moment, Part
from calc.dtypes import BOOL, FLOAT32, INT4, INT8, DType
from calc.graph.model import SizedGraph
from calc.layers import Network, Stored
from calc.layers.kinds import OPAQUE
from calc.simulate.pytorch.autograd import Accumulator
from calc.simulate.pytorch.iteration import body_of, finish_loop
from calc.simulate.pytorch.rules import Call, run
from calc.simulate.pytorch.runtime import Runtime
from calc.simulate.pytorch.tensor import Tensor, empty
from calc.simulate.simulation import LayerRun, WeightRow

Values = dict[str, Tensor]
# Runs the layers from a start up to a stop in place of `Module.run_layers`, which it is expected to call.
Wrapper = Callable[[Values, int, int], None]

_INT4_BLOCK = 64  # weights for each scale, as in bitsandbytes


def stored_float_type(network: Network) -> DType:
    """The type of most of the file's floating-point weights, or else of its inputs."""
    elements: Counter[DType] = Counter()
    for each in network.stored.values():
        elements[each.dtype] += prod(each.shape)
    elements.update(network.graph.tensors[name].dtype for name in network.graph.inputs)
    return next((dtype for dtype, _ in elements.most_common() if dtype.floating and dtype.bits >= 16), FLOAT32)


class Module:
    def __init__(self, network: Network, graph: SizedGraph, runtime: Runtime) -> None:
        self.network, self.graph, self.runtime = network, graph, runtime
        runtime.stored_float = stored_float_type(network)
        self.state: Values = {}
        self.accumulators: dict[str, Accumulator] = {}  # of the trainable parameters
        self.wrappers: dict[int, tuple[int, Wrapper]] = {}  # start: (stop, wrapper)
        self._scales: dict[str, Tensor] = {}
        self._runs: dict[str, LayerRun] = {}

    def load(self, name: str) -> Tensor:
        """Put a parameter or a buffer on the current GPU."""
        stored = self.network.stored[name]
        tensor = self.state[name] = self.new_state(stored)
        if stored.quantised:
            scales = max(stored.shape) if stored.quantised == "int8" else -(-tensor.elements // _INT4_BLOCK)
            self._scales[name] = tensor.new((scales,), FLOAT32)
        if stored.trainable:
            self.accumulators[name] = Accumulator(tensor)
        return tensor

    def new_state(self, stored: Stored) -> Tensor:
        info = self.graph.tensors.get(stored.name)  # a constant with a size baked in changes with that size
        dtype = {"int8": INT8, "int4": INT4}.get(stored.quantised or "", stored.dtype)
        dtype = dtype if stored.keeps_type else self.runtime.cast_with_model(dtype)
        return empty(self.runtime, info.shape if info else stored.shape, dtype)

    def new_inputs(self, copies: int = 1) -> Values:
        """One batch on the card, or `copies` of them end to end."""
        return self._new(
            [name for name in self.graph.inputs if name not in self.graph.cache_inputs], Part.ACTIVATIONS, copies
        )

    def new_caches(self, start: int, stop: int) -> Values:
        """What the last pass left in the cache for these layers. This pass replaces it."""
        read = (name for layer in self.network.layers[start:stop] for name in layer.inputs)
        return self._new([name for name in dict.fromkeys(read) if name in self.graph.cache_inputs], Part.KV_CACHE)

    def _new(self, names: list[str], part: Part, copies: int = 1) -> Values:
        self.runtime.part = part
        inputs = {}
        for name in names:
            info = self.graph.tensors[name]
            shape = tuple(extent * copies for extent in info.shape[:1]) + info.shape[1:]
            inputs[name] = empty(self.runtime, shape, self.runtime.cast_with_model(info.dtype))
        return inputs

    def forward(self, inputs: Mapping[str, Tensor]) -> Values:
        values = {**self.state, **inputs, **self.new_caches(0, len(self.network.layers))}
        self.run(values, 0, len(self.network.layers))
        return self.outputs(values)

    def outputs(self, values: Values) -> Values:
        # A cache that is only handed through was never made.
        outputs = {name: values[name] for name in self.network.outputs if name in values}
        for name in self.graph.cache_outputs.intersection(outputs):
            outputs[name].storage.relabel(Part.KV_CACHE)
        return outputs

    def run(self, values: Values, start: int, stop: int) -> None:
        """Run a stretch of layers, and the blocks among them through their wrappers."""
        for first, (last, wrapper) in sorted(self.wrappers.items()):
            if start <= first < stop:
                self.run_layers(values, start, first)
                wrapper(values, first, last)
                start = last
        self.run_layers(values, start, stop)

    def run_layers(self, values: Values, start: int, stop: int) -> None:
        runtime, network = self.runtime, self.network
        step, phase, _ = runtime.moment
        runtime.part = Part.ACTIVATIONS
        for index in range(start, stop):
            layer = network.layers[index]
            runtime.moment = Moment(step, phase, layer.name)
            call = Call(layer, network, self.graph, runtime)
            if layer.kind == "Loop":
                body = body_of(layer, network.layers[:index], network.in_file)
                outputs = finish_loop(call, values, partial(self.run_layers, values, body, index))
            elif layer.kind == "Carry" and layer.output in values:  # the last iteration has handed it on
                outputs = ()
            else:
                outputs = run(call, *map(values.get, layer.inputs))
            values.update(zip(layer.outputs, outputs, strict=False))
            del outputs
            values.pop("", None)  # outputs that the file leaves out
            if layer.name not in self._runs:
                self._runs[layer.name] = self._describe(call, values)
            for name in network.releases[index]:
                values.pop(name, None)

    def layer_runs(self) -> list[LayerRun]:
        saved: Counter[str] = Counter()
        for buffer, layer in self.runtime.saved_by.items():
            if buffer and buffer.part != Part.WEIGHTS and layer in self._runs:
                saved[layer] += buffer.size
        return [replace(run, saved_bytes=saved[name]) if name in saved else run for name, run in self._runs.items()]

    def weight_rows(self) -> list[WeightRow]:
        rows = []
        for name, tensor in self.state.items():
            stored, users = self.network.stored[name], self.network.consumers(name)
            module, layer = (users[0].module, users[0].name) if users else ("", "")
            size = tensor.bytes + (self._scales[name].bytes if name in self._scales else 0)
            dtype = tensor.dtype.name
            is_quantised = tensor.rank > 1 and tensor.dtype.bits <= 8 and tensor.dtype != BOOL
            parameters = tensor.elements if stored.parameter or is_quantised else 0  # as PyTorch counts: no buffers
            rows.append(WeightRow(name, module, layer, tensor.shape, dtype, parameters, size, stored.trainable))
        return rows

    def _describe(self, call: Call, values: Values) -> LayerRun:
        layer = call.layer
        outputs = [values[name] for name in layer.outputs if name in values]
        own = {each.storage for each in outputs} - {values[name].storage for name in layer.inputs if name}
        first = outputs[0]
        size = sum(storage.size for storage in own)
        return LayerRun(
            layer.name,
            layer.module,
            layer.kind.removeprefix(OPAQUE),
            first.shape,
            first.dtype.name,
            size,
            0,
            call.exact,
        )
