"""What each axis of each input stands for, from its name, its place and what reads it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from calc.network.shapes import Input
from calc.sources.onnx.program import Program
from calc.sources.onnx.reading.value_info import UNKNOWN_RANK, UNNAMED
from calc.sources.onnx.resizing.kv_cache import RECURRENT, is_cache_input


class Role(StrEnum):
    BATCH = "batch"
    DEPTH = "depth"  # slices of a volume, or frames of a clip
    HEIGHT = "height"
    WIDTH = "width"
    SEQUENCE = "sequence"
    CONTEXT = "context"
    TOTAL = "context + sequence"


Meaning = str | None  # a Role, the name of some other free axis, or None for a fixed one that no control sets
Extents = Mapping[str, int]  # by meaning


class Axis(NamedTuple):
    meaning: Meaning
    baked: int | None  # None where it is free


_ROLE_BY_NAME = (
    (Role.BATCH, r"batch|^(b|n|bs|bsz)$"),
    (Role.TOTAL, r"total|(past|cache).*\+|\+.*(past|cache)"),
    (Role.CONTEXT, r"past|cache|kv_|max_seq"),
    (Role.HEIGHT, r"height|^(h|rows)$|_h$"),
    (Role.WIDTH, r"width|^(w|cols)$|_w$"),
    (Role.SEQUENCE, r"seq|len|time|token|sample|phoneme|^(t|s|l)$"),
)
_NOT_A_CONTROL = re.compile(r"channel|feature|choice|mel|head|point|label|class|box|mask|dim$")
_CHANNELS = (1, 2, 3, 4)


class Axes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.inputs = [self._with_rank(each) for each in program.inputs]
        self.caches = frozenset(each.name for each in self.inputs[1:] if is_cache_input(each, program))
        plain = [each for each in self.inputs if each.name not in self.caches]
        self._primary = max(plain, key=lambda each: len(each.axes) > 1, default=None)
        self._has_tokens = any(_holds_tokens(each) for each in plain)
        self._symbols: dict[int | str, str] = {}  # a named axis means the same in every input
        ranked = sorted(self.inputs, key=lambda each: (each is not self._primary, each.name in self.caches))
        meanings = {each.name: self._meanings(each) for each in ranked}
        if any(Role.CONTEXT in meanings[name] for name in self.caches):
            for each in plain:
                if meanings[each.name][-1:] == [Role.SEQUENCE] and self._covers_cache(each):
                    meanings[each.name][-1] = Role.TOTAL
        axes = _agreed({each.name: list(map(_axis, meanings[each.name], each.axes)) for each in ranked})
        self.by_input = {each.name: axes[each.name] for each in self.inputs}
        # Each meaning, with the extent that is baked in for it, if any.
        self.baked = {axis.meaning: axis.baked for each in self.by_input.values() for axis in each if axis.meaning}

    def _with_rank(self, each: Input) -> Input:
        """An input without a declared shape gets the rank that its first reader takes."""
        if each.axes != UNKNOWN_RANK:
            return each
        kernels = (
            node.attributes.get("kernel_shape") for node in self._program.readers(each.name) if "Conv" in node.op
        )
        ranks = (len(kernel) + 2 if isinstance(kernel, tuple) else 4 for kernel in kernels)
        return replace(each, axes=(UNNAMED,) * next(ranks, 2))

    def _meanings(self, each: Input) -> list[Meaning]:
        cache = each.name in self.caches
        named = [self._by_name(axis) for axis in each.axes]
        placed = self._cache_layout(each, named) if cache else self._layout(each, named)
        meanings: list[Meaning] = []
        for position, (axis, by_name, by_place) in enumerate(zip(each.axes, named, placed, strict=True)):
            meaning = by_name or (None if by_place in named else by_place)
            if meaning in (Role.SEQUENCE, Role.CONTEXT, Role.TOTAL):  # their names are often wrong
                grows = cache and "encoder" not in f"{each.name} {axis}"
                meaning = Role.CONTEXT if grows else None if self._is_spectrogram(each) else Role.SEQUENCE
            if meaning == Role.BATCH and Role.BATCH in meanings:
                meaning = None
            if isinstance(axis, str):
                meaning = meaning or (axis if axis not in (UNNAMED, *Role) else f"axis {position} of {each.name}")
                if axis != UNNAMED and by_name not in (Role.CONTEXT, Role.TOTAL):
                    self._symbols.setdefault(axis, meaning)
            meanings.append(meaning)
        return meanings

    def _by_name(self, axis: int | str) -> Meaning:
        if isinstance(axis, int) or axis in self._symbols:
            return self._symbols.get(axis)
        return _role_by_name(axis) or (axis if _NOT_A_CONTROL.search(axis.lower()) else None)

    def _layout(self, each: Input, named: Sequence[Meaning]) -> Sequence[Meaning]:
        axes, rank, primary = each.axes, len(each.axes), each is self._primary
        free = [isinstance(axis, str) for axis in axes]
        if rank < 2:
            tokens = primary and not each.dtype.floating
            return [Role.SEQUENCE if tokens else None if primary and not any(free) else self._batch(each, 0)][:rank]
        batch = self._batch(each, 0)
        if self._is_time_major(each):
            return [Role.SEQUENCE, self._batch(each, 1), None][:rank]
        if rank == 2:
            like_tokens = not each.dtype.floating and axes[1:] == self._primary_axes[1:2]
            return [batch, Role.SEQUENCE if free[1] or like_tokens else None]
        if "mask" in each.name.lower() and not primary and len(self._primary_axes) < 4 and self._has_tokens:
            return [batch, *[None] * (rank - 3), *(Role.SEQUENCE if is_free else None for is_free in free[-2:])]
        if rank == 3:
            return self._three_axes(each, named, batch)
        if not self._is_image(each):
            return [batch, *[None] * (rank - 1)]
        channels_last = axes[-1] in _CHANNELS and axes[1] not in _CHANNELS
        leading: list[Meaning] = [batch, *[None] * (rank - 3 - channels_last)]
        if rank == 5:
            frames_first = channels_last or axes[2] in _CHANNELS or "channel" in str(axes[2]).lower()
            if axes[at := 1 if frames_first else 2] not in _CHANNELS:
                leading[at] = Role.DEPTH
        return [*leading, Role.HEIGHT, Role.WIDTH, *[None] * channels_last]

    def _three_axes(self, each: Input, named: Sequence[Meaning], batch: Meaning) -> Sequence[Meaning]:
        """One image without a batch, or a batch of sequences with their features last or first."""
        first, middle, last = each.axes
        free = [isinstance(axis, str) for axis in each.axes]
        if each is self._primary and not self._is_convolved(each):
            if first == 3 and free[1] == free[2] and (free[1] or min(int(middle), int(last)) >= 32):
                return [None, Role.HEIGHT, Role.WIDTH]
            if last == 3 and free[0] == free[1] and first != 1 and named[0] != Role.BATCH:
                return [Role.HEIGHT, Role.WIDTH, None]
        if not free[2] or (free[1] and named[1] is None and not self._is_convolved(each)):
            return [batch, Role.SEQUENCE if free[1] else None, None]
        return [batch, None, Role.SEQUENCE]

    def _cache_layout(self, each: Input, named: Sequence[Meaning]) -> Sequence[Meaning]:
        """Keys and values are (batch, heads, context, size), perhaps stacked. A state is (layers, batch, size)."""
        rank = len(each.axes)
        free = [at for at, axis in enumerate(each.axes) if isinstance(axis, str)]
        stacked = rank == 5 or (rank == 3 and not re.search("past|cache", each.name))
        batch = named.index(Role.BATCH) if Role.BATCH in named else int(stacked and free[:1] != [0])
        layout: list[Meaning] = [None] * rank
        layout[batch] = self._batch(each, batch)
        if lengths := [at for at in free if at != batch and (named[at] is None or isinstance(named[at], Role))]:
            layout[rank - 2 if rank - 2 in lengths else lengths[-1]] = Role.CONTEXT
        return layout

    @property
    def _primary_axes(self) -> tuple[int | str, ...]:
        return self._primary.axes if self._primary else ()

    def _batch(self, each: Input, position: int) -> Meaning:
        """A fixed axis of a further input is the batch only where it equals the first input's."""
        if position >= len(each.axes) or (axis := each.axes[position]) == 0:
            return None
        if isinstance(axis, str) or each is self._primary:
            return Role.BATCH
        at = int(self._primary is not None and self._is_time_major(self._primary))
        return Role.BATCH if (axis,) == self._primary_axes[at : at + 1] else None

    def _is_time_major(self, each: Input) -> bool:
        """Whether it reaches a recurrent layer, perhaps through an embedding, with no Transpose between."""
        readers = self._program.readers
        embedded = [name for node in readers(each.name) if node.op == "Gather" for name in node.outputs]
        return len(each.axes) in (2, 3) and any(
            node.op in RECURRENT and node.inputs[0] == name and not node.attributes.get("layout")
            for name in (each.name, *embedded)
            for node in readers(name)
        )

    def _is_convolved(self, each: Input) -> bool:
        return any(node.op == "Conv" for node in self._program.readers(each.name))

    def _is_spectrogram(self, each: Input) -> bool:
        """Speech beside tokens has a length of its own."""
        return self._has_tokens and len(each.axes) == 3 and self._is_convolved(each)

    def _is_image(self, each: Input) -> bool:
        """A further image, such as a mask or the other half of a pair, has the first one's size."""
        if each is self._primary:
            return True
        if len(self._primary_axes) < 4:
            return each.axes[1] in _CHANNELS or isinstance(each.axes[1], str)
        return isinstance(each.axes[-2], str) or each.axes[-2] == self._primary_axes[-2]

    def _covers_cache(self, each: Input) -> bool:
        """A decoder's mask spans the cache and the new tokens, whatever its last axis is called."""
        name = each.name.lower()
        if "mask" in name:
            return "encoder" not in name
        return _role_by_name(str(each.axes[-1])) == Role.TOTAL and not re.search("ids|embed|position", name)


def _role_by_name(axis: str) -> Role | None:
    return next((role for role, pattern in _ROLE_BY_NAME if re.search(pattern, axis.lower())), None)


def _holds_tokens(each: Input) -> bool:
    return len(each.axes) == 2 and not each.dtype.floating and "mask" not in each.name.lower()


def _axis(meaning: Meaning, declared: int | str) -> Axis:
    return Axis(meaning, declared if isinstance(declared, int) else None)


def _agreed(by_input: Mapping[str, Sequence[Axis]]) -> dict[str, tuple[Axis, ...]]:
    """A fixed axis is something else where its control has a free axis too, or an earlier one that differs."""
    free = {axis.meaning for axes in by_input.values() for axis in axes if axis.baked is None}
    first: dict[Meaning, int] = {}

    def agreed(axes: Sequence[Axis]) -> Iterator[Axis]:
        for meaning, baked in axes:
            stands = baked is None or (meaning not in free and first.setdefault(meaning, baked) == baked)
            yield Axis(meaning if stands else None, baked)

    return {name: tuple(agreed(axes)) for name, axes in by_input.items()}
