"""transformers' `generate`: the prefill of the prompt, then a pass to decode each further token."""

from collections.abc import Sequence
from dataclasses import replace

from calc.core.dtypes import FLOAT32, INT64
from calc.runtimes.pytorch.loops.plain import Loop
from calc.traces.events import Part, Phase

_SIMULATED = 6  # of the passes after the first, however many there are


def simulated_contexts(prompt: int, tokens: int) -> Sequence[int]:
    """The cache's length before each pass that is simulated. The last two are neighbours, for the right peak."""
    contexts = range(prompt, prompt + tokens - 1)
    if len(contexts) <= _SIMULATED:
        return contexts
    return [*(contexts[each * (len(contexts) - 2) // (_SIMULATED - 2)] for each in range(_SIMULATED - 1)), contexts[-1]]


def _nearest_to_each(contexts: Sequence[int]) -> list[float]:
    """How many passes each simulated one stands for."""
    around = [contexts[0] - 1, *contexts, contexts[-1] + 1] if contexts else []
    return [(after - before) / 2 for before, after in zip(around, around[2:], strict=False)]


class Generation(Loop):
    def run(self) -> None:
        self.prepare()
        self.process.kernels.start_step()
        self.step()
        sizes = self.module.shapes.sizes
        contexts = simulated_contexts((sizes.context or 0) + (sizes.sequence or 0), self.scenario.generate or 1)
        for context, passes in zip(contexts, _nearest_to_each(contexts), strict=True):
            self.module.resize(replace(self.scenario, sequence=1, context=context, shapes={}))
            with self.process.kernels.standing_for(passes):
                self.step()
        self.steps = self.step_number

    def step(self) -> None:
        self.step_number += 1
        self.enter(Phase.FORWARD)
        outputs = self.strategy.forward(self.inputs if self.step_number == 1 else self.strategy.new_inputs())
        self.process.leave_autocast()
        self.process.enter(self.step_number, Phase.FORWARD)
        self.process.part = Part.TEMPORARIES
        carried = self.module.shapes.carried
        self.module.past = {carried[name]: each for name, each in outputs.items() if name in carried}
        logits = next(iter(outputs.values()))
        self._scores = logits.result_like(FLOAT32)  # until the next token's replace them
        if self.process.assumptions.in_worst_case("sampling with top-p"):
            # Scaled, sorted, their places, summed and masked.
            _steps = [logits.result_like(dtype) for dtype in (FLOAT32, FLOAT32, INT64, FLOAT32, FLOAT32, FLOAT32)]
