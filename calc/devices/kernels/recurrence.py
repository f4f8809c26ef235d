"""The memory that cuDNN asks for to run a recurrent layer. It doesn't publish the sizes."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Literal, NamedTuple

# The workspaces of the three kinds of call, and the reserve that training keeps from forward until backward.
Space = Literal["inference", "forward", "backward", "reserve"]

# For each step and hidden unit: the gates, and the further values that backward needs (the cell and hidden states;
# for a GRU, the hidden state and the reset gate's other factor).
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_STATES = {"LSTM": 2, "GRU": 2, "RNN": 1}


class Recurrence(NamedTuple):
    space: Space
    cell: str
    values: int  # in the layer's output
    element_bytes: int

    @property
    def likely_bytes(self) -> int:
        """From what cuDNN has to hold. A workspace is the input's projection for all steps at once."""
        each = GATES[self.cell] + _STATES[self.cell] * (self.space == "reserve")
        return each * self.values * self.element_bytes


class RecurrentSpaces:
    """Each is the median multiple of the output's size among the measurements of its kind, or else what is likely."""

    def __init__(self, measured: Iterable[tuple[Recurrence, int]] = ()) -> None:
        multiples = defaultdict(list)
        for call, size in measured:
            multiples[call._replace(values=0)].append(size / call.values)
        self._bytes_per_value = {kind: median(each) for kind, each in multiples.items()}

    def __call__(self, call: Recurrence) -> int:
        multiple = self._bytes_per_value.get(call._replace(values=0))
        return call.likely_bytes if multiple is None else round(multiple * call.values)
