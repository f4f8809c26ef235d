"""The memory that cuDNN asks for to run a recurrent layer.

It doesn't publish the sizes. These formulas are read from cuDNN 9.19's requests on an H200 (data/measured/h200).
"""

from typing import Literal, NamedTuple

from calc.core.units import MIB
from calc.devices.hardware import Hardware

# The workspaces of the three kinds of call, and the reserve that training keeps from forward until backward.
Space = Literal["inference", "forward", "backward", "reserve"]


class Cell(NamedTuple):
    """Counts of values for each step and hidden unit, unless a comment says otherwise."""

    gates: int
    reserved: int  # for backward: the gates, and the states that they don't give back
    states: int  # for each sample and hidden unit: what a layer keeps while it steps
    persistent_backward: int  # what a persistent kernel's backward pass adds
    small_hidden: int  # the most hidden units for which PyTorch always picks a persistent kernel


CELLS = {"LSTM": Cell(4, 5, 10, 14, 192), "GRU": Cell(3, 6, 5, 14, 192), "RNN": Cell(1, 1, 3, 9, 384)}

_STREAM_BYTES = 8 * MIB  # each layer and direction multiplies on a stream of its own, with a cuBLAS workspace
_CHUNK_STEPS = 256  # in one direction, the standard kernel projects the input for so many steps at a time


class Recurrence(NamedTuple):
    """One of the spaces of an nn.LSTM, nn.GRU or nn.RNN."""

    space: Space
    cell: str
    values: int  # in the output: steps × batch × directions × hidden
    element_bytes: int
    steps: int
    inputs: int
    hidden: int
    layers: int = 1
    directions: int = 1

    @property
    def batch(self) -> int:
        return self.values // max(self.steps * self.directions * self.hidden, 1)

    @property
    def weights(self) -> int:
        """The elements of all its matrices."""
        widths = self.inputs + (self.layers - 1) * self.directions * self.hidden + self.layers * self.hidden
        return self.directions * CELLS[self.cell].gates * self.hidden * widths

    @property
    def reserve_bytes(self) -> int:
        """What each layer keeps for backward, and the output of each but the last."""
        return ((CELLS[self.cell].reserved + 1) * self.layers - 1) * self.values * self.element_bytes

    def bytes_on(self, hardware: Hardware) -> int:
        cell, stacks = CELLS[self.cell], self.layers * self.directions
        if self.space == "reserve":
            return self.reserve_bytes
        persistent = self._is_persistent(hardware)
        per_sample = self._forward_values(persistent) + stacks * cell.states * self.hidden
        if self.space != "inference":  # training asks for one size, which serves both passes
            per_sample = max(per_sample, self._backward_values(persistent) + stacks * (cell.states + 2) * self.hidden)
        return (self.batch * per_sample + self.weights) * self.element_bytes + stacks * _STREAM_BYTES

    def _forward_values(self, persistent: bool) -> int:
        """For one sample: a copy of the input, the gates of each direction, and the outputs between layers."""
        gates, both = CELLS[self.cell].gates, self.directions > 1
        projected = self.steps if both or persistent else min(self.steps, _CHUNK_STEPS)
        outputs = (6 if both else 1) + 4 * gates * persistent
        return self.steps * (self.inputs + outputs * self.hidden) + self.directions * gates * projected * self.hidden

    def _backward_values(self, persistent: bool) -> int:
        """For one sample. Layers of one direction overlap in time, and then hand no whole gradient down."""
        both = self.directions > 1
        overlap = self.layers > 1 and not both and not persistent
        handed_down = 0 if overlap else self.directions * min(self.layers, 2) * max(self.inputs, self.hidden)
        outputs = (8 if both else 3) + CELLS[self.cell].persistent_backward * persistent
        return self.steps * (2 * self.inputs + outputs * self.hidden + handed_down)

    def _is_persistent(self, hardware: Hardware) -> bool:
        """Whether PyTorch picks a kernel that keeps the weights on the chip (aten/src/ATen/native/cudnn/RNN.cpp)."""
        (major, minor), batch = hardware.capability, self.batch
        if self.element_bytes > 4 or major < 6:
            return False
        if self.hidden <= CELLS[self.cell].small_hidden:
            return True
        plain = self.element_bytes == 2 and self.layers == self.directions == 1
        if not plain or self.hidden > 1024 or self.hidden % 128 or self.inputs % 128 or batch % 8 or batch > 128:
            return False
        if major < 8:  # of these only Volta does, at most such sizes
            return major == 7 and minor != 5
        return self.cell != "GRU" and minor != 6 and hardware.multiprocessors >= 98
