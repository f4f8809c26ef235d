"""The changes that can save memory, mildest first. Which of them do, and how much, is left to the simulation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from calc.advice import extents
from calc.advice.extents import Settings
from calc.result import Estimate


class Harm(IntEnum):
    SPEED = 0  # at most: the results are the same but for rounding
    RESULTS = 1
    HARDWARE = 2
    JOB = 3  # it is a different job afterwards


@dataclass(frozen=True)
class Change:
    """The texts are formatted with the changed scenario's fields, and with `dtype` and `device`."""

    title: str
    harm: Harm
    cost: str
    code: Mapping[str, str]  # by framework; the change is offered only for those
    options: Callable[[Estimate], Sequence[Settings]]  # how far it can be taken, gentlest first; none if it can't


def changes_for(now: Estimate) -> list[tuple[Change, str]]:
    """Each change that the job's framework has, with its line of code."""
    framework = extents.framework(now)
    return [(change, change.code[framework]) for change in CHANGES if framework in change.code]


def _everywhere(code: str) -> dict[str, str]:
    return dict.fromkeys(("pytorch", "onnxruntime", "tensorflow"), code)


_ADAM = (None, "adam", "adamw", "adamw-fused")
_FULLY_SHARD = {"pytorch": "for part in (*blocks, model):\n    torch.distributed.fsdp.fully_shard(part)"}

CHANGES = (
    Change(
        "Turn gradients off",
        Harm.SPEED,
        "It costs nothing, and is faster too.",
        {"pytorch": "with torch.no_grad():\n    output = model(inputs)"},
        extents.when(lambda job: job.forget_no_grad, forget_no_grad=False),
    ),
    Change(
        "Validate at batch {validation_batch}",
        Harm.SPEED,
        "Validation may take a little longer.",
        {"pytorch": "validation_loader = DataLoader(validation_set, batch_size={validation_batch})"},
        extents.halvings("validation_batch", lambda job: True),
    ),
    Change(
        "Use fused attention",
        Harm.SPEED,
        "Fused attention is usually faster, but its weights can't be read out.",
        {"pytorch": "torch.nn.functional.scaled_dot_product_attention(query, key, value)"},
        extents.when(lambda job: job.attention != "fused", attention="fused"),
    ),
    Change(
        "Use expandable segments",
        Harm.SPEED,
        "Expandable segments cost nothing as a rule, but need Linux and must be set before CUDA starts.",
        {"pytorch": 'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'},
        extents.when(lambda job: job.allocator == "pytorch", allocator="pytorch-expandable"),
    ),
    Change(
        "Grow the arena by only what is asked",
        Harm.SPEED,
        "The first runs are slower, and inputs of many shapes can fragment the arena.",
        {
            "onnxruntime": 'options = {{"arena_extend_strategy": "kSameAsRequested"}}\n'
            'InferenceSession(path, providers=[("CUDAExecutionProvider", options)])'
        },
        extents.when(lambda job: job.allocator == "onnxruntime", allocator="onnxruntime-exact"),
    ),
    Change(
        "Use fused AdamW",
        Harm.SPEED,
        "It costs nothing, and is faster too.",
        {"pytorch": "optimizer = torch.optim.AdamW(model.parameters(), fused=True)"},
        extents.when(lambda job: job.training and job.optimizer == "adamw", optimizer="adamw-fused"),
    ),
    Change(
        "Use DDP instead of DataParallel",
        Harm.SPEED,
        "DDP is faster, but the program must be started with torchrun.",
        {"pytorch": "model = torch.nn.parallel.DistributedDataParallel(model)"},
        extents.when(lambda job: job.training and job.strategy == "data-parallel", strategy="ddp"),
    ),
    Change(
        "Run at batch {batch}",
        Harm.SPEED,
        "Smaller batches give the same results, but use the GPU less well.",
        _everywhere("batch_size = {batch}"),
        extents.halvings("batch", lambda job: not job.training),
    ),
    Change(
        "Use mixed precision ({precision})",
        Harm.SPEED,
        "Mixed precision is usually faster and rounds differently; in fp16 it needs torch.amp.GradScaler.",
        {
            "pytorch": 'with torch.autocast("{device}", torch.{dtype}):\n    loss = criterion(model(inputs), targets)',
            "tensorflow": 'keras.mixed_precision.set_global_policy("mixed_{dtype}")',
        },
        extents.mixed_precision,
    ),
    Change(
        "Accumulate {accumulate} steps of batch {batch}",
        Harm.SPEED,
        "Accumulating keeps the effective batch and is a little slower; any BatchNorm sees the smaller batch.",
        {
            "pytorch": "for x, y in zip(inputs.split({batch}), targets.split({batch})):\n"
            "    (criterion(model(x), y) / {accumulate}).backward()",
            "tensorflow": "keras.optimizers.AdamW(gradient_accumulation_steps={accumulate})  # batch_size={batch}",
        },
        extents.micro_batches,
    ),
    Change(
        "Checkpoint each block",
        Harm.SPEED,
        "Checkpointing runs the forward pass twice, so a step takes about a third longer.",
        {"pytorch": "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"},
        extents.when(lambda job: job.training and not job.checkpointing, checkpointing="blocks"),
    ),
    Change(
        "Keep the EMA copy on the CPU",
        Harm.SPEED,
        "Each update of the average copies the weights to the host.",
        {"pytorch": 'ema = torch.optim.swa_utils.AveragedModel(model, device="cpu")'},
        extents.when(lambda job: job.ema, ema=False),
    ),
    Change(
        "Shard the optimizer's state (ZeRO 1)",
        Harm.SPEED,
        "ZeRO gives the same results, with more traffic between the GPUs.",
        {"pytorch": "optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)"},
        extents.when(lambda job: job.strategy == "ddp", strategy="zero1"),
    ),
    Change(
        "Shard the model (FSDP)",
        Harm.SPEED,
        "FSDP gives the same results, but gathers each block's weights, which needs fast links.",
        _FULLY_SHARD,
        extents.when(lambda job: job.training and job.strategy not in (None, "fsdp", "split"), strategy="fsdp"),
    ),
    Change(
        "Convert the weights to {precision}",
        Harm.SPEED,
        "Half precision is usually faster and rounds differently: check the outputs.",
        {
            "pytorch": "model.to(torch.{dtype})  # and the inputs",
            "onnxruntime": "model = onnxruntime.transformers.float16.convert_float_to_float16(model)",
            "tensorflow": 'keras.config.set_dtype_policy("{dtype}")',
        },
        lambda now: extents.half_weights(now, training=False),
    ),
    Change(
        "Drop the KV cache",
        Harm.SPEED,
        "A single pass needs no cache, but generating text without one is far slower.",
        {"pytorch": "output = model(inputs, use_cache=False)"},
        extents.when(lambda job: job.kv_cache, kv_cache=False),
    ),
    Change(
        "Use 8-bit Adam",
        Harm.RESULTS,
        "8-bit Adam needs bitsandbytes, and its rounded state can change the results a little.",
        {"pytorch": "optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())"},
        extents.when(lambda job: job.training and job.optimizer in _ADAM, optimizer="adam-8bit"),
    ),
    Change(
        "Train with bf16 weights",
        Harm.RESULTS,
        "bf16 weights lose small updates to rounding, which can cost accuracy.",
        {"pytorch": "model.to(torch.bfloat16)  # and the inputs"},
        lambda now: extents.half_weights(now, training=True),
    ),
    Change(
        "Use Adafactor",
        Harm.RESULTS,
        "Adafactor converges differently, so the learning rate has to be tuned again.",
        {"pytorch": "optimizer = torch.optim.Adafactor(model.parameters())"},
        extents.when(lambda job: job.training and job.optimizer in (*_ADAM, "adam-8bit"), optimizer="adafactor"),
    ),
    Change(
        "Quantise the weights to int8",
        Harm.RESULTS,
        "int8 needs torchao, and costs a little accuracy.",
        {"pytorch": "torchao.quantization.quantize_(model, Int8WeightOnlyConfig())"},
        extents.when(lambda job: not job.training and not job.quantize, quantize="int8"),
    ),
    Change(
        "Quantise the weights to int4",
        Harm.RESULTS,
        "int4 needs torchao, and costs accuracy, in small models most.",
        {"pytorch": "torchao.quantization.quantize_(model, Int4WeightOnlyConfig())"},
        extents.when(lambda job: not job.training and job.quantize != "int4", quantize="int4"),
    ),
    Change(
        "Shard the model over {gpus} GPUs (FSDP)",
        Harm.HARDWARE,
        "It takes {gpus} such cards, each with a batch of its own, so the effective batch grows.",
        _FULLY_SHARD,
        extents.more_gpus("fsdp", training=True),
    ),
    Change(
        "Split the layers over {gpus} GPUs",
        Harm.HARDWARE,
        "It takes {gpus} such cards, and only one of them works at a time.",
        {"pytorch": 'AutoModel.from_pretrained(name, device_map="balanced")  # transformers'},
        extents.more_gpus("split", training=False),
    ),
    Change(
        "Train LoRA adapters of rank {lora}",
        Harm.JOB,
        "LoRA is for fine-tuning only: the weights stay as they are, and it may learn less.",
        {
            "pytorch": 'config = peft.LoraConfig(r={lora}, target_modules="all-linear")\n'
            "model = peft.get_peft_model(model, config)"
        },
        extents.when(lambda job: job.training and not job.lora and not job.freeze, lora=16),
    ),
    Change(
        "Freeze the layers up to {freeze}",
        Harm.JOB,
        "Freezing is for fine-tuning only: the early layers stop learning.",
        {"pytorch": "early_layers.requires_grad_(False)"},
        extents.frozen_parts,
    ),
    Change(
        "Shrink the images to {image[0]}×{image[1]}",
        Harm.JOB,
        "Smaller images lose fine detail, and accuracy with it.",
        _everywhere("resize = torchvision.transforms.v2.Resize({image})"),
        extents.smaller_images,
    ),
    Change(
        "Cut sequences to {sequence} tokens",
        Harm.JOB,
        "The model doesn't see the rest of a longer text.",
        _everywhere("tokenizer(texts, truncation=True, max_length={sequence})"),
        extents.halvings("sequence", lambda job: True, least=64),
    ),
    Change(
        "Limit the context to {context} tokens",
        Harm.JOB,
        "The model forgets what came before.",
        _everywhere("max_length = {context}"),
        extents.halvings("context", lambda job: True, least=256),
    ),
)
