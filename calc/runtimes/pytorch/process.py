"""The state of one simulated process: what it has allocated, where it is, and the modes that it is in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from calc.core.assumptions import Assumptions
from calc.core.dtypes import FLOAT16, FLOAT32, DType
from calc.core.notes import Note
from calc.core.units import MIB
from calc.devices.hardware import Feature, Hardware
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.work import Work
from calc.traces.events import Cublas, Workspace
from calc.traces.recorder import Recorder

_SHARED_LT_WORKSPACE = (2, 12)  # 2.11 has its own on the H200, and the change is from just after it


@dataclass(slots=True, eq=False, kw_only=True)
class Process(Recorder):
    hardware: Hardware
    assumptions: Assumptions
    torch_version: tuple[int, int] | None
    decisions: dict[Feature, bool] = field(default_factory=dict)
    stored_float: DType = FLOAT32  # the type of the model's weights
    float_type: DType = FLOAT32  # and what it is cast to
    half_type: DType = FLOAT16  # what quantised weights are loaded from, and multiplied in

    training: bool = False
    grad_enabled: bool = False
    autocast: DType | None = None
    autocast_cache: dict[object, Any] = field(default_factory=dict)  # each parameter's half-precision copy
    thread: str = "main"
    recorded: int = 0  # autograd functions so far
    on_record: Callable[[Any], None] | None = None  # called with each
    backward_hooks: list[tuple[int, Callable[[], None]]] = field(default_factory=list)

    saved_by: dict[int | None, int] = field(default_factory=dict)  # the moment at which each buffer was first saved
    notes: dict[Note, None] = field(default_factory=dict)
    # Under torch.compile: for each kernel, its place in the log, its moment and work, and the buffers that it touches.
    dataflow: list[tuple[int, int, Work, list[int]]] | None = None
    convolves_channels_last: bool = False  # whatever the layout that it is given
    _handles: set[tuple[str, int, str]] = field(default_factory=set)

    def has(self, feature: Feature) -> bool:
        """The only way to read the card, so that the trace knows which others it serves."""
        return self.decisions.setdefault(feature, self.hardware.has(feature))

    def use_cublas(self) -> None:
        """Each thread takes a workspace at its first matrix product, and keeps it."""
        self._take_once("cublas", Cublas())

    def use_cublaslt(self) -> None:
        """A product with a bias. In older releases that library has a workspace of its own, kept like cuBLAS's."""
        if self.torch_version and self.torch_version < _SHARED_LT_WORKSPACE and self.has("gpu"):
            self._take_once("cublaslt", MIB)

    def _take_once(self, library: str, workspace: int | Workspace) -> None:
        if (library, self.gpu, self.thread) not in self._handles:
            self._handles.add((library, self.gpu, self.thread))
            self.request(workspace, self.gpu)

    def use_cudnn(self, call: Convolution) -> None:
        """Where its workspace doesn't fit, it picks an engine that needs none."""
        number = self.request(call, self.gpu)
        self.buffers.optional.add(number)
        self.free(number, self.gpu)

    def leave_autocast(self) -> None:
        self.autocast = None
        self.autocast_cache.clear()

    def fresh(self) -> "Process":
        """Another process, with the same card and libraries."""
        return Process(
            hardware=self.hardware,
            assumptions=self.assumptions,
            torch_version=self.torch_version,
            decisions=self.decisions,
        )

    def cast_with_model(self, dtype: DType) -> DType:
        return self.float_type if dtype == self.stored_float else dtype

    def note(self, text: str, *, guess: bool = True, setting: str | None = None) -> None:
        self.notes[Note(text, guess, setting)] = None
