"""The changes that can make a vLLM server start, mildest first, and the command that makes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from calc.devices import has_bf16
from calc.engine.result import Estimate
from calc.runtimes import common_changes as common
from calc.runtimes.change import Change, Harm, Settings, Snippet, when
from calc.runtimes.vllm import support
from calc.runtimes.vllm.releases import RELEASES, release_of, scheduler_for
from calc.runtimes.vllm.share import fraction_of_card, placement_of, roomy_fraction
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel

_FEWEST_REQUESTS = 8  # in a step, that are worth offering


def vllm_serve(job: Scenario) -> str:
    release = release_of(job)
    flags = {
        "max-model-len": job.context,
        "max-num-seqs": job.max_num_seqs,
        "tensor-parallel-size": job.gpus > 1 and job.gpus,
        "gpu-memory-utilization": fraction_of_card(job, placement_of(job)),
        "dtype": job.float_type and job.float_type.name,
        "kv-cache-dtype": job.kv_precision,
        "quantization": release.online.get(job.quantize or ""),
    }
    line = " ".join(['vllm serve "$MODEL"', *(f"--{flag} {value}" for flag, value in flags.items() if value)])
    remarks = [f"a checkpoint in {job.quantize}"] * bool(job.quantize and job.quantize not in release.online)
    remarks += [f"with vLLM {release.name}"] * (release.name != max(RELEASES))
    return f"{line}  # {', '.join(remarks)}" if remarks else line


SERVE = Snippet(vllm_serve)


def changes(model: LanguageModel, now: Estimate) -> Iterator[Change]:
    yield from _to_be_accepted(model, now)
    yield from _to_make_room(model, now)


def _to_be_accepted(model: LanguageModel, now: Estimate) -> Iterator[Change]:
    """Each is offered only where it lifts the refusal."""
    job, refusal = now.scenario, support.refusal(model, now.scenario, now.card)

    def lifting(**settings: Any) -> Sequence[Settings]:
        changed = replace(job, **settings)
        return when(refusal and not support.refusal(model, changed, now.card), **settings)

    yield Change("Leave the type to vLLM", Harm.SPEED, "Types round differently.", SERVE, lifting(precision=None))
    yield Change(
        "Leave the cache's type to vLLM", Harm.SPEED, "It holds fewer tokens.", SERVE, lifting(kv_precision=None)
    )
    older = lifting(vllm_version=min(RELEASES))
    yield Change("Install vLLM {vllm_version}", Harm.SPEED, "It lacks the newest models.", SERVE, older)


def _to_make_room(model: LanguageModel, now: Estimate) -> Iterator[Change]:
    job, release = now.scenario, release_of(now.scenario)
    used = job.memory_fraction or release.fraction
    whole = "budget" if now.card and job.budget and job.budget < now.card.usable_bytes else "card"
    yield Change(
        "Give vLLM {memory_fraction:.0%} of the " + whole,
        Harm.SPEED,
        "Programs that start later get only what is left." if release.measures else "CUDA graphs need what is left.",
        SERVE,
        when(used < 1, memory_fraction=1.0) if release.measures else _fractions(now, used),
        # A larger share, or NCCL beside the share, overflows a small card however little the model needs.
        fallback=[{"memory_fraction": each} for each in (0.85, 0.8, 0.75) if each < used and not release.measures],
    )
    requests = scheduler_for(job, now.card).requests
    fewer = (requests >> halvings for halvings in range(1, requests.bit_length()))
    yield Change(
        "Run at most {max_num_seqs} requests in a step",
        Harm.SPEED,
        "Further requests wait for their turn.",
        SERVE,
        [{"max_num_seqs": each} for each in fewer if each >= max(_FEWEST_REQUESTS, job.batch or 1)],
    )
    yield Change(
        "Keep the KV cache in fp8",
        Harm.RESULTS,
        "The cache holds twice the tokens, at a little accuracy.",
        SERVE,
        when(
            not support.refusal(model, replace(job, kv_precision="fp8"), now.card) and not job.kv_precision,
            kv_precision="fp8",
        ),
    )
    yield Change(
        "Quantise the weights to fp8",
        Harm.RESULTS,
        "fp8 costs a little accuracy.",
        SERVE,
        when(not (job.quantize or model.quantisation) and has_bf16(now.card), quantize="fp8"),
    )
    yield Change(
        "Serve a 4-bit checkpoint (GPTQ or AWQ)",
        Harm.RESULTS,
        "4 bits cost accuracy, in small models most, and somebody must have published such a checkpoint.",
        SERVE,
        when(job.quantize != "gptq-int4" and not model.quantisation, quantize="gptq-int4"),
    )
    yield Change(
        "Serve on {gpus} GPUs",
        Harm.HARDWARE,
        "Tensor parallelism takes {gpus} such cards in one machine, with fast links.",
        SERVE,
        [each for each in common.more_gpus(job, None) if _divides(model, replace(job, **each))],
    )
    yield common.shorter_context(job, SERVE)


def _divides(model: LanguageModel, job: Scenario) -> bool:
    return support.divides_heads(model, job.gpus) and not support.cut_tile(model, job)


def _fractions(now: Estimate, used: float) -> Sequence[Settings]:
    """More of the card where there is more, or else less."""
    if not now.server or now.capacity_bytes is None:
        return []
    job = now.scenario
    if now.server.allowed_bytes < now.capacity_bytes and not (now.fits and now.high_bytes > now.capacity_bytes):
        return [{"memory_fraction": each} for each in (0.92, 0.95) if each > used]
    # The graphs might overflow the card, whatever the model.
    placement = placement_of(job)
    lower = {roomy_fraction(job, placement, above) for above in (0, now.high_bytes - now.process_bytes)}
    return [{"memory_fraction": each} for each in sorted(lower, reverse=True) if 0 < each < used]
