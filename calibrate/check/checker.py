"""Runs the check's jobs on one device, and seeks the largest batch of two."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

from calc.core.units import GIB, MIB
from calc.devices.hardware import Hardware
from calc.devices.lookup import profile_for
from calibrate.calibration import Progress, stage
from calibrate.check.predictions import MOST_BATCH, Predictor
from calibrate.check.results import Figures, Findings, LargestBatch, Outcome, Trial
from calibrate.children import ChildFailed
from calibrate.instruments import Instrument
from calibrate.messages import Workload
from calibrate.plan import LEAST_BATCH, Planner
from calibrate.references import HELD_OUT
from calibrate.targets import Target

log = logging.getLogger(__name__)

_SEARCHED = ("resnet50", "gpt")  # in training: inference would need tensors of over 2**31 elements to fill a card
_FIRST_STRIDE, _PRECISION = 0.02, 0.01  # of the batch
# A host that runs out swaps or kills, so its largest batches are sought in a budget. Time keeps that small.
_HOST_BUDGET_BYTES = 2 * GIB + 256 * MIB


@dataclass(frozen=True)
class Checker:
    target: Target
    instrument: Instrument
    quick: bool
    sharing: bool
    progress: Progress

    def start(self) -> Findings:
        device, profile = self.target.device, self._predictor().profile
        return Findings(
            device=device.model_dump(mode="json", exclude={"uuid"}),
            software=self.target.software("pytorch") | self.instrument.libraries,
            profile_date=str(profile.measured.date()) if profile else None,
            capacity_bytes=self._host_budget() or self.instrument.free_bytes,
        )

    def carry_out(self, findings: Findings) -> None:
        """Raises `Busy` to give way to another job."""
        predictor = self._predictor()
        with stage(self.progress, f"{self.target}: jobs", self._workloads()) as workloads:
            for workload in workloads:
                findings.jobs.append(self._trial(workload, predictor))
        if self.sharing:
            log.warning("%s: no largest batch is sought with --force, since that fills the card.", self.target)
        else:
            predictor = replace(predictor, budget_bytes=self._host_budget())
            with stage(self.progress, f"{self.target}: largest batches", _SEARCHED) as models:
                for model in models:
                    workload = Workload(model, "train", self._precisions()[-1], LEAST_BATCH, "pytorch")
                    findings.largest_batches.append(self._largest_batch(workload, predictor))
        findings.complete = all(trial.outcome != "failed" for trial in findings.trials)

    def _predictor(self) -> Predictor:
        profile = profile_for(self.target.device.card(), "pytorch")
        return Predictor(self.target, profile, self.instrument.occupied_bytes)

    def _host_budget(self) -> int | None:
        return min(_HOST_BUDGET_BYTES, self.instrument.free_bytes // 2) if self.target.on_host else None

    def _precisions(self) -> tuple[str, ...]:
        if self.target.on_host:
            return ("fp32",)
        return "fp32", "amp-bf16" if Hardware.of(self.target.device.card()).has("ampere") else "amp-fp16"

    def _workloads(self) -> list[Workload]:
        """Sized by the default, so that a check runs the same jobs before and after calibrating."""
        workloads, precisions = [], self._precisions()
        for (at, model), (turn, mode) in product(enumerate(HELD_OUT), enumerate(("train", "infer"))):
            card, correction = self._predictor().setting(mode, "default")
            planner = Planner(card, self.instrument.free_bytes, replace(correction, capacity_bytes=None), self.quick)
            for precision in [precisions[(at + turn) % len(precisions)]] if self.quick else precisions:
                large = precision != "fp32"
                workloads.append(planner.sized(model, mode, precision, "pytorch", large))
        return workloads

    def _trial(self, workload: Workload, predictor: Predictor) -> Trial:
        outcome: Outcome
        measured = None
        try:
            peaks, reading = self.instrument.attempt(workload)
        except ChildFailed as failure:
            log.warning("%s: %s (%s) is left out, because it %s.", self.target, workload.model, workload.mode, failure)
            outcome = "failed"
        else:
            if reading:
                measured = Figures(peaks.allocated_bytes, peaks.reserved_bytes, reading.bytes, peaks.step_seconds)
            over = reading is None or reading.bytes > (predictor.budget_bytes or reading.bytes)
            outcome = "out of memory" if over else "ran"
        job = workload.model, workload.mode, workload.precision, workload.batch
        return Trial(*job, outcome, measured, predictor.predictions(workload))

    def _largest_batch(self, workload: Workload, predictor: Predictor) -> LargestBatch:
        predicted = {basis: predictor.largest_batch(workload, basis) for basis in predictor.bases}
        trials: list[Trial] = []

        def attempt(batch: int) -> Outcome:
            trials.append(self._trial(replace(workload, batch=batch), predictor))
            return trials[-1].outcome

        measured = largest_that_runs(attempt, predicted[predictor.bases[-1]])
        return LargestBatch(workload.model, workload.mode, workload.precision, measured, predicted, tuple(trials))


def largest_that_runs(attempt: Callable[[int], Outcome], guess: int) -> int | None:
    """To within 1%. A trial takes seconds, so it strides out from the guess to a bracket, and bisects that."""
    ran, refused = 0, None
    batch = max(1, guess)
    stride = max(1, round(_FIRST_STRIDE * batch))
    while ran < MOST_BATCH and (refused is None or refused - ran > max(1, _PRECISION * ran)):
        match attempt(batch):
            case "ran":
                ran = batch
            case "out of memory":
                refused = batch
            case "failed":
                return None
        batch = ran + stride if refused is None else (ran + refused) // 2 if ran else max(1, refused - stride)
        stride *= 2
    return ran
