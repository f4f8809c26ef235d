"""nn.DataParallel: one process, whose first GPU does all that is not a forward or a backward pass."""

from collections.abc import Sequence
from dataclasses import replace

from calc.core.units import MIB
from calc.runtimes.pytorch.autograd import record, record_several
from calc.runtimes.pytorch.module import Values
from calc.runtimes.pytorch.strategies.buckets import closed_before_full, closed_when_full, flat
from calc.runtimes.pytorch.strategies.single import Strategy
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor
from calc.traces.events import Part

_BUCKET_BYTES = 10 * MIB  # torch/nn/parallel/comm.py


class DataParallel(Strategy):
    warm_up_steps = 2
    treats_blocks_alike = False  # buckets span them

    def wrap(self) -> None:
        self.process.note(
            "The first GPU is the fullest: it alone holds every GPU's inputs and outputs"
            + (", the loss, the summed gradients and the optimizer." if self.scenario.training else "."),
            guess=False,
        )

    def new_inputs(self) -> Values:
        return self.module.new_inputs(copies=self.scenario.gpus)

    def forward(self, inputs: Values) -> Values:
        self.process.part = Part.TEMPORARIES
        for bucket in closed_when_full(self.module.state.values(), _BUCKET_BYTES, _BUCKET_BYTES):
            if len(bucket) > 1:
                flat(bucket)
        returning = self.trainable() if self.scenario.training else []  # as gradients
        self.exchange(sum(each.bytes for each in (*self.module.state.values(), *returning)))
        # The first GPU's replica and its slice of the batch are views.
        own = {name: x.view(self.module.shapes.tensors[name].shape, x.strides) for name, x in inputs.items()}
        if parameters := self.trainable():
            replicas = record_several([each.detach() for each in parameters], parameters, _summed)
            own |= dict(zip(self.module.accumulators, replicas, strict=True))
        # Its thread ends with the pass, and the first backward pass inherits that thread's cuBLAS handle.
        self.process.thread = "autograd" if self.process.step == 1 else "main"
        return {name: self._gathered(output) for name, output in super().forward(own).items()}

    def _gathered(self, x: Tensor) -> Tensor:
        whole = x.new_result((self.scenario.gpus * (x.shape or (1,))[0], *x.shape[1:]))
        return record(whole, [x], lambda grad, edges: [grad.view(edges[0].shape, grad.strides[: len(edges[0].shape)])])


def _summed(grads: Tensor | Gradients, edges: Sequence[Edge]) -> Gradients:
    """Each bucket is packed, then summed into a new buffer that the gradients become views of."""
    arrived = [grads] if isinstance(grads, Tensor) else list(grads)
    totals: dict[Tensor, Tensor] = {}
    for bucket in closed_before_full(filter(None, arrived), _BUCKET_BYTES):
        packed = flat(bucket) if len(bucket) > 1 else bucket[0]
        totals |= dict.fromkeys(bucket, packed.result_like())
    return [grad and totals[grad].view(edge.shape, edge.strides) for grad, edge in zip(arrived, edges, strict=True)]


class Replica(Strategy):
    """Any other GPU: a copy of the weights, and its own slice's two passes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scenario = replace(self.scenario, ema=False, validation_batch=None, accumulate=1)

    def optimised(self) -> Sequence[Tensor]:
        return ()

    def loss(self, outputs: Values) -> Tensor:
        learnt = [output for output in outputs.values() if output.edge]
        return record(learnt[0].new_result(()), learnt)  # its slice of the outputs' gradient arrives from the first GPU
