"""What a check finds. These records are the JSON report, so none may hold a host or user name, a path or a UUID."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["ran", "out of memory", "failed"]
Basis = Literal["default", "profile"]


@dataclass(frozen=True)
class Figures:
    allocated_bytes: int | None
    reserved_bytes: int | None
    process_bytes: int
    step_seconds: float | None


@dataclass(frozen=True)
class Prediction(Figures):
    low_bytes: int
    high_bytes: int
    verdict: str | None


@dataclass(frozen=True)
class Trial:
    model: str
    mode: str
    precision: str
    batch: int
    outcome: Outcome
    measured: Figures | None
    predicted: Mapping[Basis, Prediction]

    @property
    def wrongly_fits(self) -> bool:
        """Judged by what vramplan answers on this machine, which is from the profile if there is one."""
        answer = self.predicted.get("profile") or self.predicted["default"]
        return self.outcome == "out of memory" and answer.verdict == "fits"


@dataclass(frozen=True)
class LargestBatch:
    model: str
    mode: str
    precision: str
    measured: int | None  # the largest that ran; None where a trial failed for another reason than memory
    predicted: Mapping[Basis, int]
    trials: tuple[Trial, ...]


@dataclass
class Findings:
    """Of one device. They grow as the check goes on, so that one that is cut short keeps what it has."""

    device: Mapping[str, object]
    software: Mapping[str, str | None]
    profile_date: str | None
    capacity_bytes: int  # that the largest batches were sought in
    jobs: list[Trial] = field(default_factory=list)
    largest_batches: list[LargestBatch] = field(default_factory=list)
    complete: bool = False

    @property
    def trials(self) -> list[Trial]:
        return [*self.jobs, *(trial for search in self.largest_batches for trial in search.trials)]
