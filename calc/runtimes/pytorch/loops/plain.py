"""The loops that people write by hand.

Weights and one batch stay on the card. Inference is three forward passes under no_grad. Training is three times
zero_grad, forward, loss, backward and step, with the output held until backward ends.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

from calc.core.units import MIB
from calc.devices.kernels.work import FOREACH
from calc.runtimes.pytorch.autograd import run_backward
from calc.runtimes.pytorch.checkpointing import checkpoint_blocks
from calc.runtimes.pytorch.module import Values
from calc.runtimes.pytorch.optimizers import Optimizer
from calc.runtimes.pytorch.strategies.single import Strategy
from calc.traces.events import Part, Phase

_MICRO_STEPS = 4  # further ones ask the allocator for nothing new
_NOTICEABLE_BYTES = 8 * MIB  # a smaller output is lost in any range's margin for the context


class Loop(ABC):
    steps = 3

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.module, self.scenario = strategy, strategy.module, strategy.scenario
        self.process = strategy.process
        self.autocast = self.scenario.float_type if self.scenario.autocast else None
        self.step_number = 0

    def run(self) -> None:
        """Only the warm-up steps are simulated. The trace repeats the last one, less its persistent buffers."""
        self.prepare()
        while self.step_number < self.strategy.warm_up_steps:
            self.step_number += 1
            self.process.kernels.start_step()
            self.step()

    def prepare(self) -> None:
        self.strategy.load()
        if self.scenario.checkpoints or self.module.architecture.checkpoints_itself:
            checkpoint_blocks(self.module)
        self.strategy.wrap()
        self.inputs = self.strategy.new_inputs()

    @abstractmethod
    def step(self) -> None: ...

    def enter(self, phase: Phase, *, training: bool = False, grad_enabled: bool = False) -> None:
        """Start a forward pass."""
        process = self.process
        process.enter(self.step_number, phase)
        process.training, process.grad_enabled, process.autocast = training, grad_enabled, self.autocast
        if grad_enabled:
            process.saved_by.clear()  # the table of layers is of one pass

    def drop(self, outputs: Values) -> None:
        """The usual loop, `out = model(x)`, keeps them until the next pass ends. The trace notes what that holds."""
        logs, size = self.process.logs, sum(output.bytes for output in outputs.values())
        marks = [*map(len, logs)]
        outputs.clear()
        if size >= _NOTICEABLE_BYTES:
            self.process.buffers.outputs = {~free for log, at in zip(logs, marks, strict=True) for free in log[at::2]}


class Inference(Loop):
    def step(self) -> None:
        self.enter(Phase.FORWARD, grad_enabled=self.scenario.forget_no_grad)
        self.drop(self.strategy.forward(self.inputs))
        self.process.leave_autocast()


class Training(Loop):
    def prepare(self) -> None:
        super().prepare()
        self.optimizer = self.new_optimizer()
        if self.scenario.ema:
            self.process.part = Part.OPTIMIZER
            self._average = [tensor.result_like() for tensor in self.strategy.averaged()]

    def new_optimizer(self) -> Optimizer:
        return Optimizer(self.scenario.optimizer_used, self.process, self.strategy.optimised)

    def step(self) -> None:
        simulated = 2 if self.process.assumptions.worst_case else _MICRO_STEPS  # the worst case is only summed
        for _ in range(min(self.scenario.accumulate, simulated - 1)):
            self.micro_step()
        if self.scenario.accumulate >= simulated:
            with self.process.kernels.standing_for(self.scenario.accumulate - simulated + 1):
                self.micro_step()
        self.process.enter(self.step_number, Phase.OPTIMIZER)
        self.optimizer.step()
        self.strategy.after_step()
        for tensor in self.strategy.averaged() if self.scenario.ema else ():
            self.process.launch(FOREACH, 0, 3 * tensor.bytes)
        if self.scenario.validation_batch:
            self.validate()
        self.strategy.zero_grad()  # the next step's, here so that each step frees what it allocates

    def micro_step(self) -> None:
        self.enter(Phase.FORWARD, training=True, grad_enabled=True)
        outputs = self.strategy.forward(self.inputs)
        self.process.enter(self.step_number, Phase.LOSS)
        loss = self.strategy.loss(outputs)
        self.process.leave_autocast()
        self.process.enter(self.step_number, Phase.BACKWARD)
        run_backward(loss)
        self.drop(outputs)

    def validate(self) -> None:
        """Under no_grad, with the last gradients and training batch still on the card."""
        self.module.resize(replace(self.scenario, batch=self.scenario.validation_batch))
        self.enter(Phase.VALIDATION)
        self.evaluate(self.strategy.forward(self.strategy.new_inputs()))
        self.module.shapes = self.module.network.shapes
        self.process.leave_autocast()
        self.strategy.after_validation()

    def evaluate(self, outputs: Values) -> None:
        """What validation does with the outputs."""
