"""The state of one simulated process: what it has allocated, where it is, and the modes that it is in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from calc.allocators.events import Buffer, Event, Moment, Part, Phase
from calc.devices import Card, Convolution
from calc.doubts import Doubts
from calc.dtypes import FLOAT32, DType
from calc.notes import Note
from calc.units import MIB

if TYPE_CHECKING:
    from calc.simulate.pytorch.autograd import Function
    from calc.simulate.pytorch.tensor import Tensor


@dataclass(frozen=True)
class Hardware:
    """What PyTorch reads from a card to choose its kernels. The defaults are an A100's."""

    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 108
    threads_per_multiprocessor: int = 2048

    @classmethod
    def of(cls, card: Card | None) -> "Hardware":
        return cls(card.compute_capability, card.multiprocessors, card.threads_per_multiprocessor) if card else cls()

    @property
    def is_gpu(self) -> bool:
        return self.capability > (0, 0)

    @property
    def cublas_workspace(self) -> int:
        """aten/src/ATen/cuda/CublasHandlePool.cpp"""
        return 32 * MIB if self.capability >= (9, 0) else 8_519_680 if self.is_gpu else 0


@dataclass(slots=True, eq=False)
class Runtime:
    hardware: Hardware
    workspace: Callable[[Convolution], int]
    doubts: Doubts = field(default_factory=Doubts)
    torch_version: tuple[int, int] | None = None
    stored_float: DType = FLOAT32  # the type of the file's weights
    float_type: DType = FLOAT32  # and what the model is cast to

    devices: list[list[Event]] = field(default_factory=lambda: [[]])
    gpu: int = 0  # the one that kernels run on
    stream: int = 0
    moment: Moment = Moment(0, Phase.LOAD)  # noqa: RUF009 (immutable)
    part: Part = Part.WEIGHTS  # of what is allocated now

    training: bool = False
    grad_enabled: bool = False
    autocast: DType | None = None
    cast_weights: dict["Tensor", "Tensor"] = field(default_factory=dict)
    thread: str = "main"
    recorded: int = 0  # autograd functions so far
    on_record: Callable[["Function"], None] | None = None
    backward_hooks: list[tuple[int, Callable[[], None]]] = field(default_factory=list)

    saved_by: dict[Buffer | None, str] = field(default_factory=dict)  # the first layer that keeps each for backward
    convolutions: dict[Convolution, int] = field(default_factory=dict)
    notes: dict[Note, None] = field(default_factory=dict)
    _cublas_handles: set[tuple[int, str]] = field(default_factory=set)

    def allocate(self, size: int, part: Part, gpu: int, optional: bool = False) -> Buffer:
        buffer = Buffer(size, part, self.stream, optional)
        self.devices[gpu].append(Event(buffer, True, self.moment))
        return buffer

    def scratch(self, *sizes: int, gpu: int | None = None, optional: bool = False) -> None:
        """Memory that one kernel takes and gives back."""
        gpu = self.gpu if gpu is None else gpu
        buffers = [self.allocate(size, Part.TEMPORARIES, gpu, optional) for size in sizes if size]
        self.devices[gpu].extend(Event(buffer, False, self.moment) for buffer in reversed(buffers))

    def use_cublas(self) -> None:
        """Each thread takes a workspace at its first matrix product, and keeps it."""
        if (self.gpu, self.thread) not in self._cublas_handles and self.hardware.is_gpu:
            self._cublas_handles.add((self.gpu, self.thread))
            self.allocate(self.hardware.cublas_workspace, Part.TEMPORARIES, self.gpu)

    def use_cudnn(self, call: Convolution) -> None:
        if call not in self.convolutions:
            self.convolutions[call] = self.workspace(call)
        if size := self.convolutions[call]:
            self.scratch(size, optional=True)

    def fresh(self) -> "Runtime":
        """Another process, with the same card and libraries."""
        return Runtime(self.hardware, self.workspace, self.doubts, self.torch_version)

    def cast_with_model(self, dtype: DType) -> DType:
        return self.float_type if dtype == self.stored_float else dtype

    def note(self, text: str, *, guess: bool = True, setting: str | None = None) -> None:
        self.notes[Note(text, guess, setting)] = None
