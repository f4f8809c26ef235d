"""Takes one measurement at a time, on a card or on the host."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil

from calc.devices.records import MeasuredConvolution, Run
from calibrate.children import ChildFailed, Children
from calibrate.frameworks import FRAMEWORKS
from calibrate.messages import Peaks, Probe, Task, Workload
from calibrate.probes import measured
from calibrate.targets import Target
from calibrate.watch import Busy, Reading, Watch

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_ATTEMPTS = 3


class CardInstrument:
    """Ends its child as soon as somebody else wants the card. If they stay beyond its patience, it raises `Busy`."""

    def __init__(self, target: Target, children: Children, sharing: bool, patience_seconds: float) -> None:
        self._children = children
        self._patience_seconds = patience_seconds
        self._watch = Watch(target.device.uuid, sharing)
        self._environment = {"CUDA_VISIBLE_DEVICES": target.device.uuid}  # an index could mean another card
        self.free_bytes = self._watch.free_bytes

    def run(self, workload: Workload) -> Run:
        task = Task(f"calibrate.frameworks.{FRAMEWORKS[workload.allocator].name}:run", (workload,), self._environment)
        return self._undisturbed(lambda: self._run(workload, task))

    def workspaces(self, probes: Sequence[Probe]) -> list[MeasuredConvolution]:
        task = Task("calibrate.frameworks.pytorch:workspaces", (probes,), self._environment)
        sizes: list[dict[str, int]]
        sizes = self._undisturbed(lambda: (self._children.call(task, self._watch.during_child), None))
        return [measured(probe, found) for probe, found in zip(probes, sizes, strict=True) if found]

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

    def _run(self, workload: Workload, task: Task) -> tuple[Run | None, Reading]:
        with self._children.running(task, self._watch.during_child) as advance:
            peaks: Peaks = advance()
            reading = self._watch.reading()
            reserved = peaks.reserved_bytes
            if reserved is None:
                advance()
                reserved = reading.bytes - self._watch.reading().bytes
        possible = 0 < reserved <= reading.bytes
        return _record(workload, Peaks(peaks.allocated_bytes, reserved), reading) if possible else None, reading


class HostInstrument:
    def __init__(self, target: Target) -> None:
        self.free_bytes = min(psutil.virtual_memory().available, target.device.usable_bytes)

    def run(self, workload: Workload) -> Run:
        # A forked child would not count the pages of torch's libraries that its parent had loaded.
        with Children(forking=False, patience_seconds=600) as children:
            resident = children.call(Task("calibrate.frameworks.pytorch:run_on_host", (workload,)))
        return _record(workload, Peaks(), Reading(resident, "resident memory"))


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
