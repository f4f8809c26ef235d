"""What vramplan says of a job on the device that is being checked, by default and with its profile."""

from dataclasses import dataclass, replace

from calc.advice.searches.limits import fitting
from calc.advice.searches.search import Search
from calc.devices import Card, Correction, card_of, correction_for
from calc.devices.defaults import default_correction
from calc.devices.lookup import as_listed
from calc.devices.profiles.profile import Profile
from calc.engine.result import Estimate
from calc.scenario import Scenario
from calibrate.check.results import Basis, Prediction
from calibrate.graphs import predict
from calibrate.messages import Workload
from calibrate.targets import Target

MOST_BATCH = 2**20


@dataclass(frozen=True)
class Predictor:
    target: Target
    profile: Profile | None
    occupied_bytes: int = 0  # by other programs
    budget_bytes: int | None = None

    @property
    def bases(self) -> tuple[Basis, ...]:
        """The last is what vramplan answers with on this machine."""
        return ("default", "profile") if self.profile else ("default",)

    def predictions(self, workload: Workload) -> dict[Basis, Prediction]:
        return {basis: self._prediction(self._estimate(workload, basis)) for basis in self.bases}

    def largest_batch(self, workload: Workload, basis: Basis) -> int:
        def attempt(batch: int) -> Estimate:
            return self._estimate(replace(workload, batch=batch), basis)

        return Search(lambda batch: fitting(attempt(batch)), workload.batch, MOST_BATCH, 1).run()

    def setting(self, mode: str, basis: Basis) -> tuple[Card, Correction]:
        if basis == "profile" and self.profile and (card := card_of(self.profile)):
            correction = correction_for(Scenario(mode=mode), card)
        else:
            card = as_listed(self.target.device.card())
            correction = default_correction(card, "pytorch", mode)
        capacity = self.budget_bytes or card.usable_bytes - self.occupied_bytes
        return card, replace(correction, capacity_bytes=capacity, torch_version=self.target.python.version("torch"))

    def _estimate(self, workload: Workload, basis: Basis) -> Estimate:
        return predict(workload, *self.setting(workload.mode, basis))

    def _prediction(self, estimate: Estimate) -> Prediction:
        return Prediction(
            allocated_bytes=estimate.allocated_bytes,
            reserved_bytes=None if self.target.on_host else estimate.reserved_bytes,
            process_bytes=estimate.process_bytes,
            step_seconds=estimate.step_seconds,
            low_bytes=estimate.low_bytes,
            high_bytes=estimate.high_bytes,
            verdict=estimate.verdict,
        )
