"""What passes between the command and its measuring children."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

STEPS = 3  # the first creates the optimizer's state, and by the third the allocator has settled


class Task(NamedTuple):
    """A call of a generator. The child waits at each `yield`, holding its memory, until it is told to go on."""

    function: str  # "module:name"
    arguments: tuple[object, ...] = ()
    environment: Mapping[str, str] = {}  # in force from before the framework is imported

    @property
    def module(self) -> str:
        return self.function.partition(":")[0]


class Yielded(NamedTuple):
    value: object


class Raised(NamedTuple):
    reason: str


class Exited(NamedTuple):
    status: int


@dataclass(frozen=True)
class Workload:
    """A reference model, run in one way on the card that is being calibrated."""

    model: str
    mode: str
    precision: str
    batch: int
    allocator: str


@dataclass(frozen=True)
class Peaks:
    """What a framework can tell of its own memory, and the time of a step."""

    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    step_seconds: float | None = None


class Probe(NamedTuple):
    """A convolution, the same along each axis, whose workspaces are measured by themselves."""

    batch: int
    inputs: int
    outputs: int
    side: int
    kernel: int
    stride: int
    dilation: int
    groups: int
    element_bytes: int
    dimensions: int = 2
    channels_last: bool = False
    transposed: bool = False  # it runs from the output's shape to the input's

    @property
    def padding(self) -> int:
        return 0 if self.kernel == self.stride else self.dilation * ((self.kernel - 1) // 2)

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """Of the input, the weight and the output."""
        side = (self.side + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1
        return (
            (self.batch, self.inputs, *[self.side] * self.dimensions),
            (self.outputs, self.inputs // self.groups, *[self.kernel] * self.dimensions),
            (self.batch, self.outputs, *[side] * self.dimensions),
        )


class RecurrentProbe(NamedTuple):
    """One recurrent layer in one direction."""

    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    element_bytes: int


class Timed(NamedTuple):
    kind: str
    dtype: str
    operations: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class CudaDevice:
    """A card as PyTorch sees it."""

    name: str
    uuid: str | None  # older releases of PyTorch don't tell
    usable_bytes: int
    compute_capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int | None


@dataclass(frozen=True)
class Survey:
    devices: tuple[CudaDevice, ...]  # in CUDA's order
    cuda: str | None
