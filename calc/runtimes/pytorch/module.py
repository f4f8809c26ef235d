"""A network's parameters on the card, and its forward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, Shape
from calc.core.errors import Error
from calc.network.network import Network
from calc.network.shapes import Shapes
from calc.runtimes.pytorch.autograd import Accumulator
from calc.runtimes.pytorch.iteration import finish_loop
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.rows import Result, Tables
from calc.runtimes.pytorch.rules import Call, run
from calc.runtimes.pytorch.strides import channels_last
from calc.runtimes.pytorch.tensor import Tensor, empty
from calc.runtimes.pytorch.weights import WeightTypes, scales_of
from calc.scenario import Scenario
from calc.traces.events import LAYER, Part
from calc.traces.repeats import NotPeriodic

Values = dict[str, Tensor]
# Runs the layers from a start up to a stop in place of `Module.run_layers`, which it is expected to call.
Wrapper = Callable[[Values, int, int], None]


class Module:
    def __init__(self, network: Network, process: Process, scenario: Scenario) -> None:
        """Of repeated blocks, it runs only the first and the last."""
        self.network, self.process = network, process
        whole, repeated_blocks = network.architecture, network.repeated_blocks
        self.architecture = repeated_blocks.architecture if repeated_blocks else whole
        self._indices = repeated_blocks.indices if repeated_blocks else range(len(whole.layers))
        self._use(network.shapes)
        process.stored_float = whole.float_type
        process.float_type = FLOAT32 if scenario.autocast else scenario.float_type or whole.float_type
        process.half_type = BFLOAT16 if (scenario.float_type or whole.float_type) == BFLOAT16 else FLOAT16
        constants = (
            name for name, stored in whole.state_dict.items() if not stored.parameter and name in self.shapes.tensors
        )
        resized = {name: self.shapes.tensors[name].shape for name in constants}
        expands = whole.prequantised == "fp8" and not process.has("ada")  # quantizer_finegrained_fp8.py
        if expands:
            process.note("Below compute capability 8.9, transformers expands an fp8 checkpoint.", guess=False)
        by_bitsandbytes = whole.prequantised == "bitsandbytes" or (scenario.quantize and not whole.prequantised)
        narrows = scenario.loop == "sft" and by_bitsandbytes and scenario.float_type == BFLOAT16  # as QLoRA's paper did
        self.types = WeightTypes(whole.float_type, process.float_type, resized, expands, BFLOAT16 if narrows else None)
        self.loads_in_half = scenario.loop != "sft"  # beside quantised weights, whatever it is cast to afterwards
        self.state: Values = {}
        self.past: Values = {}  # the cache that the next pass finds, where a loop has handed one on
        self.accumulators: dict[str, Accumulator] = {}  # of the trainable parameters
        self.wrappers: dict[int, tuple[int, Wrapper]] = {}  # start: (stop, wrapper)
        self.results: dict[int, Result] = {}
        self._channels_last = scenario.channels_last
        self._scales: list[Tensor] = []

    def resize(self, scenario: Scenario) -> None:
        """The passes from here on run at these sizes."""
        shapes = self.network.at_sizes(scenario)
        if shapes.branches != self.shapes.branches:
            raise Error("The model takes other branches at the validation batch. Estimate that as inference instead.")
        self._use(shapes)

    def _use(self, shapes: Shapes) -> None:
        if self.network.repeated_blocks and not self.network.repeated_blocks.holds_at(shapes):
            raise NotPeriodic
        self.shapes = shapes

    def each(self, names: Iterable[str]) -> Iterable[str]:
        """Weights or inputs, each at the first layer that reads it where the trace has to know its block."""
        return self._at_their_layers(names) if self.network.repeated_blocks else names

    def _at_their_layers(self, names: Iterable[str]) -> Iterator[str]:
        process, readers, indices = self.process, self.architecture.readers, self._indices
        before = process.moment
        for name in names:
            process.enter_layer(indices[readers[name][0]] if name in readers else -1)
            yield name
        process.moment = before

    def load(self, name: str) -> Tensor:
        """Put a parameter or a buffer on the current GPU."""
        stored = self.architecture.state_dict[name]
        shape, dtype = self.types.of(stored)
        tensor = self.state[name] = empty(self.process, shape, dtype, self._strides(shape))
        if self.types.is_quantised(stored):
            self._scales += (empty(self.process, *each) for each in scales_of(stored))
        elif stored.parameter and not stored.frozen:
            accumulator = Accumulator(tensor)
            if not stored.unused:
                self.accumulators[name] = accumulator
        return tensor

    def new_inputs(self, copies: int = 1) -> Values:
        """One batch on the card, or `copies` of them end to end."""
        self.process.part = Part.ACTIVATIONS
        return {name: self._new(name, copies) for name in self.shapes.inputs if name not in self.shapes.cache_inputs}

    def new_caches(self, start: int, stop: int) -> Values:
        """What the last pass left in the cache for these layers. This pass replaces it."""
        caches = self.shapes.cache_inputs
        read = (name for layer in self.architecture.layers[start:stop] for name in layer.inputs) if caches else ()
        self.process.part = Part.KV_CACHE
        names = self.each([name for name in dict.fromkeys(read) if name in caches])
        return {name: self.past.pop(name) if name in self.past else self._new(name) for name in names}

    def _new(self, name: str, copies: int = 1) -> Tensor:
        info = self.shapes.tensors[name]
        shape = tuple(extent * copies for extent in info.shape[:1]) + info.shape[1:]
        strides = self._strides(shape) if info.dtype.floating and name not in self.shapes.cache_inputs else None
        return empty(self.process, shape, self.process.cast_with_model(info.dtype), strides)

    def _strides(self, shape: Shape) -> Shape | None:
        return channels_last(shape) if self._channels_last and len(shape) in (4, 5) else None

    def forward(self, inputs: Mapping[str, Tensor]) -> Values:
        values = {**self.state, **inputs, **self.new_caches(0, len(self._indices))}
        self.run(values, 0, len(self._indices))
        return self.outputs(values)

    def outputs(self, values: Values) -> Values:
        # A cache that is only handed through was never made.
        outputs = {name: values[name] for name in self.architecture.outputs if name in values}
        for name in self.shapes.cache_outputs.intersection(outputs):
            outputs[name].storage.relabel(Part.KV_CACHE)
        return outputs

    def run(self, values: Values, start: int, stop: int) -> None:
        """Run a stretch of layers, and the blocks among them through their wrappers."""
        for first, (last, wrapper) in sorted(self.wrappers.items()):
            if start <= first < stop:
                self.run_layers(values, start, first)
                self.process.enter_layer(self._indices[first])
                wrapper(values, first, last)
                start = last
        self.run_layers(values, start, stop)

    def run_layers(self, values: Values, start: int, stop: int) -> None:
        process, architecture, tensors = self.process, self.architecture, self.shapes.tensors
        before_any_layer = process.moment % LAYER + LAYER
        process.part = Part.ACTIVATIONS
        for position in range(start, stop):
            layer, index = architecture.layers[position], self._indices[position]
            process.moment = before_any_layer + index * LAYER
            call = Call(layer, architecture.shaped_like[position], tensors, architecture, process)
            made = len(process.buffers.sizes)
            if layer.kind == "Loop":
                body = partial(self.run_layers, values, architecture.loop_bodies[position], position)
                layers = range(self._indices[architecture.loop_bodies[position]], index)
                outputs = finish_loop(call, self.shapes.trip_counts[layer.attributes["node"]], values, body, layers)
            elif layer.kind == "Carry" and layer.output in values:  # the last iteration has handed it on
                outputs = ()
            else:
                outputs = run(call, *map(values.get, layer.inputs))
            if index not in self.results and outputs:
                self._describe(call, index, outputs, made)
            values.update(zip(layer.outputs, outputs, strict=False))
            del outputs
            values.pop("", None)  # outputs that the layer leaves out
            for name in architecture.releases[position]:
                values.pop(name, None)

    def tables(self) -> Tables:
        repeats, process = self.network.repeated_blocks.repeats if self.network.repeated_blocks else (), self.process
        tensors = self.network.shapes.tensors
        return Tables(
            self.network.architecture, repeats, self.types, self.results, tensors, process.buffers, process.saved_by
        )

    def _describe(self, call: Call, index: int, outputs: Sequence[Tensor], made: int) -> None:
        """`made` is how many buffers there were before the layer ran."""
        new, first = {}, None
        for name, output in zip(call.shaped_like, outputs, strict=False):
            if name:
                first, storage = first or output, output.storage
                if storage.buffer is not None and storage.buffer >= made:
                    new[storage.buffer] = storage.size
        assert first
        self.results[index] = first.shape, first.dtype, sum(new.values())
