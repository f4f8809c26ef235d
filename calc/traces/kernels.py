"""The kernels of one step. Rules write them to a flat list, which becomes columns only if the time is asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calc.core.dtypes import DType
from calc.devices.kernels.work import ARITHMETIC, KernelKind, Work
from calc.traces.events import LAYER, PHASES, STEP, Phase
from calc.traces.repeats import Repeat

FIELDS = 4  # moment, work, operations, bytes


@dataclass(frozen=True, eq=False)
class Columns:
    """A row for each kernel that was simulated."""

    works: Sequence[Work]  # each distinct one
    work: NDArray[np.int64]  # an index into those
    flops: NDArray[np.float64]
    bytes: NDArray[np.float64]  # read and written
    times: NDArray[np.float64]  # that it runs in the step
    layer: NDArray[np.int64]  # -1 for the loss's and the optimizer's
    passes: NDArray[np.int64]  # the first row of each forward pass, loss, backward pass and optimizer's step
    waits: NDArray[np.bool_]  # for each of those, whether the host first waits for the card
    phase: NDArray[np.int64]  # an index into PHASES

    @cached_property
    def kinds(self) -> tuple[list[tuple[KernelKind, DType]], NDArray[np.int64]]:
        """Each distinct kind with its type, which is what has a rate, and for each row an index into those."""
        numbers: dict[tuple[KernelKind, DType], int] = {}
        index = [numbers.setdefault((each.kind, each.dtype), len(numbers)) for each in self.works]
        return [*numbers], np.array(index, np.int64)[self.work]

    @cached_property
    def shapes(self) -> NDArray[np.float64]:
        """Four columns: the overhead, launches, blocks and dispatch of each row's work."""
        return np.array([each[2:] for each in self.works], np.float64).reshape(-1, 4)[self.work].T

    @cached_property
    def stages(self) -> NDArray[np.int64]:
        """Who launches each: 0 is Python alone, 1 is Python while autograd records, and 2 is autograd's engine."""
        backward = self.phase == PHASES.index(Phase.BACKWARD)
        return np.where(backward, 2, backward.any() & (self.phase != PHASES.index(Phase.OPTIMIZER)))

    @property
    def arithmetic(self) -> NDArray[np.float64]:
        """The operations of products, convolutions and attention, which is what PyTorch's FlopCounterMode counts."""
        return np.where(np.array([work.kind in ARITHMETIC for work in self.works], bool)[self.work], self.flops, 0)


@dataclass(eq=False)
class Kernels:
    log: list[Any] = field(default_factory=list)
    _stretches: list[tuple[int, int, float]] = field(default_factory=list)  # of rows, and how often each runs
    _layer_runs: dict[range, float] = field(default_factory=dict)
    _repeats: Sequence[Repeat] = ()
    _layers: int = 0

    def start_step(self) -> None:
        """Only the last step counts, since the earlier ones warm up."""
        self.log.clear()
        self._stretches.clear()

    @contextmanager
    def standing_for(self, times: float) -> Iterator[None]:
        """What is simulated inside runs so many times, and the host waits for the card before and after."""
        start = len(self.log) // FIELDS
        yield
        self._stretches.append((start, len(self.log) // FIELDS, times))

    def repeat_layers(self, layers: range, times: float) -> None:
        """Each simulated run of these layers stands for so many, forward and backward."""
        self._layer_runs[layers] = times

    def finish(self, layers: int, repeats: Sequence[Repeat]) -> "Kernels":
        """Of repeated blocks, the last stands for all but the first."""
        self._layers, self._repeats = layers, repeats
        return self

    def by_layer(self, amounts: NDArray[np.float64]) -> list[float]:
        """An amount for each kernel, summed for each layer of the whole network."""
        sums = np.bincount(self.columns.layer + 1, amounts, self._layers + 1).astype(np.float64)[1:]
        for each in self._repeats:
            stop, copies = each.last + each.length, each.count - 1
            sums[each.left_out.start : stop] = np.tile(sums[each.last : stop] / copies, copies)
        return list(map(float, sums))

    @cached_property
    def columns(self) -> Columns:
        moments, numbers = np.array(self.log[::FIELDS], np.int64), dict[Work, int]()
        work = np.array([numbers.setdefault(each, len(numbers)) for each in self.log[1::FIELDS]], np.int64)
        flops, moved = (np.array(self.log[at::FIELDS], np.float64) for at in (2, 3))
        layer, phase, times = moments // LAYER - 1, moments % STEP, np.ones(len(moments))
        units = [(range(each.last, each.last + each.length), each.count - 1) for each in self._repeats]
        for layers, runs in (*self._layer_runs.items(), *units):
            times[(layers.start <= layer) & (layer < layers.stop)] *= runs
        for start, stop, runs in self._stretches:
            times[start:stop] *= runs
        times[phase == PHASES.index(Phase.VALIDATION)] = 0  # it follows an epoch, not each step
        layer[phase == PHASES.index(Phase.OPTIMIZER)] = -1
        waits = [row for stretch in self._stretches for row in stretch[:2] if row < len(moments)]
        passes = np.union1d(np.flatnonzero(np.diff(phase, prepend=-1)), np.array(waits, np.int64))
        return Columns([*numbers], work, flops, moved, times, layer, passes, np.isin(passes, waits), phase)
