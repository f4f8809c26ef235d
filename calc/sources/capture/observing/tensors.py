"""Small things about tensors and the containers that hold them."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from calc.core.dtypes import DType, Shape
from calc.sources.capture.recording import dtype_named

CARD = torch.device("meta")  # stands for the GPU; what the module's code puts on the CPU stays there
Path = tuple[str | int, ...]


@cache
def dtype_of(dtype: torch.dtype) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."))


def stand_in(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype or like.dtype, device=CARD)


def memory_of(tensor: Tensor) -> int:
    """The same for tensors that share a storage, though on the meta device it has no address."""
    return int(tensor.untyped_storage()._cdata)


def resized(x: Tensor, shape: Shape) -> Tensor:
    """Cropped, or repeated."""
    for axis, extent in enumerate(shape):
        if extent != x.shape[axis]:
            x = x.index_select(axis, torch.arange(extent) % x.shape[axis]) if x.shape[axis] else x.new_zeros(shape)
    return x


def children(value: Any) -> list[tuple[str | int, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name)) for each in fields(value)]
    return []


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in what a module takes or returns."""
    if isinstance(value, Tensor):
        yield path, value
    for key, child in children(value):
        yield from leaves(child, (*path, key))


def with_leaves(value: Any, change: Callable[[Path, Tensor], Tensor], path: Path = ()) -> Any:
    """A copy with other tensors in it."""
    if isinstance(value, Tensor):
        return change(path, value)
    changed = {key: with_leaves(child, change, (*path, key)) for key, child in children(value)}
    if not changed:
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(changed.values())
    other: Any = copy(value)
    for key, child in changed.items():
        if isinstance(value, Mapping):
            other[key] = child
        else:
            object.__setattr__(other, str(key), child)
    return other
