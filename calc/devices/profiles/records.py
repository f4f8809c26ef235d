"""The parts of a stored profile: the device, its measured runs and probes, and the fitted terms."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from calc.devices.card import HOST, Card
from calc.devices.correction import Margin
from calc.devices.kernels.convolution import Convolution, Direction
from calc.devices.kernels.recurrence import CELLS, Recurrence, Space

MOST_BYTES = 2**50

Bytes = Annotated[int, Field(ge=0, le=MOST_BYTES)]
Positive = Annotated[int, Field(gt=0, le=MOST_BYTES)]
Multiple = Annotated[float, Field(ge=0, le=1e9)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")]


class Record(BaseModel):
    """Keeps the fields that a later release added. A plain dataclass can't, so every part of a profile is a record."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)


class Device(Record):
    kind: Literal["gpu", "cpu"]
    name: Name  # NVML's
    uuid: Name  # for host memory, the machine's name
    total_bytes: Positive
    usable_bytes: Positive
    compute_capability: tuple[int, int]
    multiprocessors: Positive
    threads_per_multiprocessor: Positive

    def card(self) -> Card:
        return Card(
            HOST if self.kind == "cpu" else self.name,
            self.name,
            self.total_bytes,
            self.usable_bytes,
            self.compute_capability,
            self.multiprocessors,
            self.threads_per_multiprocessor,
        )


class Run(Record):
    """Three steps of one reference model in a process of its own."""

    model: Name
    mode: Name
    precision: Name
    batch: Positive
    allocated_bytes: Bytes | None = None
    reserved_bytes: Bytes | None = None
    process_bytes: Positive
    source: Name  # of `process_bytes`: "process", "device difference" or "resident memory"


class JudgedRun(Run):
    before_bytes: Bytes  # `process_bytes` as the shipped default predicted it
    after_bytes: Bytes  # as predicted by a fit that had not seen this model


class MeasuredConvolution(Record):
    input: tuple[Positive, ...]
    weight: tuple[Positive, ...]
    output: tuple[Positive, ...]
    groups: Positive
    strides: tuple[Positive, ...]
    dilations: tuple[Positive, ...]
    element_bytes: Positive
    channels_last: bool = False
    workspace_bytes: Mapping[str, Bytes]  # by `Direction`

    def calls(self) -> list[tuple[Convolution, int]]:
        rest = self.input, self.weight, self.output, self.groups, self.strides, self.dilations, self.element_bytes
        return [
            (Convolution(direction, *rest, self.channels_last), self.workspace_bytes[direction])
            for direction in get_args(Direction)
            if direction in self.workspace_bytes
        ]


class MeasuredRecurrence(Record):
    """One layer in one direction."""

    cell: Name
    steps: Positive
    batch: Positive
    inputs: Positive
    hidden: Positive
    element_bytes: Positive
    space_bytes: Mapping[str, Bytes]  # by `Space`

    def calls(self) -> list[tuple[Recurrence, int]]:
        values, sizes = self.steps * self.batch * self.hidden, self.space_bytes
        layer = self.cell, values, self.element_bytes, self.steps, self.inputs, self.hidden
        spaces = [each for each in get_args(Space) if each in sizes and self.cell in CELLS]
        return [(Recurrence(each, *layer), sizes[each]) for each in spaces]


class TimedKernel(Record):
    kind: Name  # of work, or "launch"
    dtype: Name
    operations: Bytes
    bytes: Bytes
    seconds: Annotated[float, Field(gt=1e-12, lt=1e6)]


class StoredMargin(Record):
    context_bytes: Bytes = 0
    of_reserved: Multiple = 0.0
    of_scratch: Multiple = 0.0

    def margin(self) -> Margin:
        return Margin(self.context_bytes, self.of_reserved, self.of_scratch)


class Terms(Record):
    """The fit for one mode."""

    context_bytes: Bytes
    factor: Annotated[float, Field(gt=0, lt=1000)]
    below: StoredMargin = StoredMargin()
    above: StoredMargin = StoredMargin()
