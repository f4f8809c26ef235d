"""The pass with which vLLM finds out how much is left for its cache (vllm/v1/worker/gpu_worker.py)."""

from dataclasses import replace

from calc.core.dtypes import DType
from calc.devices.hardware import Hardware
from calc.network.builder import BuiltModel
from calc.network.shapes import CannotRun, Sizes
from calc.runtimes import pytorch
from calc.runtimes.vllm import rules  # noqa: F401 (it registers them)
from calc.runtimes.vllm.network import Served
from calc.runtimes.vllm.releases import Scheduler
from calc.runtimes.vllm.support import divides_heads, quantisation_for, schemes_for
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel
from calc.traces.trace import Trace


def profile(model: LanguageModel, scenario: Scenario, dtype: DType, scheduler: Scheduler) -> Trace:
    if not divides_heads(model, gpus := scenario.gpus):
        counts = ", ".join(str(each) for each in range(1, 17) if divides_heads(model, each))
        raise CannotRun(f"vLLM can't divide the model's heads among {gpus} GPUs. Set gpus to one of {counts}.")

    def traced() -> Trace:
        net = Served(model, gpus, dtype, schemes_for(model, scenario), scheduler.tokens)
        served = BuiltModel(model.name, net, Sizes(batch=scheduler.requests, sequence=scheduler.tokens))
        plain = Scenario(kv_cache=False)
        traced = pytorch.trace(served.network(plain), plain, Hardware())
        return replace(traced, assumptions=(), unseen_bytes=0, kernels=())  # its pass tells nothing of a server's speed

    trace: Trace = model.simulated.get(("vllm", gpus, dtype, quantisation_for(model, scenario), scheduler), traced)
    return trace
