"""Re-derive an image size or a length that the export baked in, where the graph leaves no doubt."""

from collections.abc import Sequence
from math import prod

from calc.core.dtypes import Shape
from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.resizing.static_shapes import Rederivation, changed_axes, spans_of
from calc.sources.onnx.shapes.inference import infer
from calc.sources.onnx.shapes.rules import Mismatch, NodeCall
from calc.sources.onnx.shapes.rules.indexing import slices


class Resize(Rederivation):
    adapted = frozenset({"AveragePool", "Gather", "GatherND", "Reshape", "Resize", "ScatterND", "Slice"})

    def adapt(self, call: NodeCall) -> Sequence[TensorInfo] | None:
        if not (known := self.before(call)):
            return None
        was, result = known
        axes = changed_axes(was.shape, call[0].shape)
        op = call.node.op
        if op == "Resize":
            shape = self._interpolated(call, result.shape)
        elif not axes:
            return None
        elif op == "Reshape":
            shape = self._reshaped(call, was.shape, result.shape)
        elif op == "AveragePool":  # an adaptive pool to 1×1 is exported as a window that covers its whole input
            whole = call.attributes.get("kernel_shape") == was.shape[2:] and prod(result.shape[2:]) == 1
            shape = call[0].shape[:2] + result.shape[2:] if whole and prod(was.shape[2:]) > 1 else None
        elif op == "Slice":
            shape = self._sliced(call, was.shape, result.shape, axes)
        else:
            self._check_indices(call, was.shape, axes)
            shape = None
        return None if shape is None else [self.result(call, shape, target=1 if op == "Reshape" else None)]

    def _reshaped(self, call: NodeCall, was: Shape, result: Shape) -> Shape | None:
        """An axis that is kept, or merged with others, follows the input. How to split one anew, nothing tells."""
        if self.follows_sizes(call, 1) or 0 in was:
            return None
        if 0 in result:
            raise _baked(call, result)
        now, extents, spans = call[0].shape, list(result), spans_of(result)
        for axis, (low, high) in enumerate(spans_of(was)):
            if was[axis] == now[axis]:
                continue
            places = [at for at, (start, end) in enumerate(spans) if not low % start and not end % high]
            if len(places) > 1:  # it was 1, so it takes the first axis of 1 that is still free
                places = [at for at in places if extents[at] == 1][:1]
            if not places:
                raise _baked(call, result)
            extents[places[0]] = extents[places[0]] // was[axis] * now[axis]
        if prod(extents) != prod(now):
            raise _baked(call, result)
        return tuple(extents)

    def _interpolated(self, call: NodeCall, result: Shape) -> Shape | None:
        """A baked target is taken to be the size of the tensors that had that size in the reference."""
        if not call.integers(3) or self.follows_sizes(call, 3):
            return None
        if len(result) < 3:
            raise _baked(call, result)
        matches = {
            now.shape[2:]
            for name, now in self.tensors.items()
            if (was := self.reference.get(name)) and was.shape[2:] == result[2:] and was.shape[:1] == result[:1]
            if name in self.program.producers or name in self.program.main.inputs
        }
        if len(matches) != 1:
            raise _baked(call, result)
        return call[0].shape[:2] + matches.pop()

    def _sliced(self, call: NodeCall, was: Shape, result: Shape, axes: list[int]) -> Shape | None:
        if self.follows_sizes(call, 1) or self.follows_sizes(call, 2):
            return None
        if len(result) < len(was):  # the reference's was a guess
            raise _baked(call, result)
        extents, cuts = list(infer(call)[0].shape), slices(call)
        for axis in axes:
            cut = cuts[axis]
            if result[axis] == was[axis]:
                extents[axis] = call[0].shape[axis]
            elif result[axis] != 1 and cut.stop is not None and (0 <= cut.stop <= was[axis] or abs(cut.start) > 2):
                raise _baked(call, result)  # a crop or a roll, at places that were worked out from the size
        return tuple(extents)

    def _check_indices(self, call: NodeCall, was: Shape, axes: list[int]) -> None:
        """Several baked indices along an axis that changed would still pick the old places."""
        indices = call[1]
        along = call.node.op != "Gather" or call.axis(len(was)) in axes
        same = (before := self.reference.get(call.node.inputs[1])) and before.shape == indices.shape
        if along and same and prod(indices.shape) > 1:
            raise _baked(call, indices.shape)


def _baked(call: NodeCall, shape: Shape) -> Mismatch:
    return Mismatch(f"has {format_shape(shape)} baked in, which can't be re-derived for {format_shape(call[0].shape)}")
