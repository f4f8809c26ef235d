"""Write a trace while a job is simulated."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from calc.devices.kernels.work import Work
from calc.traces.events import LAYER, STEP, Part, Phase, Workspace, encode
from calc.traces.kernels import Kernels
from calc.traces.repeats import Repeat, with_repeats
from calc.traces.requests import DeviceTrace
from calc.traces.stretches import Buffers


@dataclass(slots=True, eq=False)
class Recorder:
    buffers: Buffers = field(default_factory=Buffers)
    logs: list[list[int]] = field(default_factory=lambda: [[]])  # for each GPU: event, moment, event, moment, ...
    kernels: Kernels = field(default_factory=Kernels)
    gpu: int = 0  # the one that kernels run on
    stream: int = 0
    part: Part = Part.WEIGHTS  # of what is allocated now
    moment: int = encode(0, Phase.LOAD)
    empties_cache: bool = False  # torch.cuda.empty_cache() is called after loading

    def enter(self, step: int, phase: Phase) -> None:
        self.moment = encode(step, phase)

    def enter_layer(self, index: int) -> None:
        """-1 is none."""
        self.moment = self.moment % LAYER + (index + 1) * LAYER

    @property
    def step(self) -> int:
        return self.moment % LAYER // STEP

    def allocate(self, size: int, part: Part, gpu: int) -> int:
        """The new buffer's number."""
        buffers = self.buffers
        number = len(buffers.sizes)
        buffers.sizes.append(size)
        buffers.parts.append(part)
        if self.stream:
            buffers.streams[number] = self.stream
        self.logs[gpu] += number, self.moment
        return number

    def free(self, number: int, gpu: int) -> None:
        self.logs[gpu] += ~number, self.moment

    def request(self, size: int | Workspace, gpu: int) -> int:
        """A temporary, whose size may be left to the card."""
        if isinstance(size, int):
            return self.allocate(size, Part.TEMPORARIES, gpu)
        number = self.allocate(0, Part.TEMPORARIES, gpu)
        self.buffers.workspaces[number] = size
        return number

    def scratch(self, *sizes: int | Workspace, gpu: int | None = None) -> None:
        """Memory that one kernel takes and gives back."""
        gpu = self.gpu if gpu is None else gpu
        numbers = [self.request(size, gpu) for size in sizes]
        for number in reversed(numbers):
            self.free(number, gpu)

    def empty_cache(self) -> None:
        self.buffers.emptyings.add(self.allocate(0, Part.TEMPORARIES, self.gpu))

    def launch(self, work: Work, flops: float, moved: float) -> None:
        """A kernel that reads and writes `moved` bytes in all."""
        self.kernels.log += self.moment, work, flops, moved

    def devices(self, steps: int, repeats: Sequence[Repeat] = ()) -> list[DeviceTrace]:
        """The job has `steps` steps, and those that were not recorded are like the last. Raises NotPeriodic."""
        logs = (np.fromiter(log, np.int64, len(log)).reshape(-1, 2) for log in self.logs)
        copies = max((each.count for each in repeats), default=1)
        stretches = (with_repeats(log, self.buffers, repeats) for log in logs)
        return [DeviceTrace(self.buffers, each, copies, steps, self.empties_cache) for each in stretches]
