"""The changes that several runtimes offer, each with its own code."""

from collections.abc import Iterator, Sequence
from math import isqrt

from calc.core.dtypes import Shape
from calc.devices import HOST, has_bf16
from calc.engine.result import Estimate
from calc.network.grid import USUAL_STRIDE, Grid
from calc.runtimes.change import Change, Harm, Settings, Snippet, when
from calc.scenario import Scenario

_RESIZE = Snippet("from torchvision.transforms import v2\nresize = v2.Resize({image})")


def smaller_batch(job: Scenario) -> Change:
    return Change(
        "Run at batch {batch}",
        Harm.SPEED,
        "Smaller batches give the same results, but use the GPU less well.",
        Snippet("batch_size = {batch}"),
        [] if job.training else halvings(job, "batch"),
    )


def mixed_precision(now: Estimate, code: Snippet) -> Change:
    job, half = now.scenario, half_type(now)
    unscaled = half == "fp16" and not job.lora  # fp16 weights don't train
    options = when(job.training and in_fp32(now), precision=f"amp-{half}")
    return Change(
        "Use mixed precision ({precision})",
        Harm.SPEED,
        "Mixed precision rounds differently; in fp16 it needs torch.amp.GradScaler.",
        code,
        options
        or when(job.loop == "trainer" and not (job.precision or unscaled), precision=half),  # for the adapters' inputs
    )


def accumulation(now: Estimate, code: Snippet) -> Change:
    job = now.scenario
    batch = job.batch if job.training and job.batch else 0
    effective = batch * job.accumulate
    divisors = {each for n in range(1, isqrt(effective) + 1) if effective % n == 0 for each in (n, effective // n)}
    # An export may have folded BatchNorm into a convolution.
    normed = batch > 1 and any(row.kind.startswith(("BatchNorm", "Conv")) for row in now.layers)
    return Change(
        "Accumulate {accumulate} steps of batch {batch}",
        Harm.SPEED,
        f"Accumulating keeps the effective batch{', but any BatchNorm sees the smaller batch' * normed}.",
        code,
        [{"batch": n, "accumulate": effective // n} for n in sorted(divisors, reverse=True) if n < batch],
    )


def half_weights(now: Estimate, code: Snippet, half: str = "fp16") -> Change:
    return Change(
        "Convert the weights to {precision}",
        Harm.SPEED,
        "Half precision rounds differently: check the outputs.",
        code,
        when(not now.scenario.training and (now.scenario.autocast or in_fp32(now)), precision=half),
    )


def smaller_inputs(job: Scenario, resize: Snippet = _RESIZE) -> Iterator[Change]:
    yield Change(
        "Shrink the images to {image[0]}×{image[1]}",
        Harm.JOB,
        "Smaller images lose fine detail, and accuracy with it.",
        resize,
        _smaller(job.image, sides=2),
    )
    yield Change(
        "Crop the volumes to {image[0]}×{image[1]}×{image[2]}",
        Harm.JOB,
        "The model sees less of each volume or clip at once.",
        Snippet("# With the channels first:\ninputs = inputs[(..., *map(slice, {image}))]"),
        _smaller(job.image, sides=3),
    )
    yield Change(
        "Cut sequences to {sequence} tokens",
        Harm.JOB,
        "The model doesn't see the rest of a longer text.",
        Snippet("inputs = tokenizer(texts, truncation=True, max_length={sequence})"),
        halvings(job, "sequence", least=64),
    )
    yield shorter_context(job, Snippet("max_length = {context}"))


def shorter_context(job: Scenario, code: Snippet) -> Change:
    options = halvings(job, "context", least=256)
    return Change(
        "Limit the context to {context} tokens", Harm.JOB, "The model forgets what came before.", code, options
    )


def halvings(job: Scenario, setting: str, least: int = 1) -> Sequence[Settings]:
    size = getattr(job, setting) or 0
    return [{setting: size >> n} for n in range(1, size.bit_length()) if size >> n >= least]


def more_gpus(job: Scenario, strategy: str | None) -> Sequence[Settings]:
    """Inference stays within one machine."""
    counts = (2, 4, 8, 16, 32, 64) if job.training else (2, 4, 8)
    return [{"strategy": strategy, "gpus": count} for count in counts if count > job.gpus]


def half_type(now: Estimate) -> str:
    return "bf16" if has_bf16(now.card) or now.scenario.gpu == HOST else "fp16"


def in_fp32(now: Estimate) -> bool:
    if now.scenario.precision:
        return now.scenario.precision == "fp32"
    return sum(row.bytes if row.dtype == "float32" else -row.bytes for row in now.weights) >= 0


def _smaller(image: Shape | None, sides: int) -> Sequence[Settings]:
    if not image or len(image) != sides:
        return []
    grid, least = Grid("image", image, USUAL_STRIDE), 3 if sides == 2 else 2
    indices = {grid.index_of(grid.base) * eighths // 8 for eighths in (7, 6, 5, 4, 3, 2)}
    return [{"image": grid.size_at(index)} for index in sorted(indices, reverse=True) if index >= least]
