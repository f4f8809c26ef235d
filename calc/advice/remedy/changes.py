"""The changes that can save memory, mildest first. Which of them do, and how much, is left to the simulation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from calc.advice.remedy import options, snippets
from calc.advice.remedy.options import Settings
from calc.result import Estimate
from calc.scenario import Scenario


class Harm(IntEnum):
    SPEED = 0  # at most: the results are the same but for rounding
    RESULTS = 1
    HARDWARE = 2
    JOB = 3  # it is a different job afterwards


@dataclass(frozen=True)
class Change:
    """The texts go through `filled`. The code imports what it uses, `torch` aside, and a test runs every line."""

    title: str
    harm: Harm
    cost: str
    code: Mapping[str, str]  # by framework; the change is offered only for those
    options: Callable[[Estimate], Sequence[Settings]]  # how far it can be taken, gentlest first; none if it can't


def changes_for(now: Estimate) -> list[tuple[Change, str]]:
    """Each change that the job's framework has, with its line of code."""
    framework = options.framework(now)
    return [(change, change.code[framework]) for change in CHANGES if framework in change.code]


def filled(text: str, job: Scenario) -> str:
    """With the changed scenario's fields, its type as PyTorch names it, and the snippets that changes share."""
    shared = {each.__name__: each(job) for each in _SNIPPETS if f"{{{each.__name__}}}" in text}
    return text.format(**vars(job), **shared, dtype=job.float_type.name if job.float_type else None)


def combined_code(pieces: Iterable[str], job: Scenario) -> str:
    """Changes that rewrite the same statement share its snippet, which is printed once."""
    return "\n".join(filled(piece, job) for piece in dict.fromkeys(pieces))


def _everywhere(code: str) -> dict[str, str]:
    return dict.fromkeys(("pytorch", "onnxruntime", "tensorflow"), code)


NO_COST = "It costs nothing, and is faster too."

_SNIPPETS = (snippets.training_pass, snippets.inference_pass, snippets.new_optimizer, snippets.from_pretrained)
_UNMEASURED = "No measurement backs the saving."
_ADAM = (None, "adam", "adamw", "adamw-fused")
_FULLY_SHARD = {
    "pytorch": "from torch.distributed.fsdp import fully_shard\nfor part in (*blocks, model):\n    fully_shard(part)"
}

CHANGES = (
    Change(
        "Turn gradients off",
        Harm.SPEED,
        NO_COST,
        {"pytorch": "{inference_pass}"},
        options.when(lambda job: job.forget_no_grad, forget_no_grad=False),
    ),
    Change(
        "Validate at batch {validation_batch}",
        Harm.SPEED,
        "Validation may take a little longer.",
        {"pytorch": "validation_loader = torch.utils.data.DataLoader(validation_set, batch_size={validation_batch})"},
        options.halvings("validation_batch", lambda job: True),
    ),
    Change(
        "Use fused attention",
        Harm.SPEED,
        "Fused attention is usually faster, but its weights can't be read out.",
        {"pytorch": "torch.nn.functional.scaled_dot_product_attention(query, key, value)"},
        options.when(lambda job: job.attention != "fused", attention="fused"),
    ),
    Change(
        "Use expandable segments",
        Harm.SPEED,
        "Expandable segments cost nothing as a rule, but need Linux and must be set before CUDA starts.",
        {"pytorch": 'import os\nos.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'},
        options.when(lambda job: job.allocator == "pytorch", allocator="pytorch-expandable"),
    ),
    Change(
        "Grow the arena by only what is asked",
        Harm.SPEED,
        "The first runs are slower, and inputs of many shapes can fragment the arena.",
        {
            "onnxruntime": "from onnxruntime import InferenceSession\n"
            'options = {{"arena_extend_strategy": "kSameAsRequested"}}\n'
            'session = InferenceSession(path, providers=[("CUDAExecutionProvider", options)])'
        },
        options.when(lambda job: job.allocator == "onnxruntime", allocator="onnxruntime-exact"),
    ),
    Change(
        "Use fused AdamW",
        Harm.SPEED,
        NO_COST,
        {"pytorch": "{new_optimizer}"},
        options.when(lambda job: job.training and job.optimizer == "adamw", optimizer="adamw-fused"),
    ),
    Change(
        "Use DDP instead of DataParallel",
        Harm.SPEED,
        "DDP is faster, but the program must be started with torchrun.",
        {"pytorch": "model = torch.nn.parallel.DistributedDataParallel(model)"},
        options.when(lambda job: job.training and job.strategy == "data-parallel", strategy="ddp"),
    ),
    Change(
        "Run at batch {batch}",
        Harm.SPEED,
        "Smaller batches give the same results, but use the GPU less well.",
        _everywhere("batch_size = {batch}"),
        options.halvings("batch", lambda job: not job.training),
    ),
    Change(
        "Use mixed precision ({precision})",
        Harm.SPEED,
        "Mixed precision is usually faster and rounds differently; in fp16 it needs torch.amp.GradScaler.",
        {
            "pytorch": "{training_pass}",
            "tensorflow": 'import keras\nkeras.mixed_precision.set_global_policy("mixed_{dtype}")',
        },
        options.mixed_precision,
    ),
    Change(
        "Accumulate {accumulate} steps of batch {batch}",
        Harm.SPEED,
        "Accumulating keeps the effective batch and is a little slower; any BatchNorm sees the smaller batch.",
        {
            "pytorch": "{training_pass}",
            "tensorflow": "import keras\n"
            "optimizer = keras.optimizers.AdamW(gradient_accumulation_steps={accumulate})  # batch_size={batch}",
        },
        options.micro_batches,
    ),
    Change(
        "Checkpoint each block",
        Harm.SPEED,
        "Checkpointing runs the forward pass twice, so a step takes about a third longer.",
        {"pytorch": "from torch.utils.checkpoint import checkpoint\nx = checkpoint(block, x, use_reentrant=False)"},
        options.when(lambda job: job.training and not job.checkpointing, checkpointing="blocks"),
    ),
    Change(
        "Keep the EMA copy on the CPU",
        Harm.SPEED,
        "Each update of the average copies the weights to the host.",
        {"pytorch": 'ema = torch.optim.swa_utils.AveragedModel(model, device="cpu")'},
        options.when(lambda job: job.ema, ema=False),
    ),
    Change(
        "Shard the optimizer's state (ZeRO 1)",
        Harm.SPEED,
        "ZeRO gives the same results, with more traffic between the GPUs.",
        {"pytorch": "{new_optimizer}"},
        options.when(lambda job: job.strategy == "ddp", strategy="zero1"),
    ),
    Change(
        "Shard the model (FSDP)",
        Harm.SPEED,
        "FSDP gives the same results, but gathers each block's weights, which needs fast links.",
        _FULLY_SHARD,
        options.when(lambda job: job.training and job.strategy not in (None, "fsdp", "split"), strategy="fsdp"),
    ),
    Change(
        "Convert the weights to {precision}",
        Harm.SPEED,
        "Half precision is usually faster and rounds differently: check the outputs.",
        {
            "pytorch": "model.to(torch.{dtype})  # and the inputs",
            "onnxruntime": "from onnxruntime.transformers.float16 import convert_float_to_float16\n"
            "model = convert_float_to_float16(model)",
            "tensorflow": 'import keras\nkeras.config.set_dtype_policy("{dtype}")',
        },
        lambda now: options.half_weights(now, training=False),
    ),
    Change(
        "Drop the KV cache",
        Harm.SPEED,
        "A single pass needs no cache, but generating text without one is far slower.",
        {"pytorch": "{inference_pass}"},
        options.no_cache,
    ),
    Change(
        "Use 8-bit Adam",
        Harm.RESULTS,
        f"8-bit Adam needs bitsandbytes, and its rounded state can change the results a little. {_UNMEASURED}",
        {"pytorch": "{new_optimizer}"},
        options.when(lambda job: job.training and job.optimizer in _ADAM, optimizer="adam-8bit"),
    ),
    Change(
        "Train with bf16 weights",
        Harm.RESULTS,
        "bf16 weights lose small updates to rounding, which can cost accuracy.",
        {"pytorch": "model.to(torch.bfloat16)  # and the inputs"},
        lambda now: options.half_weights(now, training=True),
    ),
    Change(
        "Use Adafactor",
        Harm.RESULTS,
        "Adafactor converges differently, so the learning rate has to be tuned again.",
        {"pytorch": "{new_optimizer}"},
        options.when(lambda job: job.training and job.optimizer in (*_ADAM, "adam-8bit"), optimizer="adafactor"),
    ),
    Change(
        "Quantise the weights to int8",
        Harm.RESULTS,
        f"int8 needs bitsandbytes, and costs a little accuracy. {_UNMEASURED}",
        {"pytorch": "{from_pretrained}"},
        options.when(lambda job: not job.training and not job.quantize, quantize="int8"),
    ),
    Change(
        "Quantise the weights to int4",
        Harm.RESULTS,
        f"int4 needs bitsandbytes, and costs accuracy, in small models most. {_UNMEASURED}",
        {"pytorch": "{from_pretrained}"},
        options.when(lambda job: not job.training and job.quantize != "int4", quantize="int4"),
    ),
    Change(
        "Shard the model over {gpus} GPUs (FSDP)",
        Harm.HARDWARE,
        "It takes {gpus} such cards, each with a batch of its own, so the effective batch grows.",
        _FULLY_SHARD,
        options.more_gpus("fsdp", training=True),
    ),
    Change(
        "Split the layers over {gpus} GPUs",
        Harm.HARDWARE,
        "It takes {gpus} such cards, and only one of them works at a time.",
        {"pytorch": "{from_pretrained}"},
        options.more_gpus("split", training=False),
    ),
    Change(
        "Train LoRA adapters of rank {lora}",
        Harm.JOB,
        "LoRA is for fine-tuning only: the weights stay as they are, and it may learn less.",
        {
            "pytorch": "from peft import LoraConfig, get_peft_model\n"
            'config = LoraConfig(r={lora}, target_modules="all-linear")\n'
            "model = get_peft_model(model, config)"
        },
        options.when(lambda job: job.training and not job.lora and not job.freeze, lora=16),
    ),
    Change(
        "Freeze the layers up to {freeze}",
        Harm.JOB,
        "Freezing is for fine-tuning only: the early layers stop learning.",
        {"pytorch": "early_layers.requires_grad_(False)"},
        options.frozen_parts,
    ),
    Change(
        "Shrink the images to {image[0]}×{image[1]}",
        Harm.JOB,
        "Smaller images lose fine detail, and accuracy with it.",
        {
            **_everywhere("from torchvision.transforms import v2\nresize = v2.Resize({image})"),
            "tensorflow": "import keras\nresize = keras.layers.Resizing({image[0]}, {image[1]})",
        },
        options.smaller_images,
    ),
    Change(
        "Cut sequences to {sequence} tokens",
        Harm.JOB,
        "The model doesn't see the rest of a longer text.",
        _everywhere("inputs = tokenizer(texts, truncation=True, max_length={sequence})"),
        options.halvings("sequence", lambda job: True, least=64),
    ),
    Change(
        "Limit the context to {context} tokens",
        Harm.JOB,
        "The model forgets what came before.",
        _everywhere("max_length = {context}"),
        options.halvings("context", lambda job: True, least=256),
    ),
)
