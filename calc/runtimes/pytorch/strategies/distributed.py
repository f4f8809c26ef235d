"""DistributedDataParallel (torch/csrc/distributed/c10d/reducer.cpp), and ZeRO stage 1 on top of it."""

import heapq
from collections.abc import Sequence
from functools import cached_property

from calc.core.units import MIB
from calc.runtimes.pytorch.autograd import when_backward_returns_here
from calc.runtimes.pytorch.module import Values
from calc.runtimes.pytorch.strategies.buckets import closed_when_full, flat
from calc.runtimes.pytorch.strategies.single import Strategy
from calc.runtimes.pytorch.tensor import Tensor
from calc.traces.events import Part

_FIRST_BUCKET, _LATER_BUCKETS = MIB, 25 * MIB  # its defaults


class DistributedDataParallel(Strategy):
    """Every GPU holds the whole job, and a second copy of the gradients in buckets."""

    warm_up_steps = 2
    treats_blocks_alike = False  # buckets span them

    def wrap(self) -> None:
        self.process.part = Part.GRADIENTS
        self._buckets = [flat(self.trainable())] if self.trainable() else []
        self._passes = 0
        self.note_that_all_gpus_are_alike()

    def forward(self, inputs: Values) -> Values:
        self._passes += 1
        if self._passes == 2:  # it has seen the order in which gradients arrive, and makes its buckets anew
            self.process.part = Part.GRADIENTS
            self._buckets.clear()
            self._buckets += map(flat, closed_when_full(reversed(self.trainable()), _FIRST_BUCKET, _LATER_BUCKETS))
        when_backward_returns_here(self.process, lambda: self.exchange(2 * self._gradient_bytes))
        return super().forward(inputs)

    @property
    def _gradient_bytes(self) -> int:
        return sum(parameter.bytes for parameter in self.trainable())


class ShardedOptimizer(DistributedDataParallel):
    """ZeroRedundancyOptimizer: each GPU keeps the state of its own share of whole parameters."""

    def optimised(self) -> Sequence[Tensor]:
        return self._fullest_share

    def after_step(self) -> None:
        self.exchange(self._gradient_bytes)

    @cached_property
    def _fullest_share(self) -> list[Tensor]:
        """The largest parameter first, each to the GPU that has least so far."""
        parameters = sorted(self.trainable(), key=lambda parameter: -parameter.elements)
        shares: list[list[Tensor]] = [[] for _ in range(max(min(self.scenario.gpus, len(parameters)), 1))]
        loads = [(0, rank) for rank in range(len(shares))]
        for parameter in parameters:
            load, rank = loads[0]
            shares[rank].append(parameter)
            heapq.heapreplace(loads, (load + parameter.elements, rank))
        return shares[max(loads)[1]]
