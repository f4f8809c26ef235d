"""transformers' Trainer, and TRL's. The model computes the loss itself, and its output is dropped before backward."""

from calc.core.dtypes import FLOAT16, FLOAT32
from calc.core.errors import Error
from calc.runtimes.pytorch.autograd import run_backward
from calc.runtimes.pytorch.loops.plain import Training
from calc.runtimes.pytorch.losses import total_loss
from calc.runtimes.pytorch.module import Values
from calc.runtimes.pytorch.optimizers import Optimizer
from calc.traces.events import Phase


class Trainer(Training):
    def prepare(self) -> None:
        super().prepare()
        if self.scenario.float_type != FLOAT32:  # bf16=True or fp16=True, whatever the weights' type
            self.autocast = self.scenario.float_type
        if self.autocast == FLOAT16 and any(each.dtype == FLOAT16 for each in self.strategy.trainable()):
            raise Error("Trainer can't scale the gradients of fp16 weights. Choose bf16 or amp-fp16, or add lora.")
        self.process.empties_cache = True
        if not self.scenario.validation_batch:
            text = "No evaluation is counted. If you evaluate, set validation_batch: Trainer's own default is 8."
            self.process.note(text, guess=False, setting="validation_batch")

    def new_optimizer(self) -> Optimizer:
        layers, state = self.module.architecture.layers, self.module.state
        tables = {state.get(layer.inputs[0]) for layer in layers if layer.kind == "Embedding"}
        return Optimizer(self.scenario.optimizer_used, self.process, self.strategy.optimised, {*filter(None, tables)})

    def micro_step(self) -> None:
        self.enter(Phase.FORWARD, training=True, grad_enabled=True)
        outputs = self.strategy.forward(self.inputs)
        self.process.enter(self.step_number, Phase.LOSS)
        loss = self.strategy.loss(outputs)
        self._hand_back(outputs)
        del outputs
        self.process.enter(self.step_number, Phase.BACKWARD)
        run_backward(loss)

    def validate(self) -> None:
        self.strategy.zero_grad()
        super().validate()

    def evaluate(self, outputs: Values) -> None:
        """The batch has labels, so the model computes its loss here too."""
        architecture = self.module.architecture
        unread = self.module.shapes.cache_outputs | architecture.held
        if read := {name: each for name, each in outputs.items() if each.dtype.floating and name not in unread}:
            total_loss(self.scenario.loss, read, architecture)
        self._hand_back(outputs)

    def _hand_back(self, outputs: Values) -> None:
        """Accelerate returns the outputs of a pass under autocast in float32."""
        self.process.leave_autocast()
        if self.autocast:
            _widened = [each.to(FLOAT32) for each in outputs.values() if each.dtype.floating]
