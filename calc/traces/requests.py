"""One GPU's part of a trace, and the same with every size known, as an allocator takes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calc.traces.events import LAYER, PHASES, STEP, Phase, Workspace
from calc.traces.stretches import Buffers, Events, Stretch, expand, numbers_of, summable

# During the loss and the backward pass every loop holds the output, and so the trace has it.
_WITH_LAST_OUTPUT = [*map(PHASES.index, (Phase.FORWARD, Phase.OPTIMIZER, Phase.VALIDATION))]


@dataclass(frozen=True, eq=False)
class Requests:
    buffers: Buffers  # without the sizes of workspaces
    sizes: Sequence[int]  # of each of those
    copies: int  # of a buffer, at most
    warm_up: Events  # loading, and the steps that were simulated
    steady_state: Events  # the step after those: the last one, with its transient buffers alone
    repetitions: int  # of that step
    emptied_at: Sequence[int] = ()  # the events before which the allocator's cache is emptied

    def events(self, repetitions: int | None = None) -> Events:
        count = self.repetitions if repetitions is None else repetitions
        return np.concatenate(
            [self.warm_up, *(self.steady_state + np.array([0, STEP * each]) for each in range(count))]
        )

    @cached_property
    def most_requested(self) -> int:
        """The peak without an allocator's rounding."""
        return int(self._levels(self.sizes).max(initial=0))

    @cached_property
    def most_required(self) -> int:
        """The same without the workspaces that a library can do without."""
        sizes = [*self.sizes]
        for row in self.buffers.optional:
            sizes[row] = 0
        return int(self._levels(sizes).max(initial=0))

    @cached_property
    def most_with_last_output(self) -> int:
        """`most_requested` in a loop that keeps each output until the next forward pass has ended."""
        made = self.warm_up[self.warm_up[:, 0] >= 0, 0] % max(len(self.sizes), 1)
        held = sum(self.sizes[row] for row in made[np.isin(made, [*self.buffers.outputs])].tolist())
        phases = np.concatenate([self.warm_up[:, 1], self.steady_state[:, 1]]) % STEP
        levels = self._levels(self.sizes)
        return max(int(levels.max(initial=0)), int(levels[np.isin(phases, _WITH_LAST_OUTPUT)].max(initial=0)) + held)

    def passes(self, events: Events) -> list[Sequence[int]]:
        """The events, cut after each backward pass. A piece that repeats the last one is the same object."""
        backward = events[:, 1] % STEP == PHASES.index(Phase.BACKWARD)
        pieces = np.split(events[:, 0], np.flatnonzero(backward[1:] < backward[:-1]) + 1)
        found: list[Sequence[int]] = [pieces[0].data]
        for before, piece in pairwise(pieces):
            found.append(found[-1] if self._repeats(before, piece) else piece.data)
        return found

    def _repeats(self, before: NDArray[np.int64], piece: NDArray[np.int64]) -> bool:
        """Whether it is the same with other buffers, and frees all that it allocates, as later micro-steps do."""
        if len(before) != len(piece) or not np.array_equal(np.sort(piece), np.sort(~piece)):
            return False
        shifts = np.where(piece < 0, before - piece, piece - before)
        if (shifts != shifts[0]).any():
            return False
        columns, shift = self.buffers, int(shifts[0])
        return all(
            (self.sizes[row], columns.streams.get(row), row in columns.optional)
            == (self.sizes[row - shift], columns.streams.get(row - shift), row - shift in columns.optional)
            for row in np.unique(piece[piece >= 0] % len(self.sizes)).tolist()
        )

    def _levels(self, sizes: Sequence[int]) -> NDArray[Any]:
        """The bytes that are live after each event, to the end of the steady step."""
        events = np.concatenate([self.warm_up[:, 0], self.steady_state[:, 0]])
        changes = summable(sizes, len(events))[np.maximum(events, ~events) % max(len(sizes), 1)]
        return np.cumsum(np.where(events < 0, -changes, changes))


@dataclass(frozen=True, eq=False)
class DeviceTrace:
    buffers: Buffers
    stretches: tuple[Stretch, ...]
    copies: int  # of a buffer, at most
    steps: int  # of the job, where there are more than the stretches hold
    empties_cache: bool = False  # after loading

    @cached_property
    def workspaces(self) -> Sequence[Workspace]:
        """Each distinct one once."""
        return [*dict.fromkeys(self.buffers.workspaces.values())]

    def requests(self, size_of: Callable[[Workspace], int]) -> Requests:
        sizes = self.buffers.sizes.copy()
        known = {workspace: size_of(workspace) for workspace in self.workspaces}
        for number, workspace in self.buffers.workspaces.items():
            sizes[number] = known[workspace]
        events = expand(self.stretches)
        emptied_at: list[int] = []
        if 0 in sizes:
            wanted = np.fromiter(map(bool, sizes), bool, len(sizes))
            kept = wanted[numbers_of(events) % len(sizes)]
            if self.buffers.emptyings:
                emptied_at = np.cumsum(kept)[np.isin(events[:, 0], [*self.buffers.emptyings])].tolist()
            events = events.compress(kept, axis=0)
        steps = events[:, 1] % LAYER // STEP
        simulated = int(steps[-1]) if len(steps) else self.steps
        repetitions = max(self.steps - simulated, 0) if simulated else 0
        last_step = events.compress(steps == simulated, axis=0) if repetitions else events[:0]
        steady_state = _transient(last_step, len(sizes) * self.copies)
        emptied_at += [int(np.count_nonzero(steps == 0))] * self.empties_cache
        return Requests(
            self.buffers, sizes, self.copies, events, steady_state + np.array([0, STEP]), repetitions, emptied_at
        )


def _transient(step: Events, buffers: int) -> Events:
    """The events of the buffers that it both allocates and frees."""
    numbers = numbers_of(step)
    return step.compress(np.bincount(numbers, minlength=buffers)[numbers] > 1, axis=0)
