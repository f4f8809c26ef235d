"""FSDP2: `fully_shard` on each block and on the root (torch/distributed/fsdp/_fully_shard).

Each GPU keeps a slice of every parameter. A unit's parameters are gathered for its forward and backward passes, the
next unit's are on their way meanwhile, and its gradients are summed into slices as soon as they are complete.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from calc.core.dtypes import UINT8
from calc.runtimes.pytorch.autograd import when_backward_returns_here
from calc.runtimes.pytorch.module import Values, Wrapper
from calc.runtimes.pytorch.strategies.single import Strategy
from calc.runtimes.pytorch.tensor import Tensor
from calc.traces.events import Part

_GATHERING, _SCATTERING = 1, 2  # streams: memory that one of them freed serves no other


@dataclass(eq=False)
class _Unit:
    names: list[str] = field(default_factory=list)
    before: "_Unit | None" = None  # in the forward pass
    whole: bool = False
    arriving: Tensor | None = None
    gradient: Tensor | None = None


class FullySharded(Strategy):
    reshard_after_forward = True

    def load(self) -> None:
        """As from the meta device: the whole model is never on one GPU."""
        self._shards: Values = {}
        for name in self.module.each(self.module.architecture.state_dict):
            whole = self.module.load(name)
            if self.module.architecture.state_dict[name].parameter:
                rows, *others = whole.shape or (1,)
                self._shards[name] = whole.new_result((-(-rows // self.scenario.gpus), *others))
                whole.storage.release()

    def wrap(self) -> None:
        network = self.module.architecture
        owned = set()
        previous = None
        for block in network.blocks:
            used = (name for layer in network.layers[block.start : block.stop] for name in layer.inputs)
            # A parameter that several layers share belongs to the root.
            own = [name for name in used if name in self._shards and len(network.readers[name]) == 1]
            if own:
                owned.update(own)
                previous = _Unit(own, previous)
                inner = self.module.wrappers.get(block.start, (0, self.module.run_layers))[1]
                self.module.wrappers[block.start] = block.stop, partial(self._run_unit, previous, inner)
        apart = {name for name in self._shards if network.pretrained and name not in network.readers}  # a vision tower
        self._root = _Unit([name for name in self._shards if name not in owned and name not in apart], previous)
        self._units: dict[_Unit, None] = {}  # those that have run, in order
        self._in_flight: Tensor | None = None  # the last collective's buffer, held until the next one has started
        self.note_that_all_gpus_are_alike()

    def optimised(self) -> Iterable[Tensor]:
        return map(self._shards.__getitem__, self.module.each(self.module.accumulators))

    def averaged(self) -> Iterable[Tensor]:
        return map(self._shards.__getitem__, self.module.each(self._shards))

    def forward(self, inputs: Values) -> Values:
        self._in_flight = self._gather(self._root)
        when_backward_returns_here(self.process, partial(self._after_backward, self._root, last=True))
        outputs = super().forward(inputs)
        self._in_flight = None
        when_backward_returns_here(self.process, partial(self._before_backward, self._root))
        return outputs

    def after_validation(self) -> None:
        for unit in self._units:
            self._reshard(unit)

    def zero_grad(self) -> None:
        for unit in self._units:
            unit.gradient = None

    def _run_unit(self, unit: _Unit, run: Wrapper, values: Values, start: int, stop: int) -> None:
        self._in_flight = self._gather(unit)
        when_backward_returns_here(self.process, partial(self._after_backward, unit))
        run(values, start, stop)
        if self.reshard_after_forward:
            self._reshard(unit)
        when_backward_returns_here(self.process, partial(self._before_backward, unit))

    def _before_backward(self, unit: _Unit) -> None:
        self._gather(unit)
        if unit.before and not unit.before.whole:
            unit.before.arriving = self._buffer(unit.before.names, _GATHERING, Part.WEIGHTS, self.scenario.gpus)

    def _after_backward(self, unit: _Unit, *, last: bool = False) -> None:
        self._reshard(unit)
        self._in_flight = None
        learnt = [name for name in unit.names if name in self.module.accumulators]
        self._in_flight = self._buffer(learnt, 0, Part.GRADIENTS, self.scenario.gpus)
        for name in learnt:
            self.module.accumulators[name].grad = None
        summed = self._buffer(learnt, _SCATTERING, Part.GRADIENTS)
        unit.gradient = unit.gradient or summed
        if last:
            self._in_flight = None

    def _gather(self, unit: _Unit) -> Tensor | None:
        """Make its parameters whole. Returns the buffer that they arrived in."""
        if unit.whole:
            return None
        self._units[unit] = None
        arrived = unit.arriving or self._buffer(unit.names, _GATHERING, Part.WEIGHTS, self.scenario.gpus)
        unit.whole, unit.arriving = True, None
        for name in unit.names:
            self.module.state[name].storage.reacquire(Part.WEIGHTS)
        return arrived

    def _reshard(self, unit: _Unit) -> None:
        unit.whole = False
        for name in unit.names:
            self.module.state[name].storage.release()

    def _buffer(self, names: Sequence[str], stream: int, part: Part, copies: int = 1) -> Tensor | None:
        if not names:
            return None
        self.process.stream = stream
        buffer = self._shards[names[0]].new_result((copies * sum(self._shards[name].bytes for name in names),), UINT8)
        self.process.stream = 0
        buffer.storage.relabel(part)
        if copies > 1:
            self.exchange(buffer.bytes)
        return buffer


class ShardedGradients(FullySharded):
    """ZeRO stage 2, as PyTorch has it: the parameters stay whole from their forward pass to their backward pass."""

    reshard_after_forward = False
