"""Re-derive a batch size that the export baked in.

The graph is first walked at the batch that it was exported with. At another batch, an axis that differs from that
reference carries the batch, and each baked-in target is scaled along the axis that the batch lands on.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from calc.core.dtypes import Shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.failures import Guess
from calc.sources.onnx.resizing.static_shapes import Rederivation, changed_axes, spans_of
from calc.sources.onnx.shapes.inference import check_possible, infer
from calc.sources.onnx.shapes.propagation import Walk
from calc.sources.onnx.shapes.rules import Mismatch, NodeCall, Unknown

_BATCH_AXES = {"GRU": {4: 0, 5: 1, 6: 1}, "LSTM": {4: 0, 5: 1, 6: 1}, "RNN": {4: 0, 5: 1}}  # by input
_INDEXED = frozenset({"GatherElements", "GatherND", "ScatterElements", "ScatterND"})  # baked indices raise no error
_BROADCASTING = frozenset({"Add", "And", "Div", "Equal", "Max", "Min", "Mul", "Or", "Sub", "Where"})

Place = tuple[object, ...]  # a node that can be read in several ways, by its operator and shapes: layers share it
Reading = Mapping[Place, int]  # the way taken; 0, the default, is a Reshape's likeliest and leaves a constant alone


class Fork(NamedTuple):
    position: int  # in the walk
    place: Place
    ways: int


class Rebatch(Rederivation):
    adapted = _INDEXED | {"AveragePool", "Expand", "Gather", "Reshape", "Resize", "Slice", "Tile"}

    def __init__(
        self, reference: Walk, baked: int, batch: int, reading: Reading, overrides: Mapping[str, Shape] | None = None
    ) -> None:
        super().__init__(reference, overrides)
        self._baked, self._batch, self._reading = baked, batch, reading
        self.forks: list[Fork] = []
        self.faults: list[int] = []  # where in the walk the batch was lost
        if batch == 1:  # it would broadcast against a constant that has the baked batch, and raise no error
            self.adapted |= _BROADCASTING

    def adapt(self, call: NodeCall) -> Sequence[TensorInfo] | None:
        op = call.node.op
        if op in _BROADCASTING:
            return self._with_constants_widened(call)
        if not (known := self.before(call)):
            return None
        was, result = (tensor.shape for tensor in known)
        if op in _INDEXED:
            return self._indexed(call, was, result)
        if not (axes := changed_axes(was, call[0].shape)):
            if op in ("Expand", "Tile"):
                return self._broadcast_constant(call, was, result)
            return None if op == "Gather" else self.unchanged(call)
        axis, *others = axes
        if others or call[0].shape[axis] * self._baked != was[axis] * self._batch:
            return None
        if op == "Reshape":
            return self._reshaped(call, was, axis, result)
        if op == "Gather":
            return self._gathered(call, was, axis, result)
        place = axis + len(result) - len(was)
        if op == "Tile" or place < 0 or result[place] != was[axis]:
            return None
        return [self.result(call, self._scaled(result, place))]

    def recover(self, call: NodeCall, mismatch: Mismatch) -> Sequence[TensorInfo]:
        if not self._in_reference(call):
            return super().recover(call, mismatch)
        with suppress(Mismatch, Unknown):
            return self._with_constants_widened(call)
        try:
            return self._lose_batch(call)
        except Mismatch:
            return super().recover(call, mismatch)

    def guess(self, call: NodeCall, trouble: Exception) -> Sequence[TensorInfo]:
        """What the file declares is for the baked batch, and so is all that follows where the batch was lost."""
        outputs = super().guess(call, trouble)
        if self._in_reference(call) and any(map(self._grew, call.node.inputs)):
            pairs = zip(call.node.outputs, outputs, strict=True)
            if isinstance(trouble, Mismatch) or all(
                self.reference[name].shape == now.shape for name, now in pairs if name
            ):
                with suppress(Mismatch):
                    return self._per_sample(call)
        return outputs

    def _in_reference(self, call: NodeCall) -> bool:
        return all(name in self.reference for name in (*call.node.inputs, *call.node.outputs) if name)

    def _lose_batch(self, call: NodeCall) -> Sequence[TensorInfo]:
        self.faults.append(len(self.nodes))
        self.guesses.append(Guess(call.node, "was exported for one batch size only, and is taken to run per sample"))
        return self._per_sample(call)

    def _per_sample(self, call: NodeCall) -> Sequence[TensorInfo]:
        before = (self.reference.get(name) or call[0] for name in call.node.outputs)
        outputs = [TensorInfo(was.shape and self._scaled(was.shape, 0), was.dtype, exact=False) for was in before]
        for output in outputs:
            check_possible(output)
        return outputs

    def _with_constants_widened(self, call: NodeCall) -> Sequence[TensorInfo]:
        """A constant that was folded at the baked batch, such as a class token, stands for one per sample."""
        return infer(NodeCall(call.node, call.operation, list(self._widened(call))))

    def _grew(self, name: str) -> bool:
        return name in self.reference and self.reference[name].shape != self.tensors[name].shape

    def _scaled(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], -(-shape[axis] * self._batch // self._baked), *shape[axis + 1 :])

    def _way(self, place: Place, ways: int) -> int:
        if ways > 1:
            self.forks.append(Fork(len(self.nodes), place, ways))
        return min(self._reading.get(place, 0), ways - 1)

    def _reshaped(self, call: NodeCall, was: Shape, axis: int, result: Shape) -> Sequence[TensorInfo] | None:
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

    def _gathered(self, call: NodeCall, was: Shape, axis: int, result: Shape) -> Sequence[TensorInfo] | None:
        """Baked indices along the batch pick from each sample (`x[arange(batch), last]`), or unwrap the only one."""
        indices = call[1].shape
        if call.axis(len(was)) != axis or self._grew(call.node.inputs[1]):
            return None
        if indices[:1] == (self._baked,) and axis < len(result):
            return [self.result(call, self._scaled(result, axis))]
        unwraps = was[axis] == 1 and not indices and call[0].dtype.floating and len(result) > 1
        return self._lose_batch(call) if unwraps else None

    def _broadcast_constant(self, call: NodeCall, was: Shape, result: Shape) -> Sequence[TensorInfo] | None:
        """`token.expand(batch, -1, -1)` leaves nothing but a leading extent that equals the baked batch."""
        expands = call.node.op == "Expand"
        if self.follows_sizes(call, 1):
            target = tuple(call.integers(1))  # a recurrent layer's zero state is stored at the baked batch
            stored_whole = expands and was == result and len(changed_axes(was, target)) == 1
            return [self.result(call, target)] if stored_whole else None
        if len(result) < 2 or result[0] != self._baked:
            return None
        if not (self._names_leading_extent(call) if expands else was[1:] == result[1:]):
            return None
        if not self._way((call.node.op, was, result), 2):
            return None
        return [self.result(call, self._scaled(result, 0), target=1 if expands else None)]

    def _names_leading_extent(self, call: NodeCall) -> bool:
        """PyTorch turns each -1 into 1 with a Where, and puts an Expand to all ones before a Tile."""
        target = call[1]
        if step := self.program.producers.get(call.node.inputs[1]):
            if step.node.op != "Where" or not any(step.node.inputs[-1:]):
                return False
            target = self.tensors[step.node.inputs[-1]]
        readers = self.program.readers(call.node.outputs[0])
        if (
            target.value is None
            or target.value.size < max(1, len(call[0].shape))
            or any(n.op == "Tile" for n in readers)
        ):
            return False
        return bool(target.value.flat[0] == self._baked)

    def _indexed(self, call: NodeCall, was: Shape, result: Shape) -> Sequence[TensorInfo] | None:
        """Indices that were folded for the baked batch, or a constant that the batch is written into."""
        batch_first = was[:1] == result[:1] == (self._baked,)
        if batch_first and any(map(self._grew, call.node.inputs)) and infer(call)[0].shape == result:
            return [self.result(call, self._scaled(result, 0))]
        return None

    def _widened(self, call: NodeCall) -> Iterator[TensorInfo | None]:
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
