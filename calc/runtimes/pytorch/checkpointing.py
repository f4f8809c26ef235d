"""torch.utils.checkpoint, non-reentrant: a block keeps only its inputs, and runs again when backward reaches it."""

from contextlib import suppress
from functools import partial

from calc.core.errors import Error
from calc.core.text import counted
from calc.runtimes.pytorch.autograd import Accumulator
from calc.runtimes.pytorch.module import Module, Values
from calc.runtimes.pytorch.tensor import Function, Gradients


def checkpoint_blocks(module: Module) -> None:
    blocks = module.network.architecture.blocks
    if not blocks:
        raise Error("No repeated blocks were found in this model, so none can be checkpointed. Leave it out.")
    for block in module.architecture.blocks:
        module.wrappers[block.start] = block.stop, partial(_run_checkpointed, module)
    text = f"Checkpointing covers {counted(len(blocks), 'block')}, from {blocks[0].module} to {blocks[-1].module}."
    module.process.note(text, guess=False)


def _run_checkpointed(module: Module, values: Values, start: int, stop: int) -> None:
    process = module.process
    if not process.grad_enabled:
        return module.run_layers(values, start, stop)
    if module.architecture.pretrained and not (hidden := values[module.architecture.layers[start].inputs[0]]).edge:
        Accumulator(hidden)  # transformers' enable_input_require_grads, which matters where the embedding is frozen
    block = _Block(module, values, start, stop)
    process.on_record = block.forget
    module.run_layers(values, start, stop)
    process.on_record = None
    return None


class _StopRecomputation(Exception):
    """As PyTorch's own, it ends a layer in the middle."""


class _Block:
    """The tape's functions hold it, so its inputs live until the last of them has run."""

    def __init__(self, module: Module, values: Values, start: int, stop: int) -> None:
        self._module, self._span, self._autocast = module, range(start, stop), module.process.autocast
        layers = module.architecture.layers[start:stop]
        self._inputs = {name: values[name] for layer in layers for name in layer.inputs if name in values}
        self._forgotten = 0
        self._recomputed: list[Gradients] | None = None

    def forget(self, function: Function) -> None:
        if any(function.saved):
            index, self._forgotten = self._forgotten, self._forgotten + 1
            function.saved, function.recompute = (), lambda: self._take(index)

    def _take(self, index: int) -> Gradients:
        if self._recomputed is None:
            self._recomputed = self._run_again()
        saved, self._recomputed[index] = self._recomputed[index], ()
        return saved

    def _run_again(self) -> list[Gradients]:
        """It stops as soon as everything that was forgotten is there again."""
        process, values = self._module.process, dict(self._inputs)
        recomputed: list[Gradients] = []

        def collect(function: Function) -> None:
            if any(function.saved):
                recomputed.append(function.saved)
                function.saved = ()
                if len(recomputed) == self._forgotten:
                    raise _StopRecomputation

        before = process.part, process.moment
        process.on_record, process.grad_enabled, process.autocast = collect, True, self._autocast
        with suppress(_StopRecomputation):
            self._module.run_layers(values, self._span.start, self._span.stop)
        process.on_record, process.grad_enabled = None, False
        process.leave_autocast()
        process.part, process.moment = before
        return recomputed
