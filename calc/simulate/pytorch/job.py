"""The job that is simulated, on one GPU.

Weights and one batch stay on the card. Inference is three forward passes under no_grad. Training is three times
zero_grad, forward, loss, backward and step, with the output held until backward ends.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from calc.allocators.events import Event, Moment, Part, Phase
from calc.dtypes import FLOAT32
from calc.errors import Error
from calc.graph import at_sizes
from calc.layers.blocks import repeated_blocks
from calc.scenario import DEFAULT_OPTIMIZER, Scenario
from calc.simulate.pytorch.autograd import run_backward
from calc.simulate.pytorch.checkpointing import run_checkpointed
from calc.simulate.pytorch.losses import total_loss
from calc.simulate.pytorch.module import Module, Values
from calc.simulate.pytorch.optimizers import Optimizer
from calc.simulate.pytorch.tensor import Tensor
from calc.text import counted
from calc.units import MIB

STEPS = 3
_MICRO_STEPS = 4  # further ones ask the allocator for nothing new
_NOTICEABLE_BYTES = 8 * MIB  # a smaller output is lost in any range's margin for the context


class Job:
    """The ways to use several GPUs override its stages."""

    unlike_steps = 1  # after so many, each step is the last one less what that made for good

    def __init__(self, module: Module, scenario: Scenario) -> None:
        self.module, self.runtime, self.scenario = module, module.runtime, scenario
        self.runtime.float_type = FLOAT32 if scenario.autocast else scenario.float_type or self.runtime.stored_float
        self.autocast = scenario.float_type if scenario.autocast else None
        self.held: list[object] = []  # what stays on the card and is not read again

    def run(self) -> list[list[Event]]:
        """The events on each GPU."""
        self.prepare()
        step = 0
        while (step := step + 1) <= self.unlike_steps:
            starts = [len(events) for events in self.runtime.devices]
            self.runtime.moment = Moment(step, Phase.FORWARD)
            (self.train if self.scenario.training else self.infer)()
        return [_with_repeats(events, start) for events, start in zip(self.runtime.devices, starts, strict=True)]

    def prepare(self) -> None:
        self.load()
        if self.scenario.checkpointing:
            self.checkpoint()
        self.distribute()
        self.inputs = self.new_inputs()
        if self.scenario.training:
            self.optimizer = Optimizer(self.scenario.optimizer or DEFAULT_OPTIMIZER, self.optimised())
        if self.scenario.ema:
            self.runtime.part = Part.OPTIMIZER
            self.held += [tensor.like() for tensor in self.averaged()]

    def load(self) -> None:
        for name in self.module.network.stored_in_use():
            self.module.load(name)

    def checkpoint(self) -> None:
        blocks = repeated_blocks(self.module.network)
        if not blocks:
            raise Error("No repeated blocks were found in this model, so none can be checkpointed. Leave it out.")
        for block in blocks:
            self.module.wrappers[block.start] = block.stop, partial(run_checkpointed, self.module)
        text = f"Checkpointing covers {counted(len(blocks), 'block')}, from {blocks[0].module} to {blocks[-1].module}."
        self.runtime.note(text, guess=False)

    def distribute(self) -> None:
        """Wrap the loaded model for several GPUs."""

    def new_inputs(self) -> Values:
        return self.module.new_inputs()

    def trainable(self) -> list[Tensor]:
        return [self.module.state[name] for name in self.module.accumulators]

    def optimised(self) -> Sequence[Tensor]:
        return self.trainable()

    def averaged(self) -> Sequence[Tensor]:
        return list(self.module.state.values())

    def forward(self, inputs: Values) -> Values:
        return self.module.forward(inputs)

    def infer(self) -> None:
        self.runtime.grad_enabled, self.runtime.autocast = self.scenario.forget_no_grad, self.autocast
        self.keep(self.forward(self.inputs))
        self.leave_autocast()

    def keep(self, outputs: Values) -> None:
        """In the usual loop, `out = model(x)`, the last output is still there during the next pass."""
        size = sum(output.bytes for output in outputs.values())
        if size >= _NOTICEABLE_BYTES and self.runtime.doubts.suppose("the last output being held during the next pass"):
            self.last_outputs = outputs
            self.unlike_steps = STEPS

    def train(self) -> None:
        for _ in range(min(self.scenario.accumulate, _MICRO_STEPS)):
            self.micro_step()
        self.enter(Phase.OPTIMIZER)
        self.optimizer.step(self.optimised())
        if self.scenario.validation_batch:
            self.validate()
        self.zero_grad()  # the next step's, here so that each step frees what it allocates

    def micro_step(self) -> None:
        self.enter(Phase.FORWARD)
        self.runtime.training, self.runtime.grad_enabled, self.runtime.autocast = True, True, self.autocast
        outputs = self.forward(self.inputs)
        self.keep(outputs)
        self.enter(Phase.LOSS)
        loss = self.loss(outputs)
        self.leave_autocast()
        self.enter(Phase.BACKWARD)
        run_backward(loss)

    def loss(self, outputs: Values) -> Tensor:
        caches = self.module.graph.cache_outputs
        learnt = {name: each for name, each in outputs.items() if each.edge and name not in caches}
        if not learnt:
            remedy = "Freeze fewer layers." if self.scenario.freeze else "Export it unquantised, or set mode to infer."
            raise Error(f"There is nothing to train: no output depends on a trainable weight. {remedy}")
        return total_loss(self.scenario.loss, learnt, self.module.network)

    def validate(self) -> None:
        """Under no_grad, with the last gradients and training batch still on the card."""
        training_graph = self.module.graph
        graph = at_sizes(training_graph.model, replace(self.scenario, batch=self.scenario.validation_batch))
        if graph.nodes is not training_graph.nodes:
            raise Error("The model takes other branches at the validation batch. Estimate that as inference instead.")
        self.enter(Phase.VALIDATION)
        self.runtime.training, self.runtime.grad_enabled, self.runtime.autocast = False, False, self.autocast
        self.module.graph = graph
        self.forward(self.new_inputs())
        self.module.graph = training_graph
        self.leave_autocast()

    def zero_grad(self) -> None:
        for accumulator in self.module.accumulators.values():
            accumulator.grad = None

    def note_that_all_gpus_are_alike(self) -> None:
        self.runtime.note(f"Each of the {self.scenario.gpus} GPUs needs this much, for its own batch.", guess=False)

    def enter(self, phase: Phase) -> None:
        self.runtime.moment = Moment(self.runtime.moment.step, phase)

    def leave_autocast(self) -> None:
        self.runtime.autocast = None
        self.runtime.cast_weights.clear()


def _with_repeats(events: list[Event], start: int) -> list[Event]:
    """The events so far, then the last step's again up to STEPS, less what it allocated for good or only freed."""
    last = events[start:]
    passing = {buffer for buffer, allocates, _ in last if allocates}
    passing &= {buffer for buffer, allocates, _ in last if not allocates}
    steady = [event for event in last if event.buffer in passing]
    repeated = events.copy()
    for step in range(steady[0].moment.step + 1 if steady else STEPS + 1, STEPS + 1):
        moments = {moment: Moment(step, *moment[1:]) for moment in {event.moment for event in steady}}
        repeated += [Event(buffer, allocates, moments[moment]) for buffer, allocates, moment in steady]
    return repeated
