"""What a real device adds to the simulated allocations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from calc.core.notes import Note
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.rates import Rates
from calc.devices.kernels.recurrence import Recurrence, RecurrentSpaces

_UNMEASURED = RecurrentSpaces()


def no_workspace(convolution: Convolution) -> int:
    return 0


@dataclass(frozen=True, slots=True)
class Margin:
    """How far one end of the range lies from the estimate: one term for each thing that is uncertain."""

    context_bytes: int = 0
    of_reserved: float = 0.0
    of_scratch: float = 0.0  # in multiples of the largest `Convolution.likely_scratch_bytes`

    def bytes_for(self, reserved_bytes: int, scratch_bytes: int) -> int:
        return round(self.context_bytes + self.of_reserved * reserved_bytes + self.of_scratch * scratch_bytes)


@dataclass(frozen=True, slots=True)
class Correction:
    """The process holds `context_bytes + factor * reserved`, with a workspace among the events at each convolution."""

    description: str
    capacity_bytes: int | None = None  # the card's usable memory
    context_bytes: int = 0
    factor: float = 1.0
    workspace: Callable[[Convolution], int] = no_workspace
    below: Margin = Margin()
    above: Margin = Margin()
    notes: tuple[Note, ...] = ()
    torch_version: str | None = None  # that a profile was measured with
    on_host: bool = False  # there is no caching allocator, so the factor applies to the allocated tensors
    recurrent_space: Callable[[Recurrence], int] = _UNMEASURED
    rates: Rates | None = field(default=None, compare=False)  # as measured, in place of the catalogue's

    @property
    def has_range(self) -> bool:
        return self.above != Margin()

    def range(self, reserved_bytes: int, convolutions: Sequence[Convolution]) -> tuple[int, int]:
        """The least and the most that the process is likely to hold."""
        uncertain = self.below.of_scratch or self.above.of_scratch
        scratch = max((each.likely_scratch_bytes for each in convolutions), default=0) if uncertain else 0
        process = self.process_bytes(reserved_bytes)
        low = process - self.below.bytes_for(reserved_bytes, scratch)
        return max(0, low), process + self.above.bytes_for(reserved_bytes, scratch)

    def process_bytes(self, reserved_bytes: int) -> int:
        return self.context_bytes + round(reserved_bytes * self.factor)
