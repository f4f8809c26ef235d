"""`vllm serve`, as a runtime."""

from collections.abc import Iterable
from dataclasses import replace

from calc.core.notes import Note
from calc.devices import Card
from calc.engine.evaluation import Placement
from calc.engine.result import Estimate
from calc.engine.serving import Deployment
from calc.network.model import Model
from calc.network.shapes import CannotRun, Shapes, Sizes
from calc.runtimes.change import Change, Settings
from calc.runtimes.interface import Job, ServerRuntime
from calc.runtimes.vllm import remedies
from calc.runtimes.vllm.deployment import Startup
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel


class Vllm(ServerRuntime):
    title = "vLLM"

    def shapes(self, model: Model, scenario: Scenario) -> Shapes:
        """Those of each request as one prompt."""
        model.require_config(self.title)
        assert isinstance(model, LanguageModel)
        most = model.decoder.max_position_embeddings
        if scenario.context and scenario.context > most:
            raise CannotRun(f"vLLM refuses a context beyond the model's {most:,} tokens. Set context to that or less.")
        sizes = Sizes(batch=scenario.batch or 1, context=scenario.context or most)
        chosen = Note(f"No context was given, so vLLM takes the model's {most:,} tokens.", setting="context")
        prompts = model.shapes(Scenario(batch=sizes.batch, sequence=sizes.context, image=scenario.image))
        return replace(prompts, sizes=sizes, notes=() if scenario.context else (chosen,))

    def defaults(self, scenario: Scenario) -> Settings:
        return {"allocator": "pytorch", "optimizer": None}

    def sizes(self, model: Model, scenario: Scenario) -> tuple[str, ...]:
        return "batch", "context"

    def refusal(self, card: Card) -> str | None:
        if card.compute_capability >= (7, 0):
            return None
        return f"vLLM needs compute capability 7.0, which the {card.name} lacks. Use generate instead."

    def deploy(self, job: Job, placement: Placement) -> Deployment:
        assert isinstance(job.model, LanguageModel)
        return Startup(job.model, job.scenario, placement).deployment()

    def changes(self, model: Model, now: Estimate) -> Iterable[Change]:
        return remedies.changes(now)
