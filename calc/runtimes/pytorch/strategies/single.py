"""One GPU. The ways to use several override what they do differently."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from calc.core.errors import Error
from calc.devices.kernels.work import TRANSFER
from calc.runtimes.pytorch.losses import total_loss
from calc.runtimes.pytorch.module import Module, Values
from calc.runtimes.pytorch.pretrained import from_pretrained
from calc.runtimes.pytorch.tensor import Tensor
from calc.scenario import Scenario
from calc.traces.trace import Trace


@dataclass(eq=False)
class Strategy:
    """Where the weights, the batch and the gradients are, for whichever loop calls it."""

    module: Module
    scenario: Scenario
    on_one_gpu: Callable[[], Trace]  # the same job, for a strategy that plans from that

    warm_up_steps: ClassVar[int] = 1  # after which every step is alike
    treats_blocks_alike: ClassVar[bool] = True  # so that repeated blocks may be left out

    def __post_init__(self) -> None:
        self.process = self.module.process

    def load(self) -> None:
        if self.module.architecture.pretrained:
            from_pretrained(self.module)
            return
        for name in self.module.each(self.module.architecture.state_dict):
            self.module.load(name)

    def wrap(self) -> None:
        """Prepare the loaded model for several GPUs."""

    def new_inputs(self) -> Values:
        return self.module.new_inputs()

    def forward(self, inputs: Values) -> Values:
        return self.module.forward(inputs)

    def loss(self, outputs: Values) -> Tensor:
        unread = self.module.shapes.cache_outputs | self.module.architecture.held
        learnt = {name: each for name, each in outputs.items() if each.edge and name not in unread}
        if not learnt:
            remedy = "Freeze fewer layers." if self.scenario.freeze else "Export it unquantised, or set mode to infer."
            raise Error(f"There is nothing to train: no output depends on a trainable weight. {remedy}")
        return total_loss(self.scenario.loss, learnt, self.module.architecture)

    def trainable(self) -> list[Tensor]:
        return [self.module.state[name] for name in self.module.accumulators]

    def optimised(self) -> Iterable[Tensor]:
        """The parameters that this GPU's optimizer updates."""
        return map(self.module.state.__getitem__, self.module.each(self.module.accumulators))

    def averaged(self) -> Iterable[Tensor]:
        """What an EMA copies."""
        return map(self.module.state.__getitem__, self.module.each(self.module.state))

    def after_step(self) -> None:
        """The optimizer has updated this GPU's parameters."""

    def exchange(self, size: int) -> None:
        """Gathering or scattering so many bytes in a ring. Summing them everywhere is one of each."""
        self.process.launch(TRANSFER, 0, size * (1 - 1 / self.scenario.gpus))

    def after_validation(self) -> None:
        """No backward pass follows that forward pass."""

    def zero_grad(self) -> None:
        for accumulator in self.module.accumulators.values():
            accumulator.grad = None

    def note_that_all_gpus_are_alike(self) -> None:
        self.process.note(f"Each of the {self.scenario.gpus} GPUs needs this much, for its own batch.", guess=False)
