"""The changes that can make a vLLM server start, mildest first, and the command that makes them."""

from collections.abc import Iterator, Sequence

from calc.devices import find_card, has_bf16
from calc.engine.result import Estimate
from calc.runtimes import common_changes as common
from calc.runtimes.change import Change, Harm, Settings, Snippet, when
from calc.scenario import VLLM_FRACTION, Scenario

_METHODS = {"fp8": "fp8", "int4": "bitsandbytes", "int4-double": "bitsandbytes"}  # others come as a checkpoint


def changes(now: Estimate) -> Iterator[Change]:
    job, serve = now.scenario, Snippet(vllm_serve)
    used = job.memory_fraction or VLLM_FRACTION
    whole = "budget" if now.card and job.budget and job.budget < now.card.usable_bytes else "card"
    yield Change(
        "Give vLLM {memory_fraction:.0%} of the " + whole,
        Harm.SPEED,
        "What is left must hold CUDA graphs and any other program.",
        serve,
        _fractions(now, used),
        # A larger share, or NCCL beside the share, overflows a small card however little the model needs.
        fallback=[{"memory_fraction": each} for each in (0.85, 0.8, 0.75) if each < used],
    )
    yield Change(
        "Keep the KV cache in fp8",
        Harm.RESULTS,
        "The cache holds twice the tokens, at a little accuracy.",
        serve,
        when(not job.kv_precision, kv_precision="fp8"),
    )
    yield Change(
        "Quantise the weights to fp8",
        Harm.RESULTS,
        "fp8 costs a little accuracy, and needs a card of compute capability 8 or later.",
        serve,
        when(not job.quantize and has_bf16(now.card), quantize="fp8"),
    )
    yield Change(
        "Serve a 4-bit checkpoint (GPTQ or AWQ)",
        Harm.RESULTS,
        "4 bits cost accuracy, in small models most, and somebody must have published such a checkpoint.",
        serve,
        when(job.quantize in (None, "int8", "fp8"), quantize="gptq-int4"),
    )
    yield Change(
        "Serve on {gpus} GPUs",
        Harm.HARDWARE,
        "Tensor parallelism takes {gpus} such cards in one machine, with fast links.",
        serve,
        common.more_gpus(job, None),
    )
    yield common.shorter_context(job, serve)


def vllm_serve(job: Scenario) -> str:
    flags = {
        "max-model-len": job.context,
        "tensor-parallel-size": job.gpus > 1 and job.gpus,
        "gpu-memory-utilization": _share_of_card(job),
        "dtype": job.float_type and job.float_type.name,
        "kv-cache-dtype": job.kv_precision,
        "quantization": _METHODS.get(job.quantize or ""),
    }
    line = " ".join(['vllm serve "$MODEL"', *(f"--{flag} {value}" for flag, value in flags.items() if value)])
    return f"{line}  # a checkpoint in {job.quantize}" if job.quantize and job.quantize not in _METHODS else line


def _share_of_card(job: Scenario) -> float | None:
    """The job's share is of its budget, and vLLM's flag is of the whole card."""
    whole = find_card(job.gpu, job.calibration).usable_bytes if job.gpu and job.budget else 0
    if not job.budget or job.budget >= whole:
        return job.memory_fraction
    return int(100 * (job.memory_fraction or VLLM_FRACTION) * job.budget / whole) / 100


def _fractions(now: Estimate, used: float) -> Sequence[Settings]:
    """More of the card where there is more, or else less."""
    if not now.server or now.capacity_bytes is None:
        return []
    if now.fits and now.high_bytes > now.capacity_bytes:  # the graphs might overflow the card, whatever the model
        excess = (now.high_bytes - now.capacity_bytes) / now.capacity_bytes
        percent = int(100 * (used - excess)) - 1
        return when(percent > 0, memory_fraction=percent / 100)
    if now.server.allowed_bytes < now.capacity_bytes:
        return [{"memory_fraction": each} for each in (0.92, 0.95) if each > used]
    free = now.capacity_bytes / (now.capacity_bytes + now.scenario.occupied)
    lower = min(int(20 * VLLM_FRACTION * free) / 20, round(used - 0.05, 2))
    return when(lower > 0, memory_fraction=lower)
