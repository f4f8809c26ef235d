"""The changes that can save memory, mildest first. Which of them do, and how much, is left to the simulation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import isqrt
from typing import Any

from calc.advice.cards import has_bf16
from calc.advice.sizes import Ladder
from calc.devices import HOST
from calc.result import Estimate

Settings = Mapping[str, Any]


class Harm(IntEnum):
    SPEED = 0  # at most: the results are the same but for rounding
    RESULTS = 1
    HARDWARE = 2
    JOB = 3  # it is a different job afterwards


@dataclass(frozen=True)
class Change:
    """The texts are formatted with the changed scenario's fields, and with `dtype` for its precision."""

    title: str
    harm: Harm
    cost: str
    code: Mapping[str, str]  # by framework; the change is offered only for those
    options: Callable[[Estimate], Sequence[Settings]]  # how far it can be taken, gentlest first; none if it can't


def _when(applies: Callable[[Any], object], **settings: Any) -> Callable[[Estimate], Sequence[Settings]]:
    return lambda now: [settings] if applies(now.scenario) else []


def _half_type(now: Estimate) -> str:
    return "bf16" if has_bf16(now.card) or now.scenario.gpu == HOST else "fp16"


def _in_fp32(now: Estimate) -> bool:
    stored_in_fp32 = sum(row.bytes if row.dtype == "float32" else -row.bytes for row in now.weights) >= 0
    return now.scenario.precision == "fp32" or (now.scenario.precision is None and stored_in_fp32)


def _mixed_precision(now: Estimate) -> Sequence[Settings]:
    return [{"precision": f"amp-{_half_type(now)}"}] if now.scenario.training and _in_fp32(now) else []


def _half_weights(now: Estimate, training: bool) -> Sequence[Settings]:
    """Training in plain fp16 underflows, so it is offered only where there is bf16."""
    wide = _in_fp32(now) or (now.scenario.precision or "").startswith("amp-")
    if not wide or now.scenario.training != training or (training and _half_type(now) != "bf16"):
        return []
    return [{"precision": _half_type(now) if _framework(now) == "pytorch" else "fp16"}]


def _micro_batches(now: Estimate) -> Sequence[Settings]:
    job = now.scenario
    if not job.training or not job.batch:
        return []
    effective = job.batch * job.accumulate
    divisors = {each for n in range(1, isqrt(effective) + 1) if effective % n == 0 for each in (n, effective // n)}
    return [{"batch": n, "accumulate": effective // n} for n in sorted(divisors, reverse=True) if n < job.batch]


def _halvings(setting: str, applies: Callable[[Any], object], least: int = 1) -> Callable[[Estimate], list[Settings]]:
    def options(now: Estimate) -> list[Settings]:
        size = getattr(now.scenario, setting) if applies(now.scenario) else None
        return [{setting: size >> n} for n in range(1, (size or 0).bit_length()) if size >> n >= least]

    return options


def _smaller_images(now: Estimate) -> Sequence[Settings]:
    """Multiples of 32 suit nearly every network that takes more than one size."""
    if not now.scenario.image:
        return []
    ladder = Ladder("image", now.scenario.image, 32)
    rungs = {ladder.rung_of(ladder.base) * eighths // 8 for eighths in (7, 6, 5, 4, 3, 2)}
    return [{"image": ladder.size_at(rung)} for rung in sorted(rungs, reverse=True) if rung >= 3]


def _frozen_parts(now: Estimate) -> Sequence[Settings]:
    layers = list(dict.fromkeys(row.layer for row in now.weights if row.trainable and row.layer))
    order = {row.name: place for place, row in enumerate(now.activations)}
    layers = sorted(filter(order.__contains__, layers), key=order.__getitem__)
    if not now.scenario.training or now.scenario.lora or len(layers) < 4:
        return []
    return [{"freeze": layers[len(layers) * quarters // 4 - 1]} for quarters in (2, 3)]


def _more_gpus(strategy: str, training: bool) -> Callable[[Estimate], list[Settings]]:
    def options(now: Estimate) -> list[Settings]:
        job = now.scenario
        if job.training != training:
            return []
        return [{"strategy": strategy, "gpus": count} for count in (2, 4, 8) if count > job.gpus]

    return options


def _framework(now: Estimate) -> str:
    return (now.scenario.allocator or "pytorch").partition("-")[0]


def changes_for(now: Estimate) -> list[tuple[Change, str]]:
    """Each change that the job's framework has, with its line of code."""
    return [(change, change.code[_framework(now)]) for change in CHANGES if _framework(now) in change.code]


def _everywhere(code: str) -> dict[str, str]:
    return dict.fromkeys(("pytorch", "onnxruntime", "tensorflow"), code)


_ADAM = (None, "adam", "adamw", "adamw-fused")
_FULLY_SHARD = {"pytorch": "for part in (*blocks, model): torch.distributed.fsdp.fully_shard(part)"}

CHANGES = (
    Change(
        "Turn gradients off",
        Harm.SPEED,
        "Nothing: it is faster too.",
        {"pytorch": "with torch.no_grad(): output = model(inputs)"},
        _when(lambda job: job.forget_no_grad, forget_no_grad=False),
    ),
    Change(
        "Validate at batch {validation_batch}",
        Harm.SPEED,
        "Validation may take a little longer.",
        {"pytorch": "validation_loader = DataLoader(validation_set, batch_size={validation_batch})"},
        _halvings("validation_batch", lambda job: True),
    ),
    Change(
        "Use fused attention",
        Harm.SPEED,
        "Usually faster. The attention weights can no longer be read out.",
        {"pytorch": "torch.nn.functional.scaled_dot_product_attention(query, key, value)"},
        _when(lambda job: job.attention != "fused", attention="fused"),
    ),
    Change(
        "Use expandable segments",
        Harm.SPEED,
        "Nothing, as a rule. Linux only, and it must be set before CUDA starts.",
        {"pytorch": 'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'},
        _when(lambda job: job.allocator == "pytorch", allocator="pytorch-expandable"),
    ),
    Change(
        "Grow the arena by only what is asked",
        Harm.SPEED,
        "The first runs are slower, and inputs of many shapes can fragment it.",
        {"onnxruntime": 'providers=[("CUDAExecutionProvider", {{"arena_extend_strategy": "kSameAsRequested"}})]'},
        _when(lambda job: job.allocator == "onnxruntime", allocator="onnxruntime-exact"),
    ),
    Change(
        "Use fused AdamW",
        Harm.SPEED,
        "Nothing: it is faster too.",
        {"pytorch": "optimizer = torch.optim.AdamW(model.parameters(), fused=True)"},
        _when(lambda job: job.training and job.optimizer == "adamw", optimizer="adamw-fused"),
    ),
    Change(
        "Use DDP instead of DataParallel",
        Harm.SPEED,
        "Faster, but the program must be started with torchrun.",
        {"pytorch": "model = torch.nn.parallel.DistributedDataParallel(model)"},
        _when(lambda job: job.training and job.strategy == "data-parallel", strategy="ddp"),
    ),
    Change(
        "Run at batch {batch}",
        Harm.SPEED,
        "The same results, in more calls. Small batches use the GPU less well.",
        _everywhere("batch_size = {batch}"),
        _halvings("batch", lambda job: not job.training),
    ),
    Change(
        "Use mixed precision ({precision})",
        Harm.SPEED,
        "Usually faster, with slightly different rounding. fp16 also needs torch.amp.GradScaler.",
        {
            "pytorch": 'with torch.autocast("cuda", torch.{dtype}): loss = criterion(model(inputs), targets)',
            "tensorflow": 'keras.mixed_precision.set_global_policy("mixed_{dtype}")',
        },
        _mixed_precision,
    ),
    Change(
        "Accumulate {accumulate} steps of batch {batch}",
        Harm.SPEED,
        "The same effective batch, a little slower. BatchNorm sees only the smaller batch.",
        {
            "pytorch": "for x, y in zip(inputs.split({batch}), targets.split({batch})): "
            "(criterion(model(x), y) / {accumulate}).backward()",
            "tensorflow": "keras.optimizers.AdamW(gradient_accumulation_steps={accumulate})  # batch_size={batch}",
        },
        _micro_batches,
    ),
    Change(
        "Checkpoint each block",
        Harm.SPEED,
        "The same results. The forward pass runs twice, so a step takes up to a third longer.",
        {"pytorch": "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"},
        _when(lambda job: job.training and not job.checkpointing, checkpointing="blocks"),
    ),
    Change(
        "Keep the EMA copy on the CPU",
        Harm.SPEED,
        "Each update copies the weights to the host.",
        {"pytorch": 'ema = torch.optim.swa_utils.AveragedModel(model, device="cpu")'},
        _when(lambda job: job.ema, ema=False),
    ),
    Change(
        "Shard the optimizer's state (ZeRO 1)",
        Harm.SPEED,
        "The same results, with more traffic between the GPUs.",
        {"pytorch": "optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.AdamW)"},
        _when(lambda job: job.strategy == "ddp", strategy="zero1"),
    ),
    Change(
        "Shard the model (FSDP)",
        Harm.SPEED,
        "The same results. Weights are gathered for every block, which needs fast links.",
        _FULLY_SHARD,
        _when(lambda job: job.training and job.strategy not in (None, "fsdp", "split"), strategy="fsdp"),
    ),
    Change(
        "Convert the weights to {precision}",
        Harm.SPEED,
        "Usually faster, with slightly different rounding. Check that nothing overflows.",
        {
            "pytorch": "model.to(torch.{dtype})  # and the inputs",
            "onnxruntime": "model = onnxruntime.transformers.float16.convert_float_to_float16(model)",
            "tensorflow": 'keras.config.set_dtype_policy("{dtype}")',
        },
        lambda now: _half_weights(now, training=False),
    ),
    Change(
        "Drop the KV cache",
        Harm.SPEED,
        "Nothing for a single pass. Generating text becomes far slower.",
        {"pytorch": "output = model(inputs, use_cache=False)"},
        _when(lambda job: job.kv_cache, kv_cache=False),
    ),
    Change(
        "Use 8-bit Adam",
        Harm.RESULTS,
        "Needs bitsandbytes. The optimizer's state is rounded, so results can differ a little.",
        {"pytorch": "optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())"},
        _when(lambda job: job.training and job.optimizer in _ADAM, optimizer="adam-8bit"),
    ),
    Change(
        "Train with bf16 weights",
        Harm.RESULTS,
        "Small updates are lost to rounding, which can cost accuracy.",
        {"pytorch": "model.to(torch.bfloat16)  # and the inputs"},
        lambda now: _half_weights(now, training=True),
    ),
    Change(
        "Use Adafactor",
        Harm.RESULTS,
        "It converges differently, so the learning rate has to be tuned again.",
        {"pytorch": "optimizer = torch.optim.Adafactor(model.parameters())"},
        _when(lambda job: job.training and job.optimizer in (*_ADAM, "adam-8bit"), optimizer="adafactor"),
    ),
    Change(
        "Quantise the weights to int8",
        Harm.RESULTS,
        "Needs torchao. It costs a little accuracy.",
        {"pytorch": "torchao.quantization.quantize_(model, Int8WeightOnlyConfig())"},
        _when(lambda job: not job.training and not job.quantize, quantize="int8"),
    ),
    Change(
        "Quantise the weights to int4",
        Harm.RESULTS,
        "Needs torchao. It costs accuracy, small models most.",
        {"pytorch": "torchao.quantization.quantize_(model, Int4WeightOnlyConfig())"},
        _when(lambda job: not job.training and job.quantize != "int4", quantize="int4"),
    ),
    Change(
        "Shard the model over {gpus} GPUs (FSDP)",
        Harm.HARDWARE,
        "Needs {gpus} such cards. Each takes a batch of its own, so the effective batch grows.",
        _FULLY_SHARD,
        _more_gpus("fsdp", training=True),
    ),
    Change(
        "Split the layers over {gpus} GPUs",
        Harm.HARDWARE,
        "Needs {gpus} such cards, and only one of them works at a time.",
        {"pytorch": "model = accelerate.dispatch_model(model, accelerate.infer_auto_device_map(model))"},
        _more_gpus("split", training=False),
    ),
    Change(
        "Train LoRA adapters of rank {lora}",
        Harm.JOB,
        "For fine-tuning only: the weights stay as they are, and it may learn less.",
        {"pytorch": 'model = peft.get_peft_model(model, peft.LoraConfig(r={lora}, target_modules="all-linear"))'},
        _when(lambda job: job.training and not job.lora and not job.freeze, lora=16),
    ),
    Change(
        "Freeze the layers up to {freeze}",
        Harm.JOB,
        "For fine-tuning only: the early layers stop learning.",
        {"pytorch": "early_layers.requires_grad_(False)"},
        _frozen_parts,
    ),
    Change(
        "Shrink the images to {image[0]}×{image[1]}",
        Harm.JOB,
        "Fine detail is lost, and accuracy with it.",
        _everywhere("resize = torchvision.transforms.v2.Resize({image})"),
        _smaller_images,
    ),
    Change(
        "Cut sequences to {sequence} tokens",
        Harm.JOB,
        "The model doesn't see the rest of a longer text.",
        _everywhere("tokenizer(texts, truncation=True, max_length={sequence})"),
        _halvings("sequence", lambda job: True, least=64),
    ),
    Change(
        "Limit the context to {context} tokens",
        Harm.JOB,
        "The model forgets what came before.",
        _everywhere("max_length = {context}"),
        _halvings("context", lambda job: True, least=256),
    ),
)
