"""Re-derive a batch size that the export baked in.

The graph is first walked at the batch that it was exported with. At another batch, an axis that differs from that
reference carries the batch, and each baked-in target is scaled along the axis that the batch lands on.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from calc.dtypes import Shape
from calc.graph.failures import Guess
from calc.graph.inference import check_possible, infer
from calc.graph.model import TensorInfo
from calc.graph.rederiving import Rederivation, changed_axes, spans_of
from calc.graph.rules import Call, Mismatch, Unknown
from calc.graph.walk import Walk

_BATCH_AXES = {"GRU": {4: 0, 5: 1, 6: 1}, "LSTM": {4: 0, 5: 1, 6: 1}, "RNN": {4: 0, 5: 1}}  # by input
_INDEXED = frozenset({"GatherElements", "GatherND", "ScatterElements", "ScatterND"})  # baked indices raise no error

Place = tuple[object, ...]  # a node that can be read in several ways, by its operator and shapes: layers share it
Reading = Mapping[Place, int]  # the way taken; 0, the default, is a Reshape's likeliest and leaves a constant alone


class Fork(NamedTuple):
    position: int  # in the walk
    place: Place
    ways: int


class Rebatch(Rederivation):
    adapted = _INDEXED | {"AveragePool", "Expand", "Reshape", "Resize", "Slice", "Tile"}

    def __init__(
        self, reference: Walk, baked: int, batch: int, reading: Reading, overrides: Mapping[str, Shape] | None = None
    ) -> None:
        super().__init__(reference, overrides)
        self._baked, self._batch, self._reading = baked, batch, reading
        self.forks: list[Fork] = []
        self.faults: list[int] = []  # where in the walk the batch was lost

    def adapt(self, call: Call) -> Sequence[TensorInfo] | None:
        if not (known := self.before(call)):
            return None
        op, (was, result) = call.node.op, known
        axes = changed_axes(was.shape, call[0].shape)
        if op in _INDEXED:
            return self._indexed(call, was, result)
        if not axes:
            return self._broadcast_constant(call, was, result) if op in ("Expand", "Tile") else self.unchanged(call)
        if len(axes) > 1 or call[0].shape[axes[0]] * self._baked != was.shape[axes[0]] * self._batch:
            return None
        (axis,) = axes
        if op == "Reshape":
            return self._reshaped(call, was.shape, axis, result.shape)
        if op == "Expand":
            axis += len(result.shape) - len(was.shape)
        if op == "Tile" or len(result.shape) <= axis or result.shape[axis] != was.shape[axes[0]]:
            return None
        return [self.result(call, self._scaled(result.shape, axis))]

    def recover(self, call: Call, mismatch: Mismatch) -> Sequence[TensorInfo]:
        """A constant that was folded at the baked batch, such as a class token, stands for one per sample."""
        if not all(name in self.reference for name in filter(None, (*call.node.inputs, *call.node.outputs))):
            return super().recover(call, mismatch)
        with suppress(Mismatch, Unknown):
            return infer(Call(call.node, call.operation, list(self._widened(call))))
        self.faults.append(len(self.nodes))
        self.guesses.append(Guess(call.node, "was exported for one batch size only, and is taken to run per sample"))
        outputs = [self._per_sample(self.reference.get(name, call[0])) for name in call.node.outputs]
        try:
            for output in outputs:
                check_possible(output)
        except Mismatch:
            return super().recover(call, mismatch)
        return outputs

    def guess(self, call: Call, trouble: Exception) -> Sequence[TensorInfo]:
        """What the file declares is for the baked batch."""
        outputs = super().guess(call, trouble)
        if not any(self._grew(name) for name in call.node.inputs):
            return outputs
        pairs = zip(outputs, map(self.reference.get, call.node.outputs), strict=True)
        return [self._per_sample(now) if was and was.shape == now.shape else now for now, was in pairs]

    def _grew(self, name: str) -> bool:
        return name in self.reference and self.reference[name].shape != self.tensors[name].shape

    def _scaled(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], -(-shape[axis] * self._batch // self._baked), *shape[axis + 1 :])

    def _per_sample(self, was: TensorInfo) -> TensorInfo:
        return TensorInfo(self._scaled(was.shape, 0) if was.shape else (), was.dtype, exact=False)

    def _way(self, place: Place, ways: int) -> int:
        if ways > 1:
            self.forks.append(Fork(len(self.nodes), place, ways))
        return min(self._reading.get(place, 0), ways - 1)

    def _reshaped(self, call: Call, was: Shape, axis: int, result: Shape) -> Sequence[TensorInfo] | None:
        if self.follows_sizes(call, 1):
            with suppress(Mismatch, Unknown):
                (computed,) = infer(call)
                if len(changed_axes(result, computed.shape)) == 1:
                    return [computed]
        target = call.optional(1)
        listed = [] if target is None or target.value is None else target.value.ravel().tolist()
        places = _places(was, axis, result, self._baked, listed.index(-1) if -1 in listed else None)
        if not places:
            return None
        place = places[self._way(("Reshape", was, axis, result), len(places))]
        return [self.result(call, self._scaled(result, place), target=1)]

    def _broadcast_constant(self, call: Call, was: TensorInfo, result: TensorInfo) -> Sequence[TensorInfo] | None:
        """`token.expand(batch, -1, -1)` leaves nothing but a leading extent that equals the baked batch."""
        if len(result.shape) < 2 or result.shape[0] != self._baked or self.follows_sizes(call, 1):
            return None
        if not (self._names_leading_extent(call) if call.node.op == "Expand" else was.shape[1:] == result.shape[1:]):
            return None
        if not self._way((call.node.op, was.shape, result.shape), 2):
            return None
        return [self.result(call, self._scaled(result.shape, 0), target=1 if call.node.op == "Expand" else None)]

    def _names_leading_extent(self, call: Call) -> bool:
        """PyTorch turns each -1 into 1 with a Where, and puts an Expand to all ones before a Tile."""
        target = call[1]
        if step := self.program.producers.get(call.node.inputs[1]):
            if step.node.op != "Where":
                return False
            target = self.tensors[step.node.inputs[-1]]
        readers = self.program.readers(call.node.outputs[0])
        if target.value is None or target.value.size < len(call[0].shape) or any(n.op == "Tile" for n in readers):
            return False
        return bool(target.value.flat[0] == self._baked)

    def _indexed(self, call: Call, was: TensorInfo, result: TensorInfo) -> Sequence[TensorInfo] | None:
        """Indices that were folded for the baked batch, or a constant that the batch is written into."""
        if not any(self._grew(name) for name in call.node.inputs) or result.shape[:1] != (self._baked,):
            return None
        with suppress(Mismatch):
            if infer(call)[0].shape == result.shape and was.shape[:1] == (self._baked,):
                return [self.result(call, self._scaled(result.shape, 0))]
        return None

    def _widened(self, call: Call) -> Iterator[TensorInfo | None]:
        before = [self.reference.get(name) for name in call.node.inputs]
        grown = {
            axis - len(was.shape): (was.shape[axis], now.shape[axis])
            for was, now in zip(before, call.inputs, strict=True)
            if was and now
            for axis in changed_axes(was.shape, now.shape)
        }
        for position, (was, now) in enumerate(zip(before, call.inputs, strict=True)):
            if was and now and was.shape == now.shape:
                if call.node.op in _BATCH_AXES:
                    axes = [axis for at, axis in _BATCH_AXES[call.node.op].items() if at == position]
                else:
                    rank = len(now.shape)
                    axes = [at + rank for at, (old, _) in grown.items() if -at <= rank and now.shape[at] == old]
                if axes and axes[0] < len(now.shape):
                    now = replace(now, shape=self._scaled(now.shape, axes[0]), value=None)
            yield now


@lru_cache(maxsize=4096)
def _places(was: Shape, axis: int, result: Shape, baked: int, inferred: int | None) -> tuple[int, ...]:
    """The axes of a Reshape's result that could take the batch from `axis` of its input, the likeliest first."""
    sources, spans = spans_of(was), spans_of(result)
    low, high = sources[axis]
    places = [at for at, (start, end) in enumerate(spans) if start <= high and end >= low and not result[at] % baked]
    # An axis of 1 is the batch's own, unless the input had that axis already.
    ones_before = sum(low <= start == end <= high for at, (start, end) in enumerate(sources) if at != axis)
    has_own_axis = baked > 1 or low == high or sum(result[at] == 1 for at in places) > ones_before

    def likelihood(at: int) -> tuple[bool, ...]:
        start, end = spans[at]
        own = has_own_axis and result[at] == baked
        overlaps = start < high and end > low
        holds_features = at == len(result) - 1
        return own, own and at == axis, overlaps, at == inferred, not holds_features, start == low

    return tuple(sorted(places, key=likelihood, reverse=True))
