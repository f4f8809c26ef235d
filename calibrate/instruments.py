"""Takes one measurement at a time, on a card or on the host."""

from collections.abc import Sequence

import psutil

from calc.devices.profile import MeasuredConvolution, Run
from calibrate.children import ChildFailed, Children
from calibrate.frameworks import FRAMEWORKS
from calibrate.messages import Job, Peaks, Probe, Task
from calibrate.probes import measured
from calibrate.targets import Target
from calibrate.watch import Reading, Watch

_ATTEMPTS = 3


class CardInstrument:
    """Raises `Busy` as soon as somebody else wants the card, with our child already gone."""

    def __init__(self, target: Target, children: Children, sharing: bool) -> None:
        self._children = children
        self._watch = Watch(target.device.uuid, sharing)
        self._environment = {"CUDA_VISIBLE_DEVICES": target.device.uuid}  # an index could mean another card
        self.free_bytes = self._watch.free_bytes

    def run(self, job: Job) -> Run:
        for _ in range(_ATTEMPTS):
            if run := self._undisturbed_run(job):
                return run
        raise ChildFailed(f"was disturbed by another program {_ATTEMPTS} times")

    def workspaces(self, probes: Sequence[Probe]) -> list[MeasuredConvolution]:
        task = Task("calibrate.frameworks.pytorch:workspaces", (probes,), self._environment)
        self._watch.before_child()
        try:
            sizes = self._children.call(task, self._watch.during_child)
        except ChildFailed:
            self._watch.after_child(None)
            raise
        self._watch.after_child(None)
        return [measured(probe, found) for probe, found in zip(probes, sizes, strict=True) if found]

    def _undisturbed_run(self, job: Job) -> Run | None:
        task = Task(f"calibrate.frameworks.{FRAMEWORKS[job.allocator].name}:run", (job,), self._environment)
        self._watch.before_child()
        try:
            with self._children.running(task, self._watch.during_child) as advance:
                peaks: Peaks = advance()
                reading = self._watch.reading()
                reserved = peaks.reserved_bytes
                if reserved is None:
                    advance()
                    reserved = reading.bytes - self._watch.reading().bytes
        except ChildFailed:
            self._watch.after_child(None)  # it may have failed because a job took the memory
            raise
        if self._watch.after_child(reading) and 0 < reserved <= reading.bytes:
            return _run(job, Peaks(peaks.allocated_bytes, reserved), reading)
        return None


class HostInstrument:
    def __init__(self, target: Target) -> None:
        self.free_bytes = min(psutil.virtual_memory().available, target.device.usable_bytes)

    def run(self, job: Job) -> Run:
        # A forked child would not count the pages of torch's libraries that its parent had loaded.
        with Children(forking=False, patience_seconds=600) as children:
            resident = children.call(Task("calibrate.frameworks.pytorch:run_on_host", (job,)))
        return _run(job, Peaks(), Reading(resident, "resident memory"))


def _run(job: Job, peaks: Peaks, reading: Reading) -> Run:
    return Run(
        model=job.model,
        mode=job.mode,
        precision=job.precision,
        batch=job.batch,
        allocated_bytes=peaks.allocated_bytes,
        reserved_bytes=peaks.reserved_bytes,
        process_bytes=reading.bytes,
        source=reading.source,
    )
