"""The pass with which vLLM finds out how much is left for its cache (vllm/v1/worker/gpu_worker.py)."""

from dataclasses import replace
from typing import NamedTuple

from calc.core.dtypes import FLOAT16, FLOAT32, DType
from calc.core.units import GIB
from calc.devices import Card
from calc.devices.hardware import Hardware
from calc.network.builder import BuiltModel
from calc.network.shapes import CannotRun, Sizes
from calc.runtimes import pytorch
from calc.runtimes.vllm import rules  # noqa: F401 (it registers them)
from calc.runtimes.vllm.network import Served
from calc.scenario import Scenario
from calc.sources.transformers.decoder import Decoder, Quantisation
from calc.sources.transformers.model import LanguageModel
from calc.traces.trace import Trace

_LARGE_CARD = 70 * GIB


class Scheduler(NamedTuple):
    """max_num_batched_tokens and max_num_seqs."""

    tokens: int
    requests: int


SMALL, LARGE = Scheduler(2048, 256), Scheduler(8192, 1024)


def scheduler_for(card: Card | None, memory_bytes: int | None) -> Scheduler:
    """The defaults of `vllm serve` (vllm/engine/arg_utils.py). It goes by the card's name too."""
    if card:
        return LARGE if card.usable_bytes >= _LARGE_CARD and "a100" not in card.name.lower() else SMALL
    return LARGE if (memory_bytes or 0) >= _LARGE_CARD else SMALL


def served_type(decoder: Decoder, scenario: Scenario) -> DType:
    """Unless it is told otherwise, vLLM halves a float32 checkpoint."""
    return scenario.float_type or (FLOAT16 if decoder.dtype == FLOAT32 else decoder.dtype)


def profile(model: LanguageModel, scenario: Scenario, scheduler: Scheduler) -> Trace:
    decoder, gpus = model.decoder, scenario.gpus
    if not _divides(decoder, gpus):
        counts = ", ".join(str(each) for each in range(1, 17) if _divides(decoder, each))
        raise CannotRun(f"vLLM can't divide the model's heads among {gpus} GPUs. Set gpus to one of {counts}.")
    asked = scenario.quantize and Quantisation(scenario.quantize, experts=not scenario.quantize.startswith("int4"))
    dtype, quantisation = served_type(decoder, scenario), decoder.quantisation or asked or None

    def traced() -> Trace:
        sizes = Sizes(batch=scheduler.requests, sequence=scheduler.tokens)
        served = BuiltModel(model.name, Served(decoder, gpus, dtype, quantisation), sizes)
        plain = Scenario(kv_cache=False)
        traced = pytorch.trace(served.network(plain), plain, Hardware())
        return replace(traced, assumptions=(), unseen_bytes=0, kernels=())  # its pass tells nothing of a server's speed

    trace: Trace = model.simulated.get(("vllm", gpus, dtype, quantisation, scheduler), traced)
    return trace


def _divides(decoder: Decoder, gpus: int) -> bool:
    """KV heads are either divided or repeated."""
    return not decoder.heads % gpus and not max(decoder.kv_heads, gpus) % min(decoder.kv_heads, gpus)
