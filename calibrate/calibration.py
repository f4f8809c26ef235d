"""Calibrates one device: workspaces and rates, then for each allocator the reference jobs, fit and profile."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from calc.devices import Correction
from calc.devices.correction import no_workspace
from calc.devices.kernels.workspace import shipped_rules
from calc.devices.profiles.measured_rates import impossibilities
from calc.devices.profiles.measured_spaces import MeasuredWorkspaces
from calc.devices.profiles.profile import Profile
from calc.devices.profiles.records import MeasuredConvolution, MeasuredRecurrence, Run, TimedKernel
from calc.devices.profiles.store import save, writing
from calibrate.children import ChildFailed, Children
from calibrate.fit import FEWEST_MODELS, fit
from calibrate.frameworks import FRAMEWORKS
from calibrate.instruments import CardInstrument, Instrument, Unusable, instrument_for
from calibrate.plan import Planner
from calibrate.probes import probe_batches, recurrent_batches
from calibrate.targets import Target

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # what is being measured, how many are done, and of how many

_HOPELESS_FAILURES = 4  # at the start, before any success


@dataclass(frozen=True)
class Failure:
    """An allocator that got no new profile. Any old one stays."""

    allocator: str
    reason: str


@dataclass(frozen=True)
class Calibration:
    target: Target
    children: Children
    quick: bool = False
    sharing: bool = False
    patience_seconds: float = 0  # for a job that arrives to finish
    progress: Progress = lambda what, done, total: None

    def profiles(self, allocators: Sequence[str]) -> Iterator[Profile | Failure]:
        """Each is stored as soon as it is whole. Raises `Busy` to give way to another job."""
        with writing():  # a folder that can't be written fails now, not after minutes of measuring
            pass
        try:
            with instrument_for(self.target, self.children, self.sharing, self.patience_seconds) as instrument:
                yield from self._profiles(allocators, instrument)
        except Unusable as unusable:
            yield from (Failure(allocator, str(unusable)) for allocator in allocators)

    def _convolutions(self, instrument: CardInstrument) -> list[MeasuredConvolution]:
        batches = probe_batches(instrument.free_bytes, self.quick)
        found, failures = self._each("workspaces", batches, instrument.workspaces, lambda batch: "a group of probes")
        if convolutions := [convolution for batch in found for convolution in batch]:
            return convolutions
        raise Unusable(f"measuring convolutions {failures[-1] if failures else 'gave no result'}")

    def _recurrences(self, instrument: CardInstrument) -> list[MeasuredRecurrence]:
        batches = recurrent_batches(instrument.free_bytes, self.quick)
        found, _ = self._each("recurrent layers", batches, instrument.recurrences, lambda batch: batch[0].cell)
        return [recurrence for batch in found for recurrence in batch]

    def _timings(self, instrument: Instrument) -> list[TimedKernel]:
        """None where they would mislead. The profile's memory is still worth having."""
        if self.sharing:
            log.warning("%s: nothing is timed with --force, since other jobs would slow it.", self.target)
            return []
        found, _ = self._each("rates", ["timing"], lambda _: instrument.timings(), str)
        timings = found[0] if found else []
        if reason := next(impossibilities(timings, self.target.device), None):
            log.warning("%s: its rates are not stored, because %s.", self.target, reason)
            return []
        return timings

    def _profiles(self, allocators: Sequence[str], instrument: Instrument) -> Iterator[Profile | Failure]:
        convolutions = self._convolutions(instrument) if isinstance(instrument, CardInstrument) else []
        recurrences = self._recurrences(instrument) if isinstance(instrument, CardInstrument) else []
        card, timings = self.target.device.card(), self._timings(instrument)
        shipped = no_workspace if self.target.on_host else shipped_rules(card.compute_capability)
        workspaces = Correction(
            "workspaces",
            workspace=MeasuredWorkspaces(convolutions, shipped),
            torch_version=self.target.python.version("torch"),
            on_host=self.target.on_host,
        )
        planner = Planner(card, instrument.free_bytes, workspaces, self.quick)
        for allocator in allocators:
            workloads = planner.workloads(allocator)
            runs, failures = self._each(allocator, workloads, instrument.run, lambda it: f"{it.model} ({it.mode})")
            if not _enough(runs, FRAMEWORKS[allocator].modes):
                yield Failure(allocator, f"only {len(runs)} of {len(workloads)} jobs ran, and one {failures[-1]}")
                continue
            modes, judged = fit(runs, card, allocator, workspaces)
            profile = Profile(
                measured=datetime.now(UTC).replace(microsecond=0),
                device=self.target.device,
                allocator=allocator,
                software=self.target.software(allocator) | instrument.libraries,
                modes=modes,
                runs=tuple(judged),
                convolutions=tuple(convolutions),
                recurrences=tuple(recurrences),
                timings=tuple(timings),
            )
            save(profile)
            yield profile

    def _each(
        self, title: str, items: Sequence[Item], measure: Callable[[Item], Result], name: Callable[[Item], str]
    ) -> tuple[list[Result], list[ChildFailed]]:
        results: list[Result] = []
        failures: list[ChildFailed] = []
        what = f"{self.target}: {title}"
        with stage(self.progress, what, items) as in_turn:
            for item in in_turn:
                try:
                    results.append(measure(item))
                except ChildFailed as failure:
                    log.warning("%s: %s is left out, because it %s.", what, name(item), failure)
                    failures.append(failure)
                    if not results and len(failures) == _HOPELESS_FAILURES:
                        break
        return results, failures


@contextmanager
def stage(progress: Progress, what: str, items: Sequence[Item]) -> Iterator[Iterator[Item]]:
    """Gives the items, and reports each as it is taken. However it is left, the stage is reported as over."""

    def in_turn() -> Iterator[Item]:
        for done, item in enumerate(items):
            progress(what, done, len(items))
            yield item

    try:
        yield in_turn()
    finally:
        progress(what, len(items), len(items))


def _enough(runs: Sequence[Run], modes: Sequence[str]) -> bool:
    return all(len({run.model for run in runs if run.mode == mode}) >= FEWEST_MODELS for mode in modes)
