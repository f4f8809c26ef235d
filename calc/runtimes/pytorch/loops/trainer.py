"""transformers' Trainer. The model computes the loss itself, and its output is dropped before backward."""

from calc.core.dtypes import FLOAT16, FLOAT32
from calc.core.errors import Error
from calc.runtimes.pytorch.autograd import run_backward
from calc.runtimes.pytorch.loops.plain import Training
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

    def new_optimizer(self) -> Optimizer:
        layers, state = self.module.architecture.layers, self.module.state
        tables = {state.get(layer.inputs[0]) for layer in layers if layer.kind == "Embedding"}
        return Optimizer(self.scenario.optimizer_used, self.process, self.strategy.optimised, {*filter(None, tables)})

    def micro_step(self) -> None:
        self.enter(Phase.FORWARD, training=True, grad_enabled=True)
        outputs = self.strategy.forward(self.inputs)
        self.process.enter(self.step_number, Phase.LOSS)
        loss = self.strategy.loss(outputs)
        self.process.leave_autocast()
        if self.autocast:  # Accelerate hands the outputs back in float32
            outputs = {name: each.to(FLOAT32) for name, each in outputs.items() if each.dtype.floating}
        del outputs
        self.process.enter(self.step_number, Phase.BACKWARD)
        run_backward(loss)
