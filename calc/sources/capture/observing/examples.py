"""The example inputs: their names, which of their axes may be free, and the same inputs at other sizes."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from calc.core.dtypes import Shape
from calc.sources.capture.observing.tensors import Path, leaves, with_leaves
from calc.sources.capture.recording import Extent, evaluated

_SPATIAL = {4: ("height", "width"), 5: ("depth", "rows", "columns")}  # by the input's rank
_ODD_MOVES = ((37, 59, 23), (102, 43, 78), (191, 150, 45))  # for each of three passes and three axes
_EVEN_MOVES = ((1, 2, 3), (3, 1, 2), (4, 7, 1))
Sizes = Mapping[str, int]


class Examples:
    def __init__(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], sequence_first: bool = False
    ) -> None:
        self._positional = _parameter_names(module, len(arguments))
        self._given = dict(zip(self._positional, arguments, strict=True)) | keywords
        self.extents: dict[str, int] = {}  # of each axis that may be free
        self.groups: list[tuple[str, ...]] = []  # axes that are tried together
        self.axes: dict[Path, tuple[Extent, ...]] = {}
        tensors = dict(leaves(self._given))
        batch, self._per_sample = _batch(self._given, tensors)
        if sequence_first:
            batch, self._per_sample = next(iter(tensors.values())).shape[1], []
        if batch:
            self._add({"batch": batch})
        for path, tensor in sorted(tensors.items(), key=lambda item: -item[1].ndim):
            if sequence_first and tensor.shape[1:2] == (batch,):
                first, second, *rest = self._axes_of(path, tensor.transpose(0, 1))
                self.axes[path] = (second, first, *rest)
            else:
                self.axes[path] = self._axes_of(path, tensor)

    def at(
        self, sizes: Sizes, stand_in_for: Callable[[str, Tensor, Shape], Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Positional and named arguments."""
        given, count = dict(self._given), self.extents.get("batch", 1)
        for name in self._per_sample:
            given[name] = type(given[name])(given[name][index % count] for index in range(sizes["batch"]))
        same: dict[int, Tensor] = {}  # labels are often the very tensor that the ids are

        def change(path: Path, tensor: Tensor) -> Tensor:
            if path[0] in self._per_sample or id(tensor) not in same:
                same[id(tensor)] = stand_in_for(name_of(path), tensor, evaluated(self.axes_at(path), sizes))
            return same[id(tensor)]

        given = with_leaves(given, change)
        return [given.pop(name) for name in self._positional], given

    def axes_at(self, path: Path) -> tuple[Extent, ...]:
        if path[0] in self._per_sample:
            path = (path[0], int(path[1]) % self.extents["batch"], *path[2:])
        return self.axes[path]

    def by_sample(self, names: Sequence[str], sizes: Sizes) -> tuple[tuple[str, ...], ...]:
        """Those of a pass's inputs that are in lists with an item for each sample."""
        count = sizes["batch"] if self._per_sample else 0
        items = (tuple(f"{name}.{index}." for name in self._per_sample) for index in range(count))
        return tuple(tuple(name for name in names if f"{name}.".startswith(each)) for each in items)

    def _add(self, extents: Sizes) -> tuple[str, ...]:
        self.extents.update(extents)
        self.groups.append(tuple(extents))
        return tuple(extents)

    def _axes_of(self, path: Path, tensor: Tensor) -> tuple[Extent, ...]:
        shape = tuple(tensor.shape)
        if path[0] in self._per_sample or not shape or shape[0] != self.extents.get("batch"):
            return shape
        for group in self.groups[1:]:  # a mask or a target that goes with an earlier input
            known = tuple(self.extents[axis] for axis in group)
            if len(group) > 1 and len(shape) > len(group) and shape[-len(group) :] == known:
                return ("batch", *shape[1 : -len(group)], *group)
            if len(group) == 1 and len(shape) in (2, 3) and shape[1:2] == known:
                return ("batch", *group, *shape[2:])
        if 0 in shape or len(shape) not in (2, 3, *_SPATIAL):
            return ("batch", *shape[1:])
        if len(shape) == 5 and shape[2] in (1, 3) and shape[1] > 4:  # a clip, with its frames before its channels
            frames, *sides = self._new_axes(path, _SPATIAL[5], (shape[1], *shape[3:]))
            return ("batch", frames, shape[2], *sides)
        if len(shape) in _SPATIAL:
            return ("batch", shape[1], *self._new_axes(path, _SPATIAL[len(shape)], shape[2:]))
        if len(shape) == 3 and shape[2] > 8 * shape[1]:  # channels, then a long signal
            return ("batch", shape[1], *self._new_axes(path, ("sequence",), shape[2:]))
        return ("batch", *self._new_axes(path, ("sequence",), shape[1:2]), *shape[2:])

    def _new_axes(self, path: Path, names: tuple[str, ...], extents: Shape) -> tuple[str, ...]:
        prefix = f"{name_of(path)}." if names[0] in self.extents else ""
        return self._add({prefix + name: extent for name, extent in zip(names, extents, strict=True)})


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def other_sizes(group: tuple[str, ...], sizes: Sizes) -> Iterator[tuple[int, list[Sizes]]]:
    """Ways to vary some axes, the most telling first: the step in which each goes, and three sizes."""
    if group == ("batch",):
        yield 1, [{"batch": sizes["batch"] * factor} for factor in (2, 3, 5)]
        return
    for step, moves in ((1, _ODD_MOVES), (32, _EVEN_MOVES), (128, _EVEN_MOVES)):
        # A long signal has to grow by more than the stride of the network that shortens it.
        scale = {axis: step * (1 + 2 * (sizes[axis] // 2048)) for axis in group}
        yield step, [{axis: sizes[axis] + scale[axis] * each[at] for at, axis in enumerate(group)} for each in moves]
    if len(group) == 1 and sizes[group[0]] >= 8:  # it may be as long as the model's positions allow
        yield 1, [{group[0]: sizes[group[0]] * share // 100} for share in (83, 61, 43)]


def _batch(given: Mapping[str, Any], tensors: Mapping[Path, Tensor]) -> tuple[int | None, list[str]]:
    """The batch, and the arguments that are lists with an item for each sample, as detectors take them."""
    sized = {path: tensor for path, tensor in tensors.items() if tensor.ndim}
    if not sized:
        return None, []
    first, tensor = next(iter(sized.items()))
    lists = {name: each for name, each in given.items() if isinstance(each, list | tuple) and any(leaves(each))}
    images = first[0] in lists and len(first) == 2 and tensor.ndim == 3 and len(tensor) in (1, 3)
    batch = len(lists[str(first[0])]) if images else len(tensor)
    return batch or None, [
        name
        for name, items in lists.items()
        if len(items) == batch
        and (images or isinstance(items[0], Mapping) or any(each.shape[:1] != (batch,) for _, each in leaves(items)))
    ]


def _parameter_names(module: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *(f"input_{index}" for index in range(len(names), count))]
