"""What each axis of each input stands for, from its name, its place and what reads it."""

import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from calc.graph.declarations import UNKNOWN_RANK, UNNAMED
from calc.graph.model import Input, Node
from calc.graph.program import Program


class Role(StrEnum):
    BATCH = "batch"
    HEIGHT = "height"
    WIDTH = "width"
    SEQUENCE = "sequence"
    CONTEXT = "context"
    TOTAL = "context + sequence"


class Axis(NamedTuple):
    meaning: str | None  # a Role, the name of another free axis, or None for a fixed one that no control sets
    baked: int | None  # None where it is free


_ROLE_BY_NAME = (
    (Role.TOTAL, r"total|(past|cache).*\+|\+.*(past|cache)"),
    (Role.CONTEXT, r"past|cache|kv_|max_seq"),
    (Role.BATCH, r"batch|^(b|n|bs|bsz)$"),
    (Role.HEIGHT, r"height|^(h|rows)$|_h$"),
    (Role.WIDTH, r"width|^(w|cols)$|_w$"),
    (Role.SEQUENCE, r"seq|len|time|token|sample|phoneme|^(t|s|l)$"),
)
_NOT_A_CONTROL = re.compile(r"channel|feature|choice|mel|head|point|label|class|box|mask|dim$")
_CACHE_NAME = re.compile(r"past|cache|state|(^|[._/])([hc][0x]?|hidden|cell|mems?)(_?in)?([._:]?\d+)?$", re.IGNORECASE)
_NOT_A_CACHE = re.compile(r"hidden_states|mask|position", re.IGNORECASE)
_RECURRENT = ("GRU", "LSTM", "RNN", "DynamicQuantizeLSTM")
_CHANNELS = (1, 2, 3, 4)


class Axes:
    def __init__(self, program: Program) -> None:
        self._program = program
        inputs = [self._with_rank(each) for each in program.inputs]
        self.caches = frozenset(each.name for each in inputs if len(inputs) > 1 and self._is_cache(each))
        plain = [each for each in inputs if each.name not in self.caches]
        self._primary = max(plain or inputs, key=lambda each: len(each.axes) > 1, default=None)
        self._symbols: dict[int | str, str] = {}  # a named axis means the same in every input
        meanings = {each.name: self._meanings(each) for each in sorted(inputs, key=self._precedence)}
        growing = any(Role.CONTEXT in meanings[name] for name in self.caches)
        self.by_input = {each.name: self._axes(each, meanings[each.name], growing) for each in inputs}
        self._drop_fixed_twins()
        self.meanings = list(dict.fromkeys(axis.meaning for axis in self.all() if axis.meaning))

    def all(self) -> Iterator[Axis]:
        return (axis for axes in self.by_input.values() for axis in axes)

    def baked(self, meaning: str) -> int | None:
        return next((axis.baked for axis in self.all() if axis.meaning == meaning), None)

    def _precedence(self, each: Input) -> tuple[bool, bool]:
        return each is not self._primary, each.name in self.caches

    def _readers(self, name: str) -> Sequence[Node]:
        return self._program.consumers.get(name, ())

    def _with_rank(self, each: Input) -> Input:
        """An input without a declared shape gets the rank that its first reader takes."""
        if each.axes != UNKNOWN_RANK:
            return each
        ranks = (
            len(node.attributes.get("kernel_shape", "hw")) + 2 for node in self._readers(each.name) if "Conv" in node.op
        )
        return Input(each.name, each.dtype, (UNNAMED,) * next(ranks, 2))

    def _is_cache(self, each: Input) -> bool:
        if len(each.axes) < 2 or each.dtype.bits == 64 or _NOT_A_CACHE.search(each.name):
            return False
        if _CACHE_NAME.search(each.name) and (len(each.axes) > 2 or each is not self._program.inputs[0]):
            return True
        outputs = self._program.main.outputs
        return any(
            (node.op in _RECURRENT and each.name in node.inputs[5:7])
            or (node.op == "Concat" and len(each.axes) == 4 and node.inputs[0] == each.name and _grows(node, outputs))
            for node in self._readers(each.name)
        )

    def _meanings(self, each: Input) -> list[str | None]:
        named = [self._by_name(axis) for axis in each.axes]
        placed = self._cache_layout(each, named) if each.name in self.caches else self._layout(each, named)
        meanings: list[str | None] = []
        for position, (axis, by_name, by_place) in enumerate(zip(each.axes, named, placed, strict=True)):
            meaning = by_name or (None if by_place in named else by_place)
            if by_name == Role.SEQUENCE and by_place == Role.CONTEXT and "encoder" not in f"{each.name}{axis}":
                meaning = Role.CONTEXT
            if isinstance(axis, str):
                meaning = meaning or (axis if axis != UNNAMED else f"axis {position} of {each.name}")
                if axis != UNNAMED:
                    self._symbols.setdefault(axis, meaning)
            meanings.append(meaning)
        return meanings

    def _by_name(self, axis: int | str) -> str | None:
        if isinstance(axis, int) or axis in self._symbols:
            return self._symbols.get(axis)
        role = next((role for role, pattern in _ROLE_BY_NAME if re.search(pattern, axis.lower())), None)
        return role or (axis if _NOT_A_CONTROL.search(axis.lower()) else None)

    def _layout(self, each: Input, named: list[str | None]) -> Sequence[str | None]:
        axes, rank = each.axes, len(each.axes)
        free = [isinstance(axis, str) for axis in axes]
        batch = Role.BATCH if rank and self._may_be_batch(each, 0) else None
        if rank < 2:
            tokens = each is self._primary and not each.dtype.floating
            return [Role.SEQUENCE if tokens else batch if each is not self._primary or all(free) else None][:rank]
        if rank <= 3 and self._is_time_major(each):
            return [Role.SEQUENCE, Role.BATCH if self._may_be_batch(each, 1) else None, None][:rank]
        if rank == 2:
            return [batch, Role.SEQUENCE if free[1] or (not each.dtype.floating and self._like_primary(each)) else None]
        if (
            "mask" in each.name.lower()
            and not self._like_primary(each)
            and self._primary
            and len(self._primary.axes) < 4
        ):
            return [
                batch,
                *[None] * (rank - 3),
                Role.SEQUENCE if free[-2] else None,
                Role.SEQUENCE if free[-1] else None,
            ]
        if rank == 3:
            if each is self._primary and axes[0] == 3 and free[1] == free[2]:
                return [None, Role.HEIGHT, Role.WIDTH]
            if (
                each is self._primary
                and axes[2] == 3
                and free[0] == free[1]
                and axes[0] != 1
                and named[0] != Role.BATCH
            ):
                return [Role.HEIGHT, Role.WIDTH, None]
            last = free[2] and (not free[1] or named[1] is not None or self._read_by(each, "Conv"))
            return [batch, None, Role.SEQUENCE] if last else [batch, Role.SEQUENCE if free[1] else None, None]
        if not self._sized_like_primary(each):
            return [batch, *[None] * (rank - 1)]
        if axes[-1] in _CHANNELS and axes[1] not in _CHANNELS:
            return [batch, *[None] * (rank - 4), Role.HEIGHT, Role.WIDTH, None]
        return [batch, *[None] * (rank - 3), Role.HEIGHT, Role.WIDTH]

    def _cache_layout(self, each: Input, named: list[str | None]) -> Sequence[str | None]:
        """Keys and values are (batch, heads, context, size), perhaps stacked. A state is (layers, batch, size)."""
        axes, rank = each.axes, len(each.axes)
        free = [at for at, axis in enumerate(axes) if isinstance(axis, str)]
        stacked = rank == 5 or (rank == 3 and not re.search("past|cache", each.name))
        batch = named.index(Role.BATCH) if Role.BATCH in named else int(stacked and free[:1] != [0])
        layout: list[str | None] = [None] * rank
        layout[batch] = Role.BATCH if self._may_be_batch(each, batch) else None
        if lengths := [at for at in free if at != batch and (named[at] is None or isinstance(named[at], Role))]:
            layout[rank - 2 if rank - 2 in lengths else lengths[-1]] = Role.CONTEXT
        return layout

    def _may_be_batch(self, each: Input, position: int) -> bool:
        """A fixed axis of a further input is the batch only where it equals the first input's."""
        axis, primary = each.axes[position], self._primary
        if isinstance(axis, str) or each is primary or primary is None:
            return axis != 0
        return axis == primary.axes[int(self._is_time_major(primary))] if primary.axes else False

    def _is_time_major(self, each: Input) -> bool:
        """Whether it reaches a recurrent layer, perhaps through an embedding, with no Transpose between."""
        if len(each.axes) not in (2, 3):
            return False
        names = [each.name] + [
            name for node in self._readers(each.name) if node.op == "Gather" for name in node.outputs
        ]
        return any(
            node.op in _RECURRENT and node.inputs[0] == name and not node.attributes.get("layout")
            for name in names
            for node in self._readers(name)
        )

    def _read_by(self, each: Input, op: str) -> bool:
        return any(node.op == op for node in self._readers(each.name))

    def _like_primary(self, each: Input) -> bool:
        return self._primary is not None and each.axes[1:2] == self._primary.axes[1:2]

    def _sized_like_primary(self, each: Input) -> bool:
        """A further image, such as a mask or the other half of a pair, has the first one's size."""
        primary = self._primary
        if primary is None or each is primary or len(primary.axes) < 4:
            return each is primary or each.axes[1] in _CHANNELS or isinstance(each.axes[1], str)
        return isinstance(each.axes[-2], str) or each.axes[-2] == primary.axes[-2]

    def _axes(self, each: Input, meanings: list[str | None], growing: bool) -> tuple[Axis, ...]:
        """A decoder's mask covers the cache and the new tokens, whatever its last axis is called. Nothing else does."""
        if each.name not in self.caches:
            meanings = [Role.SEQUENCE if meaning in (Role.TOTAL, Role.CONTEXT) else meaning for meaning in meanings]
            masks = "mask" in each.name.lower() and "encoder" not in each.name.lower()
            said_total = bool(each.axes) and self._by_name(each.axes[-1]) == Role.TOTAL
            if growing and meanings[-1:] == [Role.SEQUENCE] and (masks or (said_total and not _is_ids(each))):
                meanings[-1] = Role.TOTAL
        else:
            meanings = [Role.CONTEXT if meaning == Role.TOTAL else meaning for meaning in meanings]
        pairs = zip(meanings, each.axes, strict=True)
        return tuple(Axis(meaning, axis if isinstance(axis, int) else None) for meaning, axis in pairs)

    def _drop_fixed_twins(self) -> None:
        """Where a control has a free axis, fixed axes elsewhere are something else. So are fixed ones that disagree."""
        free = {axis.meaning for axis in self.all() if axis.baked is None}
        first: dict[str | None, int | None] = {}
        for name in sorted(self.by_input, key=lambda name: not (self._primary and name == self._primary.name)):
            self.by_input[name] = tuple(
                axis
                if axis.baked is None
                or (axis.meaning not in free and first.setdefault(axis.meaning, axis.baked) == axis.baked)
                else Axis(None, axis.baked)
                for axis in self.by_input[name]
            )


def _grows(concat: Node, outputs: Sequence[str]) -> bool:
    return concat.attributes.get("axis") in (2, -2) and concat.outputs[0] in outputs


def _is_ids(each: Input) -> bool:
    return "ids" in each.name.lower() or "embed" in each.name.lower()
