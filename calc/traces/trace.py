"""What one job asks of the card, in order. Every table, chart and verdict comes from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from calc.core.notes import Note
from calc.devices.correction import Library
from calc.devices.hardware import Feature, Hardware
from calc.devices.kernels.attention import CudnnAttention
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.recurrence import Recurrence
from calc.traces.events import Cublas
from calc.traces.kernels import Kernels
from calc.traces.requests import DeviceTrace
from calc.traces.rows import LayerRun, WeightRow

_LIBRARIES: Mapping[type, Library] = {
    Cublas: "cublas",
    Convolution: "cudnn",
    CudnnAttention: "cudnn",
    Recurrence: "cudnn",
}


@dataclass(frozen=True, eq=False)
class Trace:
    """Workspaces are named but not sized, so it serves every card that would choose the same kernels."""

    devices: Sequence[DeviceTrace]  # one for each GPU whose events differ, the first GPU first
    layer_names: Sequence[str]  # that its moments refer to
    weights: Callable[[], Sequence[WeightRow]]  # most estimates are never shown as tables
    layers: Callable[[], Sequence[LayerRun]]
    notes: tuple[Note, ...]
    decisions: Mapping[Feature, bool] = field(default_factory=dict)  # all that was read from the card
    assumptions: tuple[str, ...] = ()  # the costlier readings that the model's source can't rule out
    unseen_bytes: int = 0  # what the model's code may hold on to without its source showing it
    kernels: Sequence[Kernels] = ()  # for each model that takes a turn in the step; none where they aren't simulated
    timed: bool = True  # whether those are the program's own, and not stand-ins
    step_shown: int | None = None  # in tables and charts, where it is not that of the peak

    def suits(self, hardware: Hardware) -> bool:
        return all(hardware.has(feature) == answer for feature, answer in self.decisions.items())

    @property
    def doubts(self) -> tuple[str, ...]:
        """All that the upper end allows for: the assumptions, and one reading that takes no other simulation."""
        has_output = any(device.buffers.outputs for device in self.devices)
        return (*self.assumptions, *["the last output being held during the next pass"] * has_output)

    @cached_property
    def libraries(self) -> set[Library]:
        """Those that it calls, as their workspaces show."""
        kinds = {type(each) for device in self.devices for each in device.workspaces}
        return {library for kind, library in _LIBRARIES.items() if kind in kinds}

    @cached_property
    def convolutions(self) -> list[Convolution]:
        """Each distinct call once."""
        return [*{each: None for device in self.devices for each in device.workspaces if isinstance(each, Convolution)}]
