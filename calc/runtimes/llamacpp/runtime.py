"""`llama-server` and Ollama, as runtimes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

from calc.core.dtypes import INT32
from calc.core.errors import Error
from calc.core.notes import Note
from calc.core.text import counted
from calc.core.units import GIB
from calc.engine.evaluation import Placement
from calc.engine.result import Estimate
from calc.engine.serving import Deployment
from calc.network.model import Model
from calc.network.shapes import CannotRun, Shapes, Sizes, TensorInfo
from calc.runtimes.change import Change, Settings, Snippet
from calc.runtimes.interface import Job, ServerRuntime
from calc.runtimes.llamacpp import remedies
from calc.runtimes.llamacpp.buffers import Offload, Options
from calc.runtimes.llamacpp.deployment import Startup
from calc.scenario import GGUF_LOOPS, Scenario
from calc.sources.gguf.converted import converted
from calc.sources.gguf.mixes import in_mix
from calc.sources.gguf.model import Gguf, GgufModel, Projector
from calc.sources.gguf.structure import Structure
from calc.sources.transformers.model import LanguageModel


class LlamaCpp(ServerRuntime):
    title = "llama.cpp"
    loop: ClassVar[str] = "llama.cpp"
    code: ClassVar[Snippet] = Snippet(remedies.llama_server)
    usual_mix: ClassVar[str] = "f16"  # of a config: what converting it gives
    moves_experts: ClassVar[bool] = True
    remark: ClassVar[str] = "This is llama-server at commit f5e6915c2"

    def adopts(self, model: Model, scenario: Scenario) -> bool:
        return isinstance(model, Gguf) and scenario.loop not in GGUF_LOOPS and model.loops[0] == self.loop

    def shapes(self, model: Model, scenario: Scenario) -> Shapes:
        if isinstance(model, Gguf):
            if scenario.training or scenario.loop not in (None, self.loop):
                raise model.only_served()
        elif not isinstance(model, LanguageModel):
            raise Error(f"{self.title} does not take {model.name}. Give a GGUF, or a built-in family's config.")
        if replace(scenario, loop=self.loop).image:  # which also refuses all that does not apply under this loop
            raise Error(f"{self.title} takes no image size. To count a vision projector, name its GGUF second.")
        if not isinstance(model, Projector) and (scenario.batch or 1) > (most := self.most_slots(model)):
            raise CannotRun(f"{self.title} gives this model at most {counted(most, 'slot')}. Set batch to no more.")
        sizes = Sizes(batch=scenario.batch or 1, context=scenario.context or model.positions)
        tokens = TensorInfo((sizes.batch or 1, sizes.context or 1), INT32)
        return Shapes(("tokens",), (), {"tokens": tokens}, frozenset(), frozenset(), {}, None, sizes, ())

    def defaults(self, model: Model, scenario: Scenario) -> Settings:
        """Sizes that are left open stay so, since the server then does something else than with any number."""
        mix = scenario.quantize or (None if isinstance(model, Gguf) else self.usual_mix)
        open_sizes = {"batch": scenario.batch, "context": scenario.context or None}
        return {"loop": self.loop, "quantize": mix, "optimizer": None, **open_sizes}

    def sizes(self, model: Model, scenario: Scenario) -> tuple[str, ...]:
        return "batch", "context"

    def most_slots(self, model: Model) -> int:
        return 256

    def joined(self, jobs: Sequence[Job]) -> Job:
        match [job.model for job in jobs]:
            case [GgufModel() as model, Projector() as projector]:
                return jobs[0]._replace(model=model.with_projector(projector))
        if isinstance(first := jobs[0].model, Projector):
            raise Error(f"{first.name} is a projector. Name its language model's GGUF first, and then it.")
        return super().joined(jobs)

    def deploy(self, job: Job, placement: Placement) -> Deployment:
        model, scenario = job.model, job.scenario
        whole = _whole(model, scenario.quantize)
        options, may_shorten = self.options(job, whole.model, placement)
        slots = f"{options.slots} slots that share one cache" if options.unified else f"slots: {options.slots}"
        notes = [Note(f"{self.remark}, with a ubatch of {options.ubatch:,} tokens and {slots}.", setting="batch")]
        if mix := scenario.quantize:
            text = f"The weights are llama-quantize's stock {mix.upper()}. A publisher's file can differ by a fifth"
            notes.append(Note(f"{text} or more: name that file to be sure.", guess=True, setting="quantize"))
        projector, siblings = (model.projector, model.siblings) if isinstance(model, GgufModel) else ((), {})
        most = self.most_slots(model)
        startup = Startup(self.title, whole, options, may_shorten, most, scenario, placement, projector, siblings)
        return startup.deployment(notes)

    def options(self, job: Job, model: Structure, placement: Placement) -> tuple[Options, bool]:
        """And whether --fit may shorten their context."""
        asked = job.scenario
        options = Options(
            context=asked.context or model.trained_context,
            slots=asked.batch or 4,
            unified=not asked.batch,
            ubatch=asked.ubatch or 512,
            cache_type=(asked.kv_precision or "f16").upper(),
            flash_attention=asked.attention != "eager",
        )
        return options, not asked.context

    def changes(self, model: Model, now: Estimate) -> Iterable[Change]:
        job = now.scenario
        context = now.server.cache_tokens // (job.batch or 1) if now.server else job.context or 0
        return remedies.changes(_whole(model, job.quantize).model, now, context, self.code, self.moves_experts)

    def statements(self, model: Model, scenario: Scenario) -> Iterable[Snippet]:
        return (self.code,)


class Ollama(LlamaCpp):
    """It starts llama-server with sizes of its own (server/sched.go and llm/llama_server.go at commit fb3076099)."""

    title = "Ollama"
    loop = "ollama"
    code = Snippet(remedies.ollama_serve)
    usual_mix = "q4_k_m"  # that of its library
    moves_experts = False
    remark = "These are Ollama's defaults since 0.30, as read from its source and not measured"

    def most_slots(self, model: Model) -> int:
        return 1 if any(each.state for each in _whole(model, None).kinds) else super().most_slots(model)

    def options(self, job: Job, model: Structure, placement: Placement) -> tuple[Options, bool]:
        asked, card, free = job.scenario, placement.card, (placement.capacity_bytes or 0) * job.scenario.gpus
        total = (card.total_bytes if card else asked.budget or 0) * asked.gpus
        by_memory = 262_144 if total >= 47 * GIB else 32_768 if total >= 23 * GIB else 4096
        own = job.model.ollama_context if isinstance(job.model, GgufModel) else None
        context = min(asked.context or own or by_memory, model.trained_context)
        slots = asked.batch or 1
        options = super().options(job, model, placement)[0]._replace(context=context, slots=slots, unified=False)
        if asked.ubatch or context <= 4096:
            return options, False
        if not options.flash_attention:
            return options._replace(ubatch=256 if total <= 8 * GIB else 512), False
        # A longer context gets a larger ubatch, if the file and a full cache in 16 bits leave room.
        rough = model.bytes + 2 * context * slots * sum(each.keys + each.values for _, each in model.blocks)
        ubatch = 2048 if context > 32_768 and rough <= 0.6 * free else 1024 if rough <= 0.75 * free else 512
        return options._replace(ubatch=ubatch), False


def _whole(model: Model, mix: str | None) -> Offload:
    """The model in this mix, all on the card."""

    def stored() -> Structure:
        assert isinstance(model, GgufModel | LanguageModel)
        return model.structure if isinstance(model, GgufModel) else converted(model)

    def mixed() -> Offload:
        structure: Structure = model.simulated.get("as a GGUF", stored)
        return Offload(in_mix(structure, mix) if mix else structure, structure.layers)

    whole: Offload = model.simulated.get(("as a GGUF", mix), mixed)
    return whole
