"""A vLLM server on a card: it takes a share of the memory, and gives its cache what the model leaves of that."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from calc.allocators import replay
from calc.allocators.history import History
from calc.core.dtypes import FLOAT32
from calc.core.notes import Note
from calc.core.text import counted
from calc.core.units import GIB, MIB, format_apart, format_bytes
from calc.devices import Card, Correction
from calc.devices.hardware import Hardware
from calc.engine.evaluation import Placement
from calc.engine.result import Server, Verdict
from calc.engine.serving import Deployment
from calc.runtimes.vllm.cache import PagedCache
from calc.runtimes.vllm.profiling import LARGE, Scheduler, profile, scheduler_for, served_type
from calc.scenario import VLLM_FRACTION, Scenario
from calc.sources.transformers.model import LanguageModel
from calc.traces.events import Part
from calc.traces.trace import Trace

# What profiling finds outside PyTorch: kernels, and with several GPUs NCCL's buffers. By the number of GPUs, from the
# logs of H100 servers that llm-d published; see docs/language-models.md.
_OUTSIDE_TORCH = {1: 256 * MIB, 2: 2120 * MIB, 4: 2200 * MIB}
# What vLLM leaves out of its share: NCCL as it starts, and the CUDA graphs that it captures once the cache is there.
_NCCL_AT_START = GIB
_GRAPHS, _MOST_GRAPHS = 600 * MIB, 1950 * MIB  # half as much under the smaller scheduler
_PROFILE_MARGIN = 0.1  # torch.compile plans the pass's buffers in its own way


@dataclass(frozen=True)
class Startup:
    """`scenario` has its sizes filled in."""

    model: LanguageModel
    scenario: Scenario
    placement: Placement

    def deployment(self) -> Deployment:
        """Where the cache is too small, the figures are those with the cache that the job needs."""
        job, block = self.scenario, self._paged.block_bytes
        # The sampler is tried again beside the cache and the graphs, and may not find its last buffers free.
        resampling = FLOAT32.bytes_for(self._scheduler.requests * self.model.decoder.vocabulary)
        verdict = Verdict.of(self._fits, self._server.low_cache_tokens >= (job.batch or 1) * (job.context or 1))
        return Deployment(
            self._trace,
            self._profiled[0],
            pool_bytes=max(self._cache_bytes, self._needed) // block * block,
            outside_bytes=self._beside_share + self._outside_torch,
            below_bytes=self._graphs(_GRAPHS),
            above_bytes=self._graphs(_MOST_GRAPHS - _GRAPHS) + resampling * self.correction.has_range,
            server=self._server,
            verdict=verdict,
            account=self._account(verdict),
            notes=tuple(self._notes()),
        )

    @property
    def card(self) -> Card | None:
        return self.placement.card

    @property
    def correction(self) -> Correction:
        return self.placement.correction

    @property
    def _capacity(self) -> int | None:
        return self.placement.capacity_bytes

    @cached_property
    def _scheduler(self) -> Scheduler:
        return scheduler_for(self.card, self.scenario.budget)

    @cached_property
    def _trace(self) -> Trace:
        return profile(self.model, self.scenario, self._scheduler)

    @cached_property
    def _paged(self) -> PagedCache:
        decoder, job = self.model.decoder, self.scenario
        return PagedCache.of(
            decoder, job.gpus, served_type(decoder, job), bool(job.kv_precision), self._scheduler.tokens
        )

    @cached_property
    def _profiled(self) -> tuple[History, int]:
        """The profiling pass, and the most that it adds to the weights."""

        def replayed() -> tuple[History, int]:
            history = replay(self._trace.devices[0].requests(self.placement.size_of), "pytorch")
            return history, history.allocated_bytes - history.peak(self._trace.layer_names).parts[Part.WEIGHTS]

        found: tuple[History, int] = self.model.simulated.get((self._trace, Hardware.of(self.card)), replayed)
        return found

    def _graphs(self, size: int) -> int:
        return (size if self._scheduler == LARGE else size // 2) if self.correction.context_bytes else 0

    @property
    def _outside_torch(self) -> int:
        known = max(gpus for gpus in _OUTSIDE_TORCH if gpus <= self.scenario.gpus)
        return _OUTSIDE_TORCH[known] if self.correction.context_bytes else 0

    @property
    def _beside_share(self) -> int:
        context = self.correction.context_bytes
        return context + self._graphs(_GRAPHS) + (_NCCL_AT_START if context and self.scenario.gpus > 1 else 0)

    @property
    def _beside_cache(self) -> int:
        return self._profiled[0].allocated_bytes + self._outside_torch

    @property
    def _share(self) -> int:
        """Of the card, or of a budget that is less."""
        whole = min(filter(None, (self.correction.capacity_bytes, self.scenario.budget)), default=0)
        return int(whole * (self.scenario.memory_fraction or VLLM_FRACTION))

    @property
    def _cache_bytes(self) -> int:
        return max(self._share - self._beside_cache, 0)

    @property
    def _needed(self) -> int:
        return (self.scenario.batch or 1) * self._paged.bytes_for(self.scenario.context or 1)

    @property
    def _overflows(self) -> bool:
        return self._capacity is not None and self._share + self._beside_share > self._capacity

    @property
    def _fits(self) -> bool:
        return self._capacity is not None and not self._overflows and self._cache_bytes >= self._needed

    @cached_property
    def _server(self) -> Server:
        paged, size = self._paged, self._cache_bytes
        margin = _OUTSIDE_TORCH[1] + int(_PROFILE_MARGIN * self._profiled[1]) if self.correction.has_range else 0
        requests = 0 if self._overflows else size // paged.bytes_for(self.scenario.context or 1)
        longest = bisect_right(range(1, self.model.decoder.max_position_embeddings + 1), size, key=paged.bytes_for)
        return Server(
            cache_tokens=paged.tokens_in(size),
            low_cache_tokens=paged.tokens_in(size - margin),
            high_cache_tokens=paged.tokens_in(size + margin),
            starts=requests > 0,
            requests=requests,
            longest_context=0 if self._overflows else longest,
            needed_bytes=self._beside_share + self._beside_cache + self._needed,
            allowed_bytes=min(self._share + self._beside_share, self._capacity or 0),
        )

    def _account(self, verdict: Verdict) -> tuple[str, str]:
        job, server = self.scenario, self._server
        longest = f"The longest context is {server.longest_context:,} tokens." if server.longest_context else ""
        if server.starts:
            running = f"{counted(server.requests, 'request')} of {job.context:,} tokens at once"
            running += "" if self._fits else f", not {job.batch:,}"
            doubt = f"But the cache may hold only {server.low_cache_tokens:,}."
            starts = f"vLLM starts with a cache of {server.cache_tokens:,} tokens, and runs {running}"
            return starts, doubt if verdict == Verdict.TIGHT else longest
        if server.needed_bytes <= server.allowed_bytes:
            free = format_bytes(server.allowed_bytes)
            return f"vLLM does not start, since its share of the card is more than the {free} that is free", ""
        need, allowed = format_apart(server.needed_bytes, server.allowed_bytes)
        reason = f"it needs about {need}{' on each GPU' * (job.gpus > 1)}, and may take only {allowed}"
        return f"vLLM does not start, since {reason}", longest

    def _notes(self) -> Iterator[Note]:
        job, (tokens, requests), decoder = self.scenario, self._scheduler, self.model.decoder
        yield Note(f"This is vLLM 0.19, by default with up to {tokens:,} tokens and {requests:,} requests in a step.")
        if self._capacity is None:
            yield Note("With no card, the cache is just large enough. vLLM fills a share of the card.", setting="gpu")
        elif self._overflows:
            taken = format_bytes(self._share + self._beside_share)
            yield Note(f"vLLM would take {taken}, more than is free. Lower its fraction.", setting="memory_fraction")
        elif self.card and job.budget and job.budget < self.card.usable_bytes:
            fraction = int(100 * self._share / self.card.usable_bytes) / 100
            yield Note(f"To keep to the budget, start it with --gpu-memory-utilization {fraction}.", setting="budget")
        if self._fits and self._server.cache_tokens < (job.batch or 1) * (job.context or 1):
            text = "vLLM counts its cache's tokens as if every layer kept all of them. This model's layers keep fewer"
            yield Note(f"{text}, so {counted(self._server.requests, 'request')} can still run.")
        if decoder.quantisation:
            ending = ", so quantize changes nothing." if job.quantize else "."
            yield Note(f"The checkpoint is stored as {decoder.quantisation.format}{ending}", setting="quantize")
        if decoder.tower:
            yield Note("The vision tower's weights are counted. What profiling it takes is a guess.", guess=True)
        if self.correction.context_bytes:
            likely, most = (format_bytes(self._graphs(each)) for each in (_GRAPHS, _MOST_GRAPHS))
            text = f"CUDA graphs are taken to need {likely}, and at most {most}."
            yield Note(f"{text} Memory outside PyTorch is taken to be as on the H100.", guess=True)
