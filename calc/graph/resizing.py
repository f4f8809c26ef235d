"""Re-derive an image size or a length that the export baked in, where the graph leaves no doubt."""

from collections.abc import Iterator, Sequence
from math import prod

from calc.dtypes import Shape
from calc.graph.inference import infer
from calc.graph.model import TensorInfo
from calc.graph.rederiving import Rederivation, changed_axes
from calc.graph.rules import Call, Mismatch
from calc.graph.rules.indexing import slices
from calc.units import format_shape


class Resize(Rederivation):
    adapted = frozenset({"AveragePool", "Expand", "Gather", "GatherND", "Reshape", "Resize", "ScatterND", "Slice"})

    def adapt(self, call: Call) -> Sequence[TensorInfo] | None:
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
        elif op == "Expand":
            shape = None
        elif op == "Slice":
            shape = self._sliced(call, was.shape, result.shape, axes)
        else:
            self._check_indices(call, was.shape, axes)
            shape = None
        return None if shape is None else [self.result(call, shape, target=1 if op == "Reshape" else None)]

    def _reshaped(self, call: Call, was: Shape, result: Shape) -> Shape | None:
        """Axes that are kept or merged follow the input. How a changed one is to be split, nothing tells."""
        if self.follows_sizes(call, 1) or 0 in was:
            return None
        now, extents = call[0].shape, list(result)
        target = call.integers(1, "shape")
        for sources, places in _groups(was, result):
            if all(was[axis] == now[axis] for axis in sources):
                continue
            wide = [at for at in places if result[at] != 1] or list(places)
            if [was[axis] for axis in sources] == [result[at] for at in places]:
                extents[places.start : places.stop] = now[sources.start : sources.stop]
            elif len(wide) == 1 and (was[sources.start] != 1 or len(sources) == 1 or result[wide[0]] != 1):
                extents[wide[0]] = prod(now[axis] for axis in sources)
            elif len(free := [at for at in places if target[at] == -1]) == 1 and len(sources) > 1 and free == wide[:1]:
                extents[free[0]] = prod(now[axis] for axis in sources) // prod(result[at] for at in wide[1:])
            else:
                raise _baked(call, result)
        if prod(extents) != prod(now):
            raise _baked(call, result)
        return tuple(extents)

    def _interpolated(self, call: Call, result: Shape) -> Shape | None:
        """A baked target is taken to be the size of the tensors that had that size in the reference."""
        if not call.integers(3) or self.follows_sizes(call, 3):
            return None
        matches = {
            now.shape[2:]
            for name, now in self.tensors.items()
            if (was := self.reference.get(name)) and was.shape[2:] == result[2:] and was.shape[0] == result[0]
            if name in self.program.producers or name in self.program.main.inputs
        }
        if len(matches) != 1 or len(result) < 3:
            raise _baked(call, result)
        return call[0].shape[:2] + matches.pop()

    def _sliced(self, call: Call, was: Shape, result: Shape, axes: list[int]) -> Shape | None:
        if self.follows_sizes(call, 1) or self.follows_sizes(call, 2):
            return None
        extents, cuts = list(infer(call)[0].shape), slices(call)
        for axis in axes:
            cut = cuts[axis]
            if result[axis] == was[axis]:
                extents[axis] = call[0].shape[axis]
            elif result[axis] != 1 and cut.stop is not None and (0 <= cut.stop <= was[axis] or abs(cut.start) > 2):
                raise _baked(call, result)  # a crop or a roll, at places that were worked out from the size
        return tuple(extents)

    def _check_indices(self, call: Call, was: Shape, axes: list[int]) -> None:
        """Several baked indices along an axis that changed would still pick the old places."""
        indices = call[1]
        along = call.node.op != "Gather" or call.axis(len(was)) in axes
        same = (before := self.reference.get(call.node.inputs[1])) and before.shape == indices.shape
        if along and same and prod(indices.shape) > 1:
            raise _baked(call, indices.shape)


def _baked(call: Call, shape: Shape) -> Mismatch:
    return Mismatch(f"has {format_shape(shape)} baked in, which doesn't carry over to {format_shape(call[0].shape)}")


def _groups(first: Shape, second: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements in two shapes of one tensor."""
    left = right = 0
    while left < len(first) or right < len(second):
        start, sizes = (left, right), [1, 1]
        if left < len(first) and right < len(second) and (first[left] == 1) == (second[right] == 1):
            sizes, left, right = [first[left], second[right]], left + 1, right + 1
        elif left < len(first) and (first[left] == 1 or right == len(second)):
            left += 1
        else:
            right += 1
        while sizes[0] != sizes[1]:
            if sizes[0] < sizes[1]:
                sizes[0], left = sizes[0] * first[left], left + 1
            else:
                sizes[1], right = sizes[1] * second[right], right + 1
        yield range(start[0], left), range(start[1], right)
