"""The types that vLLM serves a model in, and what it refuses as it loads one."""

from collections.abc import Iterator, Mapping
from functools import cache

from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from calc.devices import Card, has_bf16
from calc.runtimes.vllm.network import divided
from calc.runtimes.vllm.releases import RELEASES, Capability, Release, release_of
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel
from calc.sources.transformers.names import canonical
from calc.sources.transformers.quantisation import Quantisation, Scheme

_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # config/model.py
_FINEST_EXPERT_TILE = 32  # to which the experts' kernels divide a group that the GPUs would cut


def served_type(model: LanguageModel, job: Scenario, card: Card | None) -> DType:
    """Unless it is told otherwise, it takes the narrowest type that both the card and the family can use."""
    supported = [BFLOAT16] * (not card or has_bf16(card)) + [FLOAT16] * (model.model_type not in _NO_FLOAT16)
    own = model.decoder.dtype
    return job.float_type or (own if own in supported else [*supported, FLOAT32][0])


def quantisation_for(model: LanguageModel, job: Scenario) -> Quantisation | None:
    return model.quantisation or (_asked(job.quantize) if job.quantize else None)


def schemes_for(model: LanguageModel, job: Scenario) -> Mapping[str, Scheme]:
    return model.schemes(quantisation) if (quantisation := quantisation_for(model, job)) else {}


def keeps_fp8_cache(model: LanguageModel, job: Scenario) -> bool:
    return bool(job.kv_precision or (model.quantisation and model.quantisation.fp8_cache))


def divides_heads(model: LanguageModel, gpus: int) -> bool:
    """KV heads are either divided or repeated."""
    decoder = model.decoder
    shared = [decoder.heads_of(mixer)[0] for mixer in {*decoder.mixers}]
    whole = [decoder.heads, *([decoder.linear.heads] if decoder.linear else [])]
    return not any(each % gpus for each in whole) and not any(max(each, gpus) % min(each, gpus) for each in shared)


def refusal(model: LanguageModel, job: Scenario, card: Card | None) -> tuple[str, str] | None:
    """The cause, in a clause, and the remedy."""
    return next(_refusals(model, job, card, release_of(job)), None)


def cut_tile(model: LanguageModel, job: Scenario) -> str | None:
    """Which weight tensor parallelism would cut in the middle of a block that shares a scale."""
    schemes, quantisation = schemes_for(model, job), quantisation_for(model, job)
    if job.gpus == 1 or not quantisation:
        return None
    for name, kind in model.matrices.items():
        if kind in ("linear", "experts") and (scheme := schemes.get(canonical(name))) and scheme.format != "mxfp4":
            whole = model.whole.state_dict[name].shape
            is_refined = kind == "experts" and (release_of(job).measures or scheme.format != "fp8")
            for extent, share, tile in zip(whole[-2:], divided(model, name, job.gpus)[-2:], scheme.tile, strict=True):
                if tile and share < extent and share % (min(tile, _FINEST_EXPERT_TILE) if is_refined else tile):
                    return (
                        f"{job.gpus} GPUs would each get {share:,} of {name}'s {extent:,}, and its blocks are of {tile}"
                    )
    return None


def _refusals(model: LanguageModel, job: Scenario, card: Card | None, release: Release) -> Iterator[tuple[str, str]]:
    quantisation, schemes = quantisation_for(model, job), schemes_for(model, job)
    method = quantisation.method if quantisation else ""
    if job.float_type == FLOAT16 and model.model_type in _NO_FLOAT16:
        yield f"{model.model_type} is unstable in float16", "Use bf16, or fp32 on a card without it."
    if method == "bitsandbytes" and method not in release.online.values():
        yield f"{release.name} has no bitsandbytes", "Serve a GPTQ or AWQ checkpoint, or set vllm_version to 0.19."
    if method in ("gptq", "awq", "mxfp4", "gptq-int4") and served_type(model, job, card) == FLOAT32:
        yield f"{method}'s kernels take no float32", "Use a card with bf16, or the unquantised model."
    if cut := cut_tile(model, job):
        yield cut, "Use another number of GPUs."
    if card is None:
        return
    formats = sorted({each.format for each in schemes.values()})
    older = f"Set vllm_version to {min(RELEASES)}, or use a newer card."
    needs: list[tuple[str, Capability, str]] = [(release.name, release.oldest_card, older)]
    for name in (method, *formats, *(f"{method} {each}" for each in formats)):
        needs += [(name, release.formats.get(name, (0, 0)), "Serve a checkpoint in another format, such as GPTQ.")]
    if job.float_type == BFLOAT16:
        needs += [("bfloat16", (8, 0), "Use fp16, or leave precision out.")]
    if keeps_fp8_cache(model, job):  # heads of two sizes leave only Triton's attention, which needs fp8 in hardware
        least = (8, 9) if model.decoder.full_heads else release.fp8_cache
        needs += [("an fp8 cache", least, "Leave kv_precision out." if job.kv_precision else "Use a newer card.")]
    for subject, least, remedy in needs:
        if card.compute_capability < least:
            yield f"{subject} needs compute capability {least[0]}.{least[1]}, which the {card.name} lacks", remedy


@cache
def _asked(quantize: str) -> Quantisation:
    """As such a checkpoint is usually made."""
    if quantize.startswith("int4"):
        return Quantisation("bitsandbytes", Scheme(quantize), kinds=("linear",))
    return Quantisation(quantize, Scheme(quantize, (1, 128) if quantize == "gptq-int4" else (1, 0)))
