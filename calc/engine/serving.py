"""The estimate of a server, which sizes itself to the card and so brings its own verdict."""

from dataclasses import dataclass

from calc.allocators.history import History
from calc.core.notes import Note
from calc.engine.evaluation import Placement
from calc.engine.result import Estimate, Server, Verdict
from calc.scenario import Scenario
from calc.traces.events import Part
from calc.traces.trace import Trace


@dataclass(frozen=True)
class Deployment:
    """What a server takes of one GPU. Where it does not start, what it would need to."""

    trace: Trace
    history: History
    pool_bytes: int  # the cache that it takes beside the trace
    outside_bytes: int  # the context, and all else that no allocator sees
    below_bytes: int  # how far the range reaches, each way
    above_bytes: int
    server: Server
    verdict: Verdict  # as far as the server's own figures go
    account: tuple[str, str]  # why, in a clause; and a sentence to add
    notes: tuple[Note, ...]


def evaluate_server(deployment: Deployment, placement: Placement, scenario: Scenario) -> Estimate:
    capacity, history, pool = placement.capacity_bytes, deployment.history, deployment.pool_bytes
    allocated, peak = history.allocated_bytes + pool, history.peak(deployment.trace.layer_names)
    process = allocated + deployment.outside_bytes
    high = process + deployment.above_bytes
    verdict = deployment.verdict
    if verdict == Verdict.FITS and capacity is not None and high > capacity:
        verdict = Verdict.TIGHT
    cache = {Part.KV_CACHE.value: peak.parts[Part.KV_CACHE] + pool}
    return Estimate(
        scenario=scenario,
        allocated_bytes=allocated,
        reserved_bytes=allocated,
        process_bytes=process,
        low_bytes=process - deployment.below_bytes,
        high_bytes=high,
        capacity_bytes=capacity,
        verdict=None if capacity is None else verdict,
        card=placement.card,
        correction=placement.correction.description,
        parts={**peak.parts, **cache, "slack": 0, "context": deployment.outside_bytes},
        peak=peak.moment,
        gpu_bytes=(process,),
        notes=deployment.notes,
        server=None if capacity is None else deployment.server,
        _trace=deployment.trace,
        _replay=lambda: [history],
        _pool_bytes=pool,
        _account=deployment.account,
    )
