"""Takes one measurement at a time, on a card or on the host."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import psutil

from calc.core.units import MIB
from calc.devices import nvml
from calc.devices.profiles.records import MeasuredConvolution, MeasuredRecurrence, Run, TimedKernel
from calibrate.children import ChildFailed, Children
from calibrate.frameworks import ALLOCATOR_SETTINGS, FRAMEWORKS
from calibrate.graphs import with_zero_weights
from calibrate.messages import Peaks, Probe, RecurrentProbe, Task, Workload
from calibrate.probes import measured
from calibrate.targets import Target
from calibrate.watch import Busy, Reading, Watch

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_ATTEMPTS = 3
_TIMINGS = "calibrate.frameworks.timing:timings"
_CARD_TENSOR_BYTES, _HOST_TENSOR_BYTES = 256 * MIB, 16 * MIB  # beyond any card's cache; as large as a CPU job's
_PYTORCH, _CUDNN = "calibrate.frameworks.pytorch", "calibrate.frameworks.cudnn"


class Unusable(Exception):
    """PyTorch can't run on this card. The message says why."""


class CardInstrument:
    """Ends its child as soon as somebody else wants the card. If they stay beyond its patience, it raises `Busy`."""

    def __init__(self, target: Target, children: Children, sharing: bool, patience_seconds: float) -> None:
        self._children = children
        self._patience_seconds = patience_seconds
        self._watch = Watch(target.device.uuid, sharing)
        self._environment = {"CUDA_VISIBLE_DEVICES": target.device.uuid}  # an index could mean another card
        self.free_bytes, self.occupied_bytes = self._watch.free_bytes, self._watch.used_bytes
        try:
            self.libraries: dict[str, str | None] = children.call_first(self._task(f"{_PYTORCH}:libraries"))
        except ChildFailed as failure:
            raise Unusable(f"starting PyTorch on it {failure}; it needs a build that supports this card") from None

    def run(self, workload: Workload) -> Run:
        framework = FRAMEWORKS[workload.allocator]
        graph = [with_zero_weights(workload.model)] if framework.runs_graphs else []
        settings = ALLOCATOR_SETTINGS.get(workload.allocator, {})
        peaks, reading = self._job(
            self._task(f"calibrate.frameworks.{framework.name}:run", workload, *graph, **settings)
        )
        assert reading
        return _record(workload, peaks, reading)

    def attempt(self, workload: Workload) -> tuple[Peaks, Reading | None]:
        """A job that may fill the card. There is no reading where it ran out of memory."""
        return self._job(self._task(f"{_PYTORCH}:attempt", workload))

    def workspaces(self, probes: Sequence[Probe]) -> list[MeasuredConvolution]:
        sizes = self._call(f"{_CUDNN}:convolutions", probes)
        return [measured(probe, found) for probe, found in zip(probes, sizes, strict=True) if found]

    def recurrences(self, probes: Sequence[RecurrentProbe]) -> list[MeasuredRecurrence]:
        found = zip(probes, self._call(f"{_CUDNN}:recurrences", probes), strict=True)
        return [MeasuredRecurrence(**probe._asdict(), space_bytes=sizes) for probe, sizes in found if sizes]

    def timings(self) -> list[TimedKernel]:
        found = self._call(_TIMINGS, "cuda", min(_CARD_TENSOR_BYTES, self.free_bytes // 16))
        return [TimedKernel(**each._asdict()) for each in found]

    def _call(self, function: str, *arguments: object) -> Any:
        task = self._task(function, *arguments)
        return self._undisturbed(lambda: (self._children.call(task, self._watch.during_child), None))

    def _task(self, function: str, *arguments: object, **settings: str) -> Task:
        return Task(function, arguments, self._environment | settings)

    def _job(self, task: Task) -> tuple[Peaks, Reading | None]:
        def measure() -> tuple[tuple[Peaks, Reading | None] | None, Reading | None]:
            with self._children.running(task, self._watch.during_child) as advance:
                peaks: Peaks | None = advance()
                if peaks is None:
                    return (Peaks(), None), None
                reading = self._watch.reading()
                reserved = peaks.reserved_bytes
                if reserved is None:
                    advance()
                    reserved = reading.bytes - self._watch.reading().bytes
            possible = 0 < reserved <= reading.bytes
            return (replace(peaks, reserved_bytes=reserved), reading) if possible else None, reading

        return self._undisturbed(measure)

    def _undisturbed(self, measure: Callable[[], tuple[Result | None, Reading | None]]) -> Result:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if (result := self._watched(measure)) is not None:
                    return result
            except Busy:
                if not (attempts_left and self._patience_seconds):
                    raise
                log.warning("Another job arrived. Waiting up to %g s for it to finish.", self._patience_seconds)
                if not self._watch.idle_again(self._patience_seconds):
                    raise
        raise ChildFailed(f"was disturbed by another program {_ATTEMPTS} times")

    def _watched(self, measure: Callable[[], tuple[Result | None, Reading | None]]) -> Result | None:
        self._watch.before_child()
        try:
            result, reading = measure()
        except ChildFailed:
            self._watch.after_child(None)  # it may have failed because a job took the memory
            raise
        return result if self._watch.after_child(reading) else None


class HostInstrument:
    def __init__(self, target: Target) -> None:
        self._python = target.python
        self.free_bytes = min(psutil.virtual_memory().available, target.device.usable_bytes)
        self.occupied_bytes = 0
        self.libraries: dict[str, str | None] = {}

    def run(self, workload: Workload) -> Run:
        return _record(workload, *self.attempt(workload))

    def timings(self) -> list[TimedKernel]:
        with Children(False, 600, self._python) as children:
            found = children.call(Task(_TIMINGS, ("cpu", _HOST_TENSOR_BYTES), {"CUDA_VISIBLE_DEVICES": ""}))
        return [TimedKernel(**each._asdict()) for each in found]

    def attempt(self, workload: Workload) -> tuple[Peaks, Reading]:
        task = Task(f"{_PYTORCH}:run_on_host", (workload,), {"CUDA_VISIBLE_DEVICES": ""})
        # A forked child would not count the pages of torch's libraries that its parent had loaded.
        with Children(False, 600, self._python) as children, children.running(task) as advance:
            peaks, pid, resident = advance()
            if resident is None:  # on Windows
                resident = psutil.Process(pid).memory_info()._asdict()["peak_wset"]
        return peaks, Reading(resident, "resident memory")


Instrument: TypeAlias = CardInstrument | HostInstrument


@contextmanager
def instrument_for(target: Target, children: Children, sharing: bool, patience_seconds: float) -> Iterator[Instrument]:
    """Raises `Busy` or `Unusable`."""
    if target.on_host:
        yield HostInstrument(target)
    else:
        with nvml.session():
            yield CardInstrument(target, children, sharing, patience_seconds)


def _record(workload: Workload, peaks: Peaks, reading: Reading) -> Run:
    return Run(
        model=workload.model,
        mode=workload.mode,
        precision=workload.precision,
        batch=workload.batch,
        allocated_bytes=peaks.allocated_bytes,
        reserved_bytes=peaks.reserved_bytes,
        process_bytes=reading.bytes,
        source=reading.source,
    )
