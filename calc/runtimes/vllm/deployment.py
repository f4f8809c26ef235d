"""A vLLM server on a card: it takes a share of the memory, and gives its cache what the model leaves of that."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property

from calc.allocators.history import History
from calc.allocators.replay import replay
from calc.core.dtypes import FLOAT32
from calc.core.notes import Note
from calc.core.text import counted
from calc.core.units import GIB, MIB, format_apart, format_bytes
from calc.devices.hardware import Hardware
from calc.engine.evaluation import Placement
from calc.engine.result import Server, Verdict
from calc.engine.serving import Deployment
from calc.network.shapes import CannotRun
from calc.runtimes.vllm import share, support
from calc.runtimes.vllm.cache import PagedCache
from calc.runtimes.vllm.profiling import profile
from calc.runtimes.vllm.releases import release_of, scheduler_for
from calc.runtimes.vllm.share import GRAPHS, MOST_GRAPHS
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel
from calc.traces.events import Part
from calc.traces.trace import Trace

# What profiling finds outside PyTorch: kernels, and with several GPUs NCCL's buffers. By the number of GPUs, from the
# logs of H100 servers that llm-d published; see docs/language-models.md.
_OUTSIDE_TORCH = {1: 256 * MIB, 2: 2120 * MIB, 4: 2200 * MIB}
_PROFILE_MARGIN = 0.1  # torch.compile plans the pass's buffers in its own way
_LEFT_FREE, _LEFT_FREE_OF_THE_PASS = GIB, 0.75  # whichever is more, where it measures


class Startup:
    """`scenario` has its sizes filled in. The profiling pass is simulated only once a figure needs it."""

    def __init__(self, model: LanguageModel, scenario: Scenario, placement: Placement) -> None:
        self.model, self.scenario, self.placement = model, scenario, placement
        self.card, self.correction, self._capacity = placement.card, placement.correction, placement.capacity_bytes
        self._release, self._scheduler = release_of(scenario), scheduler_for(scenario, self.card)
        self._dtype = support.served_type(model, scenario, self.card)
        self._refusal = support.refusal(model, scenario, self.card)
        self._beside_share = share.beside_share(scenario, placement)
        fp8, (tokens, requests) = support.keeps_fp8_cache(model, scenario), self._scheduler
        self._paged = paged = PagedCache.of(self._release, model.decoder, scenario.gpus, self._dtype, fp8, tokens)
        # Its CUDA graphs need a block for each request of a step, where the layers keep a state.
        keeps_state = self._release.measures and "linear_attention" in paged.groups
        self._for_decoding = requests * paged.block_bytes if keeps_state else 0
        self._needed = max((scenario.batch or 1) * paged.bytes_for(scenario.context or 1), self._for_decoding)

    def deployment(self) -> Deployment:
        """Where the cache is too small, the figures are those with the cache that the job needs."""
        block, measures = self._paged.block_bytes, self._release.measures
        if self._refusal and self._capacity is None:
            raise CannotRun("vLLM does not start, since {}. {}".format(*self._refusal))
        verdict = Verdict.of(self._fits, self._is_roomy)
        return Deployment(
            self._trace,
            self._profiled[0],
            pool_bytes=max(self._cache_bytes, self._needed) // block * block,
            outside_bytes=self._beside_share + self._outside_torch,
            below_bytes=self._profiled[1] * self.correction.has_range if measures else self._graphs(GRAPHS),
            above_bytes=self.above_bytes,
            server=self._server,
            verdict=verdict,
            account=self._account(verdict),
            notes=tuple(self._notes()),
        )

    @property
    def above_bytes(self) -> int:
        """Where it measures, a surprise shrinks the cache. 0.19 adds its graphs, and tries its sampler again."""
        resampling = FLOAT32.bytes_for(self._scheduler.requests * self.model.decoder.vocabulary)
        later = self._graphs(MOST_GRAPHS - GRAPHS) + resampling * self.correction.has_range
        return 0 if self._release.measures else later

    @cached_property
    def _trace(self) -> Trace:
        return profile(self.model, self.scenario, self._dtype, self._scheduler)

    @cached_property
    def _profiled(self) -> tuple[History, int]:
        """The profiling pass, and the most that it adds to the weights."""

        def replayed() -> tuple[History, int]:
            history = replay(self._trace.devices[0].requests(self.placement.size_of), "pytorch")
            return history, history.allocated_bytes - history.peak(self._trace.layer_names).parts[Part.WEIGHTS]

        found: tuple[History, int] = self.model.simulated.get((self._trace, Hardware.of(self.card)), replayed)
        return found

    def _graphs(self, size: int) -> int:
        return share.graphs_bytes(self.scenario, self.placement, size)

    @property
    def _outside_torch(self) -> int:
        """Within its share."""
        known = max(gpus for gpus in _OUTSIDE_TORCH if gpus <= self.scenario.gpus)
        graphs = self._graphs(GRAPHS) if self._release.measures else 0
        return _OUTSIDE_TORCH[known] + graphs if self.correction.context_bytes else 0

    @property
    def _beside_cache(self) -> int:
        return self._profiled[0].allocated_bytes + self._outside_torch

    @cached_property
    def _share(self) -> int:
        asked, job = share.share_bytes(self.scenario, self.placement), self.scenario
        if not self._release.measures:
            return asked
        free = (self.correction.capacity_bytes or job.budget or 0) - job.occupied - self._beside_share
        return max(min(asked, free - max(_LEFT_FREE, int(_LEFT_FREE_OF_THE_PASS * self._profiled[1]))), 0)

    @property
    def _cache_bytes(self) -> int:
        return max(self._share - self._beside_cache, 0)

    @property
    def _overflows(self) -> bool:
        return self._capacity is not None and bool(self._share) and self._share + self._beside_share > self._capacity

    @property
    def _can_start(self) -> bool:
        """With a short enough context."""
        return not (self._refusal or self._overflows) and self._cache_bytes >= self._for_decoding

    @property
    def _fits(self) -> bool:
        return self._capacity is not None and self._can_start and self._cache_bytes >= self._needed

    @property
    def _margins(self) -> tuple[int, int]:
        """By how much the cache may be smaller, and larger."""
        if not self.correction.has_range:
            return 0, 0
        margin = _OUTSIDE_TORCH[1] + int(_PROFILE_MARGIN * self._profiled[1])
        measures = self._release.measures
        return margin + self._graphs(MOST_GRAPHS - GRAPHS) * measures, margin + self._graphs(GRAPHS) // 2 * measures

    @property
    def _is_roomy(self) -> bool:
        if self._release.measures:
            return self._cache_bytes - self._margins[0] >= self._needed
        return self._server.low_cache_tokens >= (self.scenario.batch or 1) * (self.scenario.context or 1)

    @cached_property
    def _server(self) -> Server:
        paged, size, context = self._paged, self._cache_bytes, self.scenario.context or 1
        requests = size // paged.bytes_for(context) if self._can_start else 0
        longest = bisect_right(range(1, self.model.decoder.max_position_embeddings + 1), size, key=paged.bytes_for)
        return Server(
            cache_tokens=paged.tokens_in(size, context),
            low_cache_tokens=paged.tokens_in(size - self._margins[0], context),
            high_cache_tokens=paged.tokens_in(size + self._margins[1], context),
            starts=requests > 0,
            requests=min(requests, self.scenario.max_num_seqs or requests),
            longest_context=longest if self._can_start else 0,
            needed_bytes=self._beside_share + self._beside_cache + self._needed,
            allowed_bytes=min(self._share + self._beside_share, self._capacity or 0),
        )

    def _account(self, verdict: Verdict) -> tuple[str, str]:
        job, server, fails = self.scenario, self._server, "vLLM does not start, since"
        longest = f"The longest context is {server.longest_context:,} tokens." if server.longest_context else ""
        if self._refusal:
            return f"{fails} {self._refusal[0]}", self._refusal[1]
        if server.starts:
            running = f"{counted(server.requests, 'request')} of {job.context:,} tokens at once"
            running += "" if self._fits else f", not {job.batch:,}"
            doubt = f"But the cache may hold only {server.low_cache_tokens:,}."
            if max(self._cache_bytes - self._margins[0], 0) < self._for_decoding:
                doubt = "But the cache may have fewer blocks than a step has requests. Lower max_num_seqs."
            starts = f"vLLM starts with a cache of {server.cache_tokens:,} tokens, and runs {running}"
            return starts, doubt if verdict == Verdict.TIGHT else longest
        if server.needed_bytes <= server.allowed_bytes:
            return (
                f"{fails} its share of the card is more than the {format_bytes(server.allowed_bytes)} that is free",
                "",
            )
        if self._paged.bytes_for(job.context or 1) <= self._cache_bytes < self._for_decoding:
            blocks = self._cache_bytes // self._paged.block_bytes
            reason = (
                f"its cache has {blocks:,} blocks, and each of a step's {self._scheduler.requests:,} requests needs one"
            )
            return f"{fails} {reason}", "Lower max_num_seqs."
        need, allowed = format_apart(server.needed_bytes, server.allowed_bytes)
        return f"{fails} it needs about {need}{' on each GPU' * (job.gpus > 1)}, and may take only {allowed}", longest

    def _notes(self) -> Iterator[Note]:
        job, (tokens, requests), decoder = self.scenario, self._scheduler, self.model.decoder
        step = f"with up to {tokens:,} tokens and {requests:,} requests in a step"
        yield Note(f"This is vLLM {self._release.name}, {step}.", setting="vllm_version")
        if self._capacity is None:
            yield Note("With no card, the cache is just large enough. vLLM fills a share of the card.", setting="gpu")
        elif self._refusal:
            yield Note("vLLM refuses this job, since {}. {}".format(*self._refusal))
        elif self._overflows:
            taken = format_bytes(self._share + self._beside_share)
            yield Note(f"vLLM would take {taken}, more than is free. Lower its fraction.", setting="memory_fraction")
        elif self.card and job.budget and job.budget < self.card.usable_bytes:
            fraction = share.fraction_of_card(job, self.placement)
            yield Note(f"To keep to the budget, start it with --gpu-memory-utilization {fraction}.", setting="budget")
        if self._for_decoding:
            text = f"vLLM starts only if its cache has a block for each of those {requests:,} requests (max_num_seqs)."
            yield Note(text, setting="max_num_seqs")
        if self._fits and self._server.cache_tokens < (job.batch or 1) * (job.context or 1):
            text = "vLLM counts its cache's tokens as if every layer kept all of them. This model's layers keep fewer"
            yield Note(f"{text}, so {counted(self._server.requests, 'request')} can still run.")
        if self._dtype != (job.float_type or decoder.dtype):
            yield Note(f"vLLM casts this model from {decoder.dtype} to {self._dtype} here.", setting="precision")
        if stored := self.model.quantisation:
            yield self.model.storage_note()
            if job.quantize:
                yield Note("The checkpoint is quantised already, so quantize changes nothing.", setting="quantize")
            if stored.fp8_cache:
                yield Note("The checkpoint asks for an fp8 cache, and vLLM follows it.", setting="kv_precision")
        if decoder.tower:
            yield Note("The vision tower is profiled on the largest image that such models usually take.", guess=True)
        if self.correction.context_bytes:
            likely, most = (format_bytes(self._graphs(each)) for each in (GRAPHS, MOST_GRAPHS))
            text = f"CUDA graphs are taken to need {likely}, and at most {most}."
            yield Note(f"{text} Memory outside PyTorch is taken to be as on the H100.", guess=True)
