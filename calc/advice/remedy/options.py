"""Whether a kind of change applies to a job, and how far it can be taken: its settings, gentlest first."""

from collections.abc import Callable, Mapping, Sequence
from math import isqrt
from typing import Any

from calc.advice.searches.cards import has_bf16
from calc.advice.searches.sizes import USUAL_STRIDE, Grid
from calc.core.dtypes import Shape
from calc.devices import HOST
from calc.engine.result import Estimate
from calc.scenario import VLLM_FRACTION, Scenario

Settings = Mapping[str, Any]

_COUNTS = (2, 4, 8, 16, 32, 64)  # of GPUs. Inference stays within one machine


def when(applies: Callable[[Scenario], object], **settings: Any) -> Callable[[Estimate], Sequence[Settings]]:
    return lambda now: [settings] if applies(now.scenario) else []


def _half_type(now: Estimate) -> str:
    return "bf16" if has_bf16(now.card) or now.scenario.gpu == HOST else "fp16"


def _in_fp32(now: Estimate) -> bool:
    stored_in_fp32 = sum(row.bytes if row.dtype == "float32" else -row.bytes for row in now.weights) >= 0
    return now.scenario.precision == "fp32" or (now.scenario.precision is None and stored_in_fp32)


def mixed_precision(now: Estimate) -> Sequence[Settings]:
    job = now.scenario
    if job.training and _in_fp32(now):
        return [{"precision": f"amp-{_half_type(now)}"}]
    return [{"precision": _half_type(now)}] if job.loop == "trainer" and not job.precision else []  # adapters' inputs


def fp16_for_bf16(now: Estimate) -> Sequence[Settings]:
    """Without bf16, a card has no fused attention in it. Only adapters can train beside fp16 weights."""
    job, in_bf16 = now.scenario, any(row.dtype == "bfloat16" for row in now.weights)
    return (
        [{"precision": "fp16"}]
        if in_bf16 and now.card and _half_type(now) == "fp16" and (job.lora or not job.training)
        else []
    )


def half_weights(now: Estimate, training: bool) -> Sequence[Settings]:
    """Training in plain fp16 underflows, so it is offered only where there is bf16."""
    wide = _in_fp32(now) or now.scenario.autocast
    if not wide or now.scenario.training != training or (training and _half_type(now) != "bf16"):
        return []
    return [{"precision": _half_type(now) if framework(now) == "pytorch" else "fp16"}]


def no_cache(now: Estimate) -> Sequence[Settings]:
    """Also where only the range counts one, since saying so narrows that."""
    return [{"kv_cache": False}] if _is_decoder(now) and now.scenario.kv_cache is not False else []


def last_logits(now: Estimate) -> Sequence[Settings]:
    job = now.scenario
    return [{"last_logits": True}] if _is_decoder(now) and not (job.last_logits or job.generate) else []


def _is_decoder(now: Estimate) -> bool:
    said = now.scenario.kv_cache is not None or any(note.setting == "kv_cache" for note in now.notes)
    return not now.scenario.training and (said or now.parts["kv_cache"] > 0)


def fractions(now: Estimate) -> Sequence[Settings]:
    """More of the card where there is more, or else less."""
    if not now.server or now.capacity_bytes is None:
        return []
    used = now.scenario.memory_fraction or VLLM_FRACTION
    if now.fits and now.high_bytes > now.capacity_bytes:  # the graphs might overflow the card, whatever the model
        excess = (now.high_bytes - now.capacity_bytes) / now.capacity_bytes
        percent = int(100 * (used - excess)) - 1
        return [{"memory_fraction": percent / 100}] if percent > 0 else []
    if now.server.allowed_bytes < now.capacity_bytes:
        return [{"memory_fraction": each} for each in (0.92, 0.95) if each > used]
    free = now.capacity_bytes / (now.capacity_bytes + now.scenario.occupied)
    lower = min(int(20 * VLLM_FRACTION * free) / 20, round(used - 0.05, 2))
    return [{"memory_fraction": lower}] if lower > 0 else []


def lower_fractions(job: Scenario) -> Sequence[Settings]:
    used = job.memory_fraction or VLLM_FRACTION
    return [{"memory_fraction": each} for each in (0.85, 0.8, 0.75) if each < used]


def micro_batches(now: Estimate) -> Sequence[Settings]:
    job = now.scenario
    if not job.training or not job.batch:
        return []
    effective = job.batch * job.accumulate
    divisors = {each for n in range(1, isqrt(effective) + 1) if effective % n == 0 for each in (n, effective // n)}
    return [{"batch": n, "accumulate": effective // n} for n in sorted(divisors, reverse=True) if n < job.batch]


def halvings(
    setting: str, applies: Callable[[Scenario], object], least: int = 1
) -> Callable[[Estimate], list[Settings]]:
    def options(now: Estimate) -> list[Settings]:
        size = (getattr(now.scenario, setting) or 0) if applies(now.scenario) else 0
        return [{setting: size >> n} for n in range(1, size.bit_length()) if size >> n >= least]

    return options


def smaller_images(now: Estimate) -> Sequence[Settings]:
    return _smaller(now.scenario.image, sides=2)


def smaller_volumes(now: Estimate) -> Sequence[Settings]:
    return _smaller(now.scenario.image, sides=3)


def _smaller(image: Shape | None, sides: int) -> Sequence[Settings]:
    if not image or len(image) != sides:
        return []
    grid = Grid("image", image, USUAL_STRIDE)
    indices = {grid.index_of(grid.base) * eighths // 8 for eighths in (7, 6, 5, 4, 3, 2)}
    return [
        {"image": grid.size_at(index)} for index in sorted(indices, reverse=True) if index >= (3 if sides == 2 else 2)
    ]


def frozen_parts(now: Estimate) -> Sequence[Settings]:
    """Half of the layers that learn, then three quarters."""
    if not now.scenario.training or now.scenario.lora:
        return []
    learning = {row.layer for row in now.weights if row.trainable}
    layers = [row for row in now.activations if row.name in learning]

    def ending_at(count: int) -> str:
        """The module's path reads better, unless it would freeze later layers too."""
        last = layers[count - 1]
        reaches_further = any(f"{row.module}.".startswith(f"{last.module}.") for row in layers[count:])
        return last.module if last.module and not reaches_further else last.name

    return [{"freeze": ending_at(len(layers) * quarters // 4)} for quarters in (2, 3) if len(layers) >= 4]


def more_gpus(strategy: str | None, training: bool) -> Callable[[Estimate], list[Settings]]:
    def options(now: Estimate) -> list[Settings]:
        job = now.scenario
        if job.training != training:
            return []
        return [{"strategy": strategy, "gpus": count} for count in _COUNTS[: 6 if training else 3] if count > job.gpus]

    return options


def framework(now: Estimate) -> str:
    return (now.scenario.allocator or "pytorch").partition("-")[0]
