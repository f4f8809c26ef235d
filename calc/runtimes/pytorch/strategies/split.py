"""Consecutive layers on consecutive GPUs, as `device_map="balanced"` places them. The GPUs take turns."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from calc.core.errors import Error
from calc.devices.kernels.work import TRANSFER
from calc.runtimes.pytorch.autograd import needs_grad, record
from calc.runtimes.pytorch.module import Values
from calc.runtimes.pytorch.optimizers import RECIPES
from calc.runtimes.pytorch.strategies.single import Strategy
from calc.runtimes.pytorch.tensor import Tensor, empty
from calc.traces.events import Part


class SplitByLayers(Strategy):
    treats_blocks_alike = False

    def load(self) -> None:
        network = self.module.architecture
        self._stages = list(pairwise(_balanced(self._costs(), self._boundaries(), self.scenario.gpus)))
        self.process.logs += [[] for _ in self._stages[1:]]
        for gpu, (start, stop) in enumerate(self._stages):
            self.process.gpu = gpu
            for name in (name for layer in network.layers[start:stop] for name in layer.inputs):
                if name in network.state_dict and name not in self.module.state:
                    self.module.load(name)
        self.process.gpu = 0
        for name in [name for name in network.state_dict if name not in self.module.state]:  # no layer reads them
            self.module.load(name)
        firsts = ", ".join(network.layers[start].name for start, _ in self._stages[1:])
        self.process.note(f"The model is taken to be split before {firsts}, so that the GPUs hold about as much.")

    def forward(self, inputs: Values) -> Values:
        values = {**self.module.state, **inputs}
        for gpu, stage in enumerate(self._stages):
            self.process.gpu = gpu
            values = self.module.new_caches(*stage) | values
        for gpu, (start, stop) in enumerate(self._stages):
            layers = self.module.architecture.layers[start:stop]
            self.process.gpu, self.process.part = gpu, Part.ACTIVATIONS
            self.process.enter_layer(start)
            for name in (name for layer in layers for name in layer.inputs):
                if name in values and values[name].storage.gpu != gpu:
                    values[name] = _moved_here(values[name])
            self.module.run(values, start, stop)
        self.process.gpu = 0
        return self.module.outputs(values)

    def _boundaries(self) -> list[int]:
        """Where a stage may start: at a layer with weights, but never inside a block."""
        network = self.module.architecture
        blocks = network.blocks if self.scenario.checkpoints else network.named_blocks
        inside = {index for block in blocks for index in range(block.start + 1, block.stop)}
        inside |= {index for loop, start in network.loop_bodies.items() for index in range(start + 1, loop + 1)}
        weighted = {index for index, layer in enumerate(network.layers) if network.state_dict.keys() & layer.inputs}
        places = sorted((weighted - inside | {block.start for block in blocks}) - {0})
        if len(places) < self.scenario.gpus - 1:
            most = len(places) + 1
            raise Error(f"This model can be split into {most} parts at most. Use fewer GPUs, or another strategy.")
        return places

    def _costs(self) -> list[int]:
        """What each layer holds for the whole step, from a run on one GPU."""
        alone, graph = self.on_one_gpu(), self.module.shapes
        costs = {run.name: run.saved_bytes for run in alone.layers()}
        for layer in self.module.architecture.layers:
            costs[layer.name] += sum(
                graph.tensors[name].bytes for name in graph.cache_inputs.intersection(layer.inputs)
            )
        copies = 2 + RECIPES[self.scenario.optimizer_used].state_copies if self.scenario.training else 1
        for row in alone.weights():
            if row.layer:
                costs[row.layer] += row.bytes * (copies if row.trainable else 1)
        return list(costs.values())


def _moved_here(x: Tensor) -> Tensor:
    source = x.storage.gpu
    copy = empty(x.process, x.shape, x.dtype)
    x.process.launch(TRANSFER, 0, x.bytes * (1 + needs_grad(x)))
    return record(copy, [x], lambda grad, _: [empty(grad.process, grad.shape, grad.dtype, gpu=source)])


def _balanced(costs: Sequence[int], places: list[int], parts: int) -> list[int]:
    """The bounds of the stages whose costliest is cheapest."""
    totals = [0, *accumulate(costs)]

    def bounds(most: int) -> list[int]:
        """Each stage as long as `most` allows, leaving a place for every later one."""
        chosen, index = [0], -1
        for later in range(parts - 2, -1, -1):
            index += 1
            while index + 1 < len(places) - later and totals[places[index + 1]] - totals[chosen[-1]] <= most:
                index += 1
            chosen.append(places[index])
        return [*chosen, len(costs)]

    def suffices(most: int) -> bool:
        return all(totals[stop] - totals[start] <= most for start, stop in pairwise(bounds(most)))

    return bounds(bisect_left(range(min(totals[-1], 2**62) + 1), True, key=suffices))
