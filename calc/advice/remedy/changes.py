"""The changes that can save memory, mildest first. Which of them do, and how much, is left to the simulation."""

from dataclasses import replace

from calc.advice.remedy import options
from calc.advice.remedy.change import NO_COST, Change, Harm
from calc.advice.searches.cards import has_bf16
from calc.engine.result import Estimate
from calc.network.model import Model


def changes_for(model: Model, now: Estimate) -> list[tuple[Change, str]]:
    """Each change that the job's program has, with its line of code."""
    program = now.scenario.loop or options.framework(now)
    program = "transformers" if program == "pytorch" and model.from_config else program
    return [(_worded_for(change, now), change.code[program]) for change in CHANGES if program in change.code]


def _worded_for(change: Change, now: Estimate) -> Change:
    budget = now.scenario.budget
    if now.server and now.card and budget and budget < now.card.usable_bytes:
        return replace(change, title=change.title.replace("of the card", "of the budget"))
    if _ON_BATCHNORM not in change.cost or not now.scenario.training:
        return change
    # An export may have folded BatchNorm into a convolution.
    if any(row.kind.startswith(("BatchNorm", "Conv")) for row in now.activations):
        return change
    return replace(change, cost=change.cost.replace(_ON_BATCHNORM, ""))


def _in_pytorch(code: str, *, transformers: str = "", trainer: str = "") -> dict[str, str]:
    """For a graph or a module; for a language model, if that differs; and under Trainer, if that differs again."""
    return {"pytorch": code, "transformers": transformers or code, "trainer": trainer or transformers or code}


def _everywhere(code: str) -> dict[str, str]:
    return _in_pytorch(code) | dict.fromkeys(("onnxruntime", "tensorflow"), code)


_ADAM = (None, "adam", "adamw", "adamw-fused")
_ON_BATCHNORM = ", but any BatchNorm sees the smaller batch"
_ARGUMENTS = "{training_arguments}"
_OPTIMIZER = _in_pytorch("{new_optimizer}", trainer=_ARGUMENTS)
_LOADING = _in_pytorch("{from_pretrained}", transformers="{causal_lm}")
_SERVE = {"vllm": "{vllm_serve}"}
_FULLY_SHARD = _in_pytorch(
    "from torch.distributed.fsdp import fully_shard\nfor part in (*blocks, model):\n    fully_shard(part)",
    trainer=_ARGUMENTS,
)

CHANGES = (
    Change(
        "Turn gradients off",
        Harm.NONE,
        NO_COST,
        _in_pytorch("{inference_pass}"),
        options.when(lambda job: job.forget_no_grad, forget_no_grad=False),
    ),
    Change(
        "Keep only the last position's logits",
        Harm.NONE,
        "It is faster too, and all that the next token needs; scoring a text needs every position's.",
        _in_pytorch("{inference_pass}"),
        options.last_logits,
    ),
    Change(
        "Give vLLM {memory_fraction:.0%} of the card",
        Harm.SPEED,
        "What is left must hold CUDA graphs and any other program.",
        _SERVE,
        options.fractions,
    ),
    Change(
        "Validate at batch {validation_batch}",
        Harm.SPEED,
        "Validation may take a little longer.",
        _in_pytorch(
            "validation_loader = torch.utils.data.DataLoader(validation_set, batch_size={validation_batch})",
            trainer=_ARGUMENTS,
        ),
        options.halvings("validation_batch", lambda job: True),
        timed=False,
    ),
    Change(
        "Use fused attention",
        Harm.SPEED,
        "Fused attention's weights can't be read out.",
        {"pytorch": "torch.nn.functional.scaled_dot_product_attention(query, key, value)"},
        options.when(lambda job: job.attention != "fused", attention="fused"),
    ),
    Change(
        "Leave the choice of attention to transformers",
        Harm.SPEED,
        "It takes the fused kernel where it can, whose weights can't be read out.",
        dict.fromkeys(("transformers", "trainer"), "{causal_lm}"),
        options.when(lambda job: job.attention == "eager", attention=None),
    ),
    Change(
        "Use expandable segments",
        Harm.SPEED,
        "Expandable segments need Linux, and must be set before CUDA starts.",
        _in_pytorch('import os\nos.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'),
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
        _OPTIMIZER,
        options.when(lambda job: job.training and job.optimizer == "adamw", optimizer="adamw-fused"),
    ),
    Change(
        "Use DDP instead of DataParallel",
        Harm.SPEED,
        "With DDP the program must be started with torchrun.",
        _in_pytorch("model = torch.nn.parallel.DistributedDataParallel(model)"),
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
        "Mixed precision rounds differently; in fp16 it needs torch.amp.GradScaler.",
        {
            **_in_pytorch("{training_pass}", trainer=_ARGUMENTS),
            "tensorflow": 'import keras\nkeras.mixed_precision.set_global_policy("mixed_{dtype}")',
        },
        options.mixed_precision,
    ),
    Change(
        "Accumulate {accumulate} steps of batch {batch}",
        Harm.SPEED,
        f"Accumulating keeps the effective batch{_ON_BATCHNORM}.",
        {
            **_in_pytorch("{training_pass}", trainer=_ARGUMENTS),
            "tensorflow": "import keras\n"
            "optimizer = keras.optimizers.AdamW(gradient_accumulation_steps={accumulate})  # batch_size={batch}",
        },
        options.micro_batches,
    ),
    Change(
        "Checkpoint each block",
        Harm.SPEED,
        "Checkpointing runs each block's forward pass twice.",
        _in_pytorch(
            "from torch.utils.checkpoint import checkpoint\nx = checkpoint(block, x, use_reentrant=False)",
            transformers="model.gradient_checkpointing_enable()",
            trainer=_ARGUMENTS,
        ),
        options.when(lambda job: job.training and not job.checkpointing, checkpointing="blocks"),
    ),
    Change(
        "Keep the EMA copy on the CPU",
        Harm.SPEED,
        "Each update of the average copies the weights to the host.",
        _in_pytorch('ema = torch.optim.swa_utils.AveragedModel(model, device="cpu")'),
        options.when(lambda job: job.ema, ema=False),
        timed=False,
    ),
    Change(
        "Shard the optimizer's state (ZeRO 1)",
        Harm.SPEED,
        "ZeRO gives the same results, with more traffic between the GPUs.",
        _in_pytorch("{new_optimizer}"),
        options.when(lambda job: job.strategy == "ddp" and not job.loop, strategy="zero1"),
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
        "Half precision rounds differently: check the outputs.",
        {
            **_in_pytorch("model.to(torch.{dtype})  # and the inputs", transformers="{causal_lm}"),
            "onnxruntime": "from onnxruntime.transformers.float16 import convert_float_to_float16\n"
            "model = convert_float_to_float16(model)",
            "tensorflow": 'import keras\nkeras.config.set_dtype_policy("{dtype}")',
        },
        lambda now: options.half_weights(now, training=False),
    ),
    Change(
        "Load the weights in fp16",
        Harm.SPEED,
        "This card only emulates bf16. fp16 is far faster, but overflows in some models: check the outputs.",
        dict.fromkeys(("transformers", "trainer"), "{causal_lm}"),
        options.fp16_for_bf16,
    ),
    Change(
        "Drop the KV cache",
        Harm.SPEED,
        "A single pass needs no cache, but generating text without one is far slower.",
        _in_pytorch("{inference_pass}"),
        options.no_cache,
        timed=False,
    ),
    Change(
        "Use 8-bit Adam",
        Harm.RESULTS,
        "8-bit Adam needs bitsandbytes, and its rounded state can change the results a little.",
        _OPTIMIZER,
        options.when(lambda job: job.training and job.optimizer in _ADAM, optimizer="adam-8bit"),
    ),
    Change(
        "Train with bf16 weights",
        Harm.RESULTS,
        "bf16 weights lose small updates to rounding, which can cost accuracy.",
        _in_pytorch("model.to(torch.bfloat16)  # and the inputs", transformers="{causal_lm}"),
        lambda now: options.half_weights(now, training=True),
    ),
    Change(
        "Use Adafactor",
        Harm.RESULTS,
        "Adafactor converges differently, so the learning rate has to be tuned again.",
        _OPTIMIZER,
        options.when(lambda job: job.training and job.optimizer in (*_ADAM, "adam-8bit"), optimizer="adafactor"),
    ),
    Change(
        "Quantise the weights to int8",
        Harm.RESULTS,
        "int8 needs bitsandbytes, and costs a little accuracy. No measurement backs the saving.",
        _LOADING,
        options.when(lambda job: not job.training and not job.quantize, quantize="int8"),
    ),
    Change(
        "Quantise the weights to int4",
        Harm.RESULTS,
        "int4 needs bitsandbytes, and costs accuracy, in small models most.",
        _LOADING,
        options.when(lambda job: not job.training and job.quantize in (None, "int8"), quantize="int4"),
    ),
    Change(
        "Quantise the frozen weights to 4 bits (QLoRA)",
        Harm.RESULTS,
        "It needs bitsandbytes, and costs a little accuracy.",
        _LOADING,
        options.when(lambda job: job.lora and job.quantize != "int4-double", quantize="int4-double"),
    ),
    Change(
        "Keep the KV cache in fp8",
        Harm.RESULTS,
        "The cache holds twice the tokens, at a little accuracy.",
        _SERVE,
        options.when(lambda job: not job.kv_precision, kv_precision="fp8"),
    ),
    Change(
        "Quantise the weights to fp8",
        Harm.RESULTS,
        "fp8 costs a little accuracy, and needs a card of compute capability 8 or later.",
        _SERVE,
        lambda now: [{"quantize": "fp8"}] if not now.scenario.quantize and has_bf16(now.card) else [],
    ),
    Change(
        "Serve a 4-bit checkpoint (GPTQ or AWQ)",
        Harm.RESULTS,
        "4 bits cost accuracy, in small models most, and somebody must have published such a checkpoint.",
        _SERVE,
        options.when(lambda job: job.quantize in (None, "int8", "fp8"), quantize="gptq-int4"),
    ),
    Change(
        "Serve on {gpus} GPUs",
        Harm.HARDWARE,
        "Tensor parallelism takes {gpus} such cards in one machine, with fast links.",
        _SERVE,
        options.more_gpus(None, training=False),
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
        _LOADING,
        options.more_gpus("split", training=False),
    ),
    Change(
        "Train LoRA adapters of rank {lora}",
        Harm.JOB,
        "LoRA is for fine-tuning only: the weights stay as they are, and it may learn less.",
        _in_pytorch("{adapters}", transformers="{causal_lm}"),
        options.when(lambda job: job.training and not job.lora and not job.freeze, lora=16),
    ),
    Change(
        "Train LoRA adapters of rank {lora} on 4-bit weights (QLoRA)",
        Harm.JOB,
        "QLoRA is for fine-tuning only. It needs bitsandbytes, and may learn less.",
        dict.fromkeys(("transformers", "trainer"), "{causal_lm}"),
        options.when(lambda job: job.training and not job.lora and not job.freeze, lora=16, quantize="int4-double"),
    ),
    Change(
        "Freeze the layers up to {freeze}",
        Harm.JOB,
        "Freezing is for fine-tuning only: the early layers stop learning.",
        _in_pytorch("early_layers.requires_grad_(False)"),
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
        "Crop the volumes to {image[0]}×{image[1]}×{image[2]}",
        Harm.JOB,
        "The model sees less of each volume or clip at once.",
        _everywhere("# With the channels first:\ninputs = inputs[(..., *map(slice, {image}))]"),
        options.smaller_volumes,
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
        _everywhere("max_length = {context}") | _SERVE,
        options.halvings("context", lambda job: True, least=256),
    ),
)
