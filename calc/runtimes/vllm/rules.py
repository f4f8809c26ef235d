"""vLLM's kernels. They are fused, so nearly all take nothing but their result."""

from collections.abc import Sequence

from calc.core.dtypes import FLOAT32
from calc.runtimes.pytorch.rules.indexing import create
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Tensor
from calc.traces.events import PerMultiprocessor

rule("FusedKernel")(create)


@rule("Workspaces")
def workspaces(call: Call, x: Tensor) -> Sequence[Tensor]:
    return x, call.new_result(1)


@rule("Sampler")
def sampler(call: Call, logits: Tensor) -> Tensor:
    """With top-k and top-p (vllm/v1/sample): the logits in float32, their probabilities, and noise to draw with."""
    _steps = [logits.result_like(FLOAT32) for _ in range(3)]
    call.process.scratch(PerMultiprocessor(FLOAT32.bytes_for(logits.shape[-1])))
    return call.new_result()
