"""One llama-server as it starts on a card: what it places where, and what to say about that."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from calc.allocators.replay import replay
from calc.core.notes import Note
from calc.core.text import counted, in_a_row
from calc.core.units import MIB, format_apart, format_bytes
from calc.devices.hardware import Hardware
from calc.devices.kernels.rates import published_peaks
from calc.engine.evaluation import Placement
from calc.engine.result import RepositoryFile, Server, Verdict
from calc.engine.serving import Deployment
from calc.runtimes.llamacpp import fit, speed
from calc.runtimes.llamacpp.buffers import CELLS, Offload, Options
from calc.runtimes.llamacpp.outside import Outside, outside
from calc.runtimes.llamacpp.tables import trace_of
from calc.scenario import Scenario
from calc.sources.gguf.header import Tensor
from calc.traces.events import Part

_PROJECTOR_BUFFER = 512 * MIB  # a guess, from logs that leave about 1.4 GiB unaccounted for with one of 0.8 GiB
_UNKNOWN_MARGIN = 0.25  # of the cache and the compute buffer, where the architecture is not modelled


@dataclass
class Startup:
    title: str
    whole: Offload  # all on the card
    asked: Options  # with the trained context, where --fit may shorten it
    may_shorten: bool
    most_slots: int
    scenario: Scenario
    placement: Placement
    projector: Sequence[Tensor]
    siblings: Mapping[str, int]

    def __post_init__(self) -> None:
        model, job, self._capacity = self.whole.model, self.scenario, self.placement.capacity_bytes or 0
        # Then --fit moves nothing, and what is too large crashes.
        self._is_placed_by_hand = job.gpu_layers is not None or bool(job.cpu_experts)
        layers = model.layers if job.gpu_layers is None else min(job.gpu_layers, model.layers)
        experts = range(min(job.cpu_experts or 0, len(model.blocks)))
        self._wanted = Offload(model, layers, experts) if experts or layers < model.layers else self.whole
        # What --fit lets the buffers take.
        self._target = self._capacity - self._outside(self.whole, self.asked).context - fit.LEFT_FREE
        # With no more context than the job asks for.
        shortest = self.asked._replace(context=min(fit.SHORTEST_CONTEXT, self.asked.context))
        self._least = shortest if self.may_shorten and self._capacity else self.asked

    def deployment(self, notes: Sequence[Note]) -> Deployment:
        offload, options = self._offload, self._options
        trace = trace_of(offload, options, self.projector, self._held(offload, options))
        around = self._outside(offload, options)
        return Deployment(
            trace=trace,
            history=replay(trace.devices[0].requests(self.placement.size_of), "host"),
            pool_bytes=0,
            outside_bytes=around.context + around.later,
            below_bytes=around.below,
            above_bytes=around.above,
            server=self._server,
            verdict=Verdict.of(self._shortening_is_enough or self._fits(self._options), roomy=True),
            account=self._account(),
            notes=(*notes, *self._notes()),
        )

    @cached_property
    def _options(self) -> Options:
        if not self.may_shorten or self.placement.capacity_bytes is None:
            return self.asked

        def bytes_at(context: int) -> int:
            return self._buffers(self._wanted, self.asked._replace(context=context))

        return self.asked._replace(context=fit.fitted_context(self.asked.context, bytes_at, self._target))

    @property
    def _shortening_is_enough(self) -> bool:
        """On one card --fit stops there, though under a sliding window its line overshoots into the free margin."""
        is_longer = self.scenario.gpus == 1 and self._least.context < self._options.context
        return is_longer and self._process(self._wanted, self._options) <= self._capacity

    @cached_property
    def _offload(self) -> Offload:
        if self._is_placed_by_hand or self._shortening_is_enough or self.placement.capacity_bytes is None:
            return self._wanted
        return fit.fitted_offload(self.whole, lambda each: self._buffers(each, self._options) <= self._target)

    def _held(self, offload: Offload, options: Options) -> dict[Part, int]:
        """Several cards share the layers evenly, but for half of one."""
        gpus = self.scenario.gpus
        weights = offload.weight_bytes // gpus + offload.weight_bytes // max(2 * offload.layers, 1) * (gpus > 1)
        return {
            Part.WEIGHTS: weights + sum(each.bytes for each in self.projector),
            Part.KV_CACHE: offload.cache_bytes(options) // gpus,
            Part.TEMPORARIES: _PROJECTOR_BUFFER * bool(self.projector),
        }

    def _buffers(self, offload: Offload, options: Options) -> int:
        return sum(self._held(offload, options).values()) + offload.compute_bytes(options)

    def _outside(self, offload: Offload, options: Options) -> Outside:
        if not self.placement.correction.context_bytes:
            return Outside()
        found = outside(offload, options, Hardware.of(self.placement.card))
        more = _PROJECTOR_BUFFER * bool(self.projector)
        more += offload.weight_bytes // offload.model.layers * (self.scenario.gpus > 1)
        if not offload.model.modelled:
            more += int(_UNKNOWN_MARGIN * (offload.cache_bytes(options) + offload.compute_bytes(options)))
        return found._replace(above=found.above + more)

    def _process(self, offload: Offload, options: Options) -> int:
        around = self._outside(offload, options)
        return self._buffers(offload, options) + around.context + around.later

    def _allowed(self, options: Options) -> int:
        """The most that the process may need for everything to end up where it is wanted."""
        if self._is_placed_by_hand:
            return self._capacity
        return max(min(self._capacity, self._capacity - fit.LEFT_FREE + self._outside(self.whole, options).later), 0)

    def _fits(self, options: Options, more_bytes: int = 0) -> bool:
        return self._process(self._wanted, options) + more_bytes <= self._allowed(options)

    @cached_property
    def _server(self) -> Server:
        offload, options, least = self._offload, self._options, self._least
        trained, tokens = offload.model.trained_context, options.cells() * options.streams
        contexts, slots = range(CELLS, trained + CELLS, CELLS), range(1, self.most_slots + 1)
        longest = CELLS * bisect_right(contexts, False, key=lambda each: not self._fits(options._replace(context=each)))
        starts = self._process(offload, options) <= self._capacity
        writes, reads = self._speeds() if starts else (None, None)
        return Server(
            cache_tokens=tokens,
            low_cache_tokens=tokens,
            high_cache_tokens=tokens,
            starts=starts,
            requests=bisect_right(slots, False, key=lambda n: not self._fits(least._replace(slots=n, unified=False))),
            longest_context=min(longest, trained),
            needed_bytes=self._process(self._wanted, least),
            allowed_bytes=self._allowed(least),
            context=tokens,
            gpu_layers=offload.layers,
            cpu_experts=offload.spilled_experts,
            host_bytes=offload.host_bytes(options),
            tokens_per_second=writes,
            prompt_tokens_per_second=reads,
            files=tuple(self._file(*each) for each in self.siblings.items()),
        )

    def _speeds(self) -> tuple[float | None, float | None]:
        if not ((card := self.placement.card) and (peaks := published_peaks().get(card.id))):
            return None, None
        rates, work = speed.fitted(), speed.work_of(self._offload)
        writes = rates.tokens_per_second(work, card, peaks, self.scenario.host_bandwidth or speed.HOST_BANDWIDTH)
        return writes, rates.prompt_tokens_per_second(work, peaks, self._options.tokens)

    def _file(self, label: str, size: int) -> RepositoryFile:
        """Its weights are taken to be spread as those of the file that was read."""
        more = self._wanted.weight_bytes * (size / self.whole.model.bytes - 1) / self.scenario.gpus
        return RepositoryFile(label, size, Verdict.of(self._fits(self._least, round(more)), roomy=True))

    @property
    def _spills(self) -> bool:
        return self._offload.layers < self.whole.layers or self._offload.spilled_experts > 0

    def _account(self) -> tuple[str, str]:
        offload, options, server, every = self._offload, self._options, self._server, self.whole.layers
        each = " on each GPU" * (self.scenario.gpus > 1)
        process, capacity = format_apart(self._process(offload, options), self._capacity)
        if not server.starts:
            return f"{self.title} runs out of memory: it needs {process}{each} of {capacity}", self._files()
        at = f"at a context of {options.context:,} tokens"
        at += f" in each of {options.slots} slots" * (options.streams > 1)
        if not self._spills:
            kept = f"{self.title} keeps all {every} layers on the card {at}"
            return f"{kept}, in {process}{each} of {capacity}", self._files()
        left = [f"{every - offload.layers} of {every} layers"] * (offload.layers < every)
        left += [f"the experts of {counted(offload.spilled_experts, 'layer')}"] * bool(offload.spilled_experts)
        reason = f"{self.title} leaves {in_a_row(left)} on the CPU {at}"
        host = format_bytes(offload.host_bytes(options))
        taken = f"That takes {host} of host memory, and {process}{each} of the card's {capacity}."
        if self._is_placed_by_hand:
            return f"as asked, {reason}", f"{taken} {self._files()}"
        longest = f" All stays on the card up to {server.longest_context:,} tokens." * bool(server.longest_context)
        return reason, f"{taken}{longest} {self._files()}"

    def _files(self) -> str:
        def listed(fits: bool) -> str:
            files = (each for each in self._server.files if (each.verdict == Verdict.FITS) == fits)
            return ", ".join(f"{each.label} ({format_bytes(each.bytes)})" for each in files) or "none"

        text = f"Of the repository's files, these fit: {listed(True)}. These don't: {listed(False)}."
        return text * bool(self.siblings)

    def _notes(self) -> Iterator[Note]:
        model, options, job = self.whole.model, self._options, self.scenario
        if not model.modelled:
            text = f"The architecture {model.architecture!r:.40} is not modelled, so all but its weights is a guess."
            yield Note(text, guess=True)
        if self.may_shorten:
            shortened = f", which --fit shortens to {options.context:,}" * (options.context < self.asked.context)
            text = f"No context was given, so llama.cpp takes the model's {self.asked.context:,} tokens{shortened}."
            yield Note(text, setting="context")
        elif options.context > model.trained_context:
            text = f"{options.context:,} tokens are more than the model's own {model.trained_context:,}."
            yield Note(text, setting="context")
        if not self._is_placed_by_hand:
            text = f"--fit places the layers, and keeps {format_bytes(fit.LEFT_FREE)} of the card free."
            yield Note(text, setting="gpu_layers")
        if job.cpu_experts and not model.experts:
            yield Note("The model has no experts, so cpu_experts only turns --fit off.", setting="cpu_experts")
        if self._spills and not job.host_bandwidth:
            text = f"The speed rests on the host's memory delivering {speed.HOST_BANDWIDTH} GB/s."
            yield Note(text, guess=True, setting="host_bandwidth")
        if model.experts and self._server.prompt_tokens_per_second:
            yield Note("Prompts were timed on dense models alone. Experts read them more slowly.", guess=True)
        if self.projector:
            yield Note(f"The projector's own buffer is taken to be {format_bytes(_PROJECTOR_BUFFER)}.", guess=True)
        if job.gpus > 1:
            yield Note("The cards are taken to share the layers evenly.", guess=True, setting="gpus")
        if self.siblings:
            text = f"No file was chosen among {in_a_row([*self.siblings])}. Add one to the name, after a colon."
            yield Note(f"{text} The others' verdicts go by their sizes.", guess=True)
        if self.placement.correction.context_bytes:
            yield Note("What lies outside llama.cpp's buffers is scaled from an H200, whatever the card's profile.")
