"""What a real device adds to the simulated allocations."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from calc.core.notes import Note
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.rates import Rates
from calc.devices.kernels.recurrence import Recurrence

Library = Literal["cublas", "cudnn"]


def no_workspace(convolution: Convolution) -> int:
    return 0


class Handles(NamedTuple):
    """The bytes of the context that belong to each library, and that a job which never calls it is spared."""

    cublas: int = 0
    cudnn: int = 0


@dataclass(frozen=True, slots=True)
class Margin:
    """How far one end of the range lies from the estimate: one term for each thing that is uncertain."""

    context_bytes: int = 0
    of_reserved: float = 0.0
    of_scratch: float = 0.0  # in multiples of `scratch_scale`

    def bytes_for(self, reserved_bytes: int, scratch_bytes: int) -> int:
        return round(self.context_bytes + self.of_reserved * reserved_bytes + self.of_scratch * scratch_bytes)


def scratch_scale(convolutions: Sequence[Convolution]) -> int:
    """What another engine than the expected one can cost: a copy of the largest call's tensors."""
    return max((sum(each.tensor_bytes) for each in convolutions if not each.depthwise), default=0)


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
    recurrent_space: Callable[[Recurrence], int] | None = None  # as measured, in place of the formulas
    rates: Rates | None = field(default=None, compare=False)  # as measured, in place of the catalogue's
    handles: Handles = Handles()  # noqa: RUF009 (it is a tuple)
    when_full: Margin | None = None  # on the least room that the job runs in, where that was measured
    workspace_note: Note | None = None  # for jobs with convolutions
    bandwidth: float = 0.0  # bytes a second, which some libraries read to choose their kernels

    @property
    def has_range(self) -> bool:
        return self.above != Margin()

    def spared_bytes(self, libraries: Collection[Library]) -> int:
        """Of the context, by a job that calls only these. Where none is known, any may be called."""
        return sum(size for name, size in self.handles._asdict().items() if libraries and name not in libraries)

    def range(self, reserved_bytes: int, convolutions: Sequence[Convolution]) -> tuple[int, int]:
        """The least and the most that the process is likely to hold."""
        scratch = scratch_scale(convolutions) if self.below.of_scratch or self.above.of_scratch else 0
        process = self.process_bytes(reserved_bytes)
        low = process - self.below.bytes_for(reserved_bytes, scratch)
        return max(0, low), process + self.above.bytes_for(reserved_bytes, scratch)

    def process_bytes(self, reserved_bytes: int) -> int:
        return self.context_bytes + round(reserved_bytes * self.factor)
