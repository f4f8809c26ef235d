"""The share of a card that vLLM is given, and what its process takes beside that."""

from calc.core.units import GIB, MIB
from calc.devices import correction_for, find_card
from calc.engine.evaluation import Placement
from calc.runtimes.vllm.releases import LARGE, release_of, scheduler_for
from calc.scenario import Scenario

_NCCL_AT_START = GIB
GRAPHS, MOST_GRAPHS = 600 * MIB, 1950 * MIB


def placement_of(job: Scenario) -> Placement:
    card = find_card(job.gpu, job.calibration) if job.gpu else None
    return Placement.of(card, correction_for(job, card), job)


def graphs_bytes(job: Scenario, placement: Placement, size: int = GRAPHS) -> int:
    """Its CUDA graphs. 0.19's are taken to be half as large under the smaller scheduler."""
    is_whole = release_of(job).measures or scheduler_for(job, placement.card).tokens >= LARGE.tokens
    return (size if is_whole else size // 2) if placement.correction.context_bytes else 0


def beside_share(job: Scenario, placement: Placement) -> int:
    """The context and NCCL are there before it looks at the card. 0.19 captures its graphs after it has."""
    context = placement.correction.context_bytes
    graphs = 0 if release_of(job).measures else graphs_bytes(job, placement)
    return context + graphs + (_NCCL_AT_START if context and job.gpus > 1 else 0)


def share_bytes(job: Scenario, placement: Placement) -> int:
    """Of the card; or of a budget that is less, and then no more than keeps the whole process within it."""
    fraction, card = job.memory_fraction or release_of(job).fraction, placement.correction.capacity_bytes
    if not job.budget or (card and card <= job.budget):
        return int((card or 0) * fraction)
    return max(min(int(job.budget * fraction), (placement.capacity_bytes or 0) - beside_share(job, placement)), 0)


def fraction_of_card(job: Scenario, placement: Placement) -> float | None:
    """--gpu-memory-utilization, where it has to be given."""
    card = placement.correction.capacity_bytes
    if not job.budget or (card and card <= job.budget):
        return job.memory_fraction
    return max(int(100 * share_bytes(job, placement) / (card or job.budget)) / 100, 0.01)


def roomy_fraction(job: Scenario, placement: Placement, above_bytes: int) -> float:
    """The largest with which the process stays within what is free, even if it takes so much more."""
    whole = min(filter(None, (placement.correction.capacity_bytes, job.budget)), default=1)
    return int(100 * ((placement.capacity_bytes or 0) - beside_share(job, placement) - above_bytes) / whole) / 100
