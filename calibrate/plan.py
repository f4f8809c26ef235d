"""Which jobs are measured, and at what sizes."""

from dataclasses import dataclass, replace
from itertools import product

from calc.core.units import GIB, MIB
from calc.devices import Card, Correction
from calibrate.frameworks import FRAMEWORKS
from calibrate.graphs import predict
from calibrate.messages import Workload
from calibrate.references import REFERENCES

# Shares of the free memory: what a small and a large job allocate, and the most that either may reserve.
_SHARES = (0.08, 0.3)
_MOST_RESERVED = 0.5
# Kernels take other paths for a tensor of over 2**31 elements, and inference holds only a few tensors.
_MOST_BYTES = {"train": 48 * GIB, "infer": 6 * GIB}
# On the host, time sets the limit.
_HOST_BYTES = {"train": (250 * MIB, 900 * MIB), "infer": (120 * MIB, 400 * MIB)}
LEAST_BATCH = 2  # BatchNorm can't train on one value a channel


@dataclass(frozen=True)
class Planner:
    card: Card
    free_bytes: int
    workspaces: Correction
    quick: bool

    def workloads(self, allocator: str) -> list[Workload]:
        """Every model in every mode, once small and once large. Sizes meet precisions in every pairing."""
        framework = FRAMEWORKS[allocator]
        precisions = ("fp32",) if self.workspaces.on_host else framework.precisions
        workloads = []
        for (at, model), (turn, mode) in product(enumerate(REFERENCES), enumerate(framework.modes)):
            for size in [(at + turn) % 2] if self.quick else [0, 1]:
                precision = precisions[(size + at // 2) % len(precisions)]
                workloads.append(self.sized(model, mode, precision, allocator, large=bool(size)))
        return workloads

    def _wanted_bytes(self, mode: str, size: int) -> float:
        if self.workspaces.on_host:
            return min(_HOST_BYTES[mode][size] / (2 if self.quick else 1), _SHARES[size] * self.free_bytes)
        return _SHARES[size] * min(self.free_bytes, _MOST_BYTES[mode] / max(_SHARES))

    def sized(self, model: str, mode: str, precision: str, allocator: str, large: bool) -> Workload:
        """The peak is nearly in proportion to the batch once that is large, so a few rescalings reach the size."""
        workload, wanted_bytes = Workload(model, mode, precision, 64, allocator), self._wanted_bytes(mode, large)
        for _ in range(2):
            workload = _scaled(workload, wanted_bytes / predict(workload, self.card, self.workspaces).allocated_bytes)
        most = _MOST_RESERVED * self.free_bytes
        while workload.batch > LEAST_BATCH and predict(workload, self.card, self.workspaces).reserved_bytes > most:
            workload = _scaled(workload, 0.75)
        return workload


def _scaled(workload: Workload, factor: float) -> Workload:
    return replace(workload, batch=max(LEAST_BATCH, int(workload.batch * factor)))
