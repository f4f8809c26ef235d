"""The changes that can save memory in PyTorch, mildest first."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from calc.core.dtypes import BFLOAT16
from calc.engine.result import Estimate
from calc.network.model import Model
from calc.runtimes import common_changes as common
from calc.runtimes.change import Change, Harm, Section, Settings, Snippet, when
from calc.runtimes.pytorch import language_model, snippets, switches
from calc.runtimes.pytorch.language_model import (
    ARGUMENTS,
    CHECKPOINTING,
    EXPANDABLE,
    INFERENCE_PASS,
    OPTIMIZER,
    TRAINING_PASS,
)
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel

_ADAM = (None, "adam", "adamw", "adamw-fused")


class _Script(NamedTuple):
    """The kind of program that the lines are pasted into."""

    model: Model
    trainer: bool

    @property
    def language_model(self) -> bool:
        return self.model.from_config

    def loading(self, otherwise: Snippet = Snippet(snippets.from_pretrained, Section.LOADING)) -> Snippet:  # noqa: B008
        return language_model.loading(self.model) if isinstance(self.model, LanguageModel) else otherwise

    def training(self, otherwise: Snippet) -> Snippet:
        return ARGUMENTS if self.trainer else otherwise

    @property
    def training_pass(self) -> Snippet:
        return self.training(TRAINING_PASS if self.language_model else Snippet(snippets.training_pass, Section.LOOP))

    @property
    def inference_pass(self) -> Snippet:
        return INFERENCE_PASS if self.language_model else Snippet(snippets.inference_pass, Section.LOOP)

    @property
    def optimizer(self) -> Snippet:
        return self.training(OPTIMIZER)


def changes(now: Estimate, model: Model) -> Iterator[Change]:
    script = _Script(model, now.scenario.with_trainer)
    for group in (_harmless, _to_speed, _to_results, _to_hardware, _to_the_job):
        yield from group(now, script)


def _harmless(now: Estimate, script: _Script) -> Iterator[Change]:
    job = now.scenario
    yield Change(
        "Turn gradients off", Harm.NONE, None, script.inference_pass, when(job.forget_no_grad, forget_no_grad=False)
    )
    yield Change(
        "Keep only the last position's logits",
        Harm.NONE,
        "It is faster too, and all that the next token needs; scoring a text needs every position's.",
        script.inference_pass,
        when(_is_decoder(now) and not (job.last_logits or job.generate), last_logits=True),
    )


def _to_speed(now: Estimate, script: _Script) -> Iterator[Change]:
    job, training_pass = now.scenario, script.training_pass
    loader = "validation_loader = torch.utils.data.DataLoader(validation_set, batch_size={validation_batch})"
    yield Change(
        "Validate at batch {validation_batch}",
        Harm.SPEED,
        "Validation may take a little longer.",
        script.training(Snippet(loader)),
        common.halvings(job, "validation_batch"),
        timed=False,
    )
    if script.language_model:
        yield Change(
            "Leave the choice of attention to transformers",
            Harm.SPEED,
            "It takes the fused kernel where it can, whose weights can't be read out.",
            script.loading(),
            when(job.attention == "eager", attention=None),
        )
    else:
        yield Change(
            "Use fused attention",
            Harm.SPEED,
            "Fused attention's weights can't be read out.",
            Snippet("torch.nn.functional.scaled_dot_product_attention(query, key, value)"),
            when(job.attention != "fused", attention="fused"),
        )
    yield expandable_segments(job)
    fusing = when(job.training and job.optimizer == "adamw", optimizer="adamw-fused")
    yield Change("Use fused AdamW", Harm.SPEED, None, script.optimizer, fusing)
    yield Change(
        "Use DDP instead of DataParallel",
        Harm.SPEED,
        "With DDP the program must be started with torchrun.",
        language_model.DDP,
        when(job.training and job.strategy == "data-parallel", strategy="ddp"),
    )
    yield common.smaller_batch(job)
    yield common.mixed_precision(now, training_pass)
    yield common.accumulation(now, training_pass)
    checkpoint = "from torch.utils.checkpoint import checkpoint\nx = checkpoint(block, x, use_reentrant=False)"
    yield Change(
        "Checkpoint each block",
        Harm.SPEED,
        "Checkpointing runs each block's forward pass twice.",
        script.training(CHECKPOINTING if script.language_model else Snippet(checkpoint)),
        when(job.training and not job.checkpoints, checkpointing="blocks"),
    )
    yield switches.compiling(now)
    if job.loop == "trainer" and script.language_model:
        yield Change(
            "Train with TRL's SFTTrainer",
            Harm.SPEED,
            "Its loss never holds all the logits, and it checkpoints each block.",
            ARGUMENTS,
            when(not job.task, loop="sft", **_in_half(now, always=True)),
        )
    yield Change(
        "Keep the EMA copy on the CPU",
        Harm.SPEED,
        "Each update of the average copies the weights to the host.",
        Snippet('ema = torch.optim.swa_utils.AveragedModel(model, device="cpu")'),
        when(job.ema, ema=False),
        timed=False,
    )
    yield Change(
        "Shard the optimizer's state (ZeRO 1)",
        Harm.SPEED,
        "ZeRO gives the same results, with more traffic between the GPUs.",
        OPTIMIZER,
        when(job.strategy == "ddp" and not job.loop, strategy="zero1"),
    )
    yield Change(
        "Shard the model (FSDP)",
        Harm.SPEED,
        "FSDP gives the same results, but gathers each block's weights, which needs fast links.",
        script.training(language_model.FULLY_SHARD),
        when(job.training and job.strategy not in (None, "fsdp", "split"), strategy="fsdp"),
    )
    converting = script.loading(Snippet("model.to(torch.{dtype})  # and the inputs"))
    yield common.half_weights(now, converting, common.half_type(now))
    if script.language_model:
        yield Change(
            "Load the weights in fp16",
            Harm.SPEED,
            "This card only emulates bf16. fp16 is far faster, but overflows in some models: check the outputs.",
            script.loading(),
            when(_emulates_bf16(now) and (job.lora or not job.training), precision="fp16"),  # fp16 doesn't train
        )
    yield Change(
        "Drop the KV cache",
        Harm.SPEED,
        "A single pass needs no cache, but generating text without one is far slower.",
        script.inference_pass,
        when(_is_decoder(now) and job.kv_cache is not False, kv_cache=False),
        timed=False,
    )


def _to_results(now: Estimate, script: _Script) -> Iterator[Change]:
    job = now.scenario
    yield Change(
        "Use 8-bit Adam",
        Harm.RESULTS,
        "8-bit Adam needs bitsandbytes, and its rounded state can change the results a little.",
        script.optimizer,
        when(job.training and job.optimizer in _ADAM, optimizer="adam-8bit"),
    )
    has_bf16 = common.half_type(now) == "bf16"  # training in plain fp16 underflows
    yield Change(
        "Train with bf16 weights",
        Harm.RESULTS,
        "bf16 weights lose small updates to rounding, which can cost accuracy.",
        script.loading(Snippet("model.to(torch.bfloat16)  # and the inputs")),
        when(job.training and has_bf16 and (job.autocast or common.in_fp32(now)), precision="bf16"),
    )
    yield Change(
        "Use Adafactor",
        Harm.RESULTS,
        "Adafactor converges differently, so the learning rate has to be tuned again.",
        script.optimizer,
        when(job.training and job.optimizer in (*_ADAM, "adam-8bit"), optimizer="adafactor"),
    )
    yield Change(
        "Quantise the weights to int8",
        Harm.RESULTS,
        "int8 needs bitsandbytes, and costs a little accuracy. No measurement backs the saving.",
        script.loading(),
        when(not job.training and not job.quantize, quantize="int8"),
    )
    yield Change(
        "Quantise the weights to int4",
        Harm.RESULTS,
        "int4 needs bitsandbytes, and costs accuracy, in small models most.",
        script.loading(),
        when(not job.training and job.quantize in (None, "int8"), quantize="int4"),
    )
    yield Change(
        "Quantise the frozen weights to 4 bits (QLoRA)",
        Harm.RESULTS,
        "It needs bitsandbytes, and costs a little accuracy.",
        script.loading(),
        when(job.lora and job.quantize != "int4-double", quantize="int4-double", **_in_half(now)),
    )


def _to_hardware(now: Estimate, script: _Script) -> Iterator[Change]:
    job = now.scenario
    yield Change(
        "Shard the model over {gpus} GPUs (FSDP)",
        Harm.HARDWARE,
        "It takes {gpus} such cards, each with a batch of its own, so the effective batch grows.",
        script.training(language_model.FULLY_SHARD),
        common.more_gpus(job, "fsdp") if job.training else [],
    )
    yield Change(
        "Split the layers over {gpus} GPUs",
        Harm.HARDWARE,
        "It takes {gpus} such cards, and only one of them works at a time.",
        script.loading(),
        [] if job.training else common.more_gpus(job, "split"),
    )


def _to_the_job(now: Estimate, script: _Script) -> Iterator[Change]:
    job = now.scenario
    trains_all = job.training and not job.lora and not job.freeze
    yield Change(
        "Train LoRA adapters of rank {lora}",
        Harm.JOB,
        "LoRA is for fine-tuning only: the weights stay as they are, and it may learn less.",
        script.loading(Snippet(snippets.adapters, Section.ADAPTERS)),
        when(trains_all, lora=16),
    )
    yield Change(
        "Train LoRA adapters of rank {lora} on 4-bit weights (QLoRA)",
        Harm.JOB,
        "QLoRA is for fine-tuning only. It needs bitsandbytes, and may learn less.",
        script.loading(),
        when(trains_all and script.language_model, lora=16, quantize="int4-double", **_in_half(now, lora=True)),
    )
    yield Change(
        "Freeze the layers up to {freeze}",
        Harm.JOB,
        "Freezing is for fine-tuning only: the early layers stop learning.",
        language_model.FREEZING,
        frozen_parts(now),
    )
    yield from common.smaller_inputs(job)


def expandable_segments(job: Scenario) -> Change:
    return Change(
        "Use expandable segments",
        Harm.SPEED,
        "Expandable segments need Linux, and must be set before CUDA starts.",
        EXPANDABLE,
        when(job.allocator == "pytorch", allocator="pytorch-expandable"),
    )


def frozen_parts(now: Estimate) -> Sequence[Settings]:
    """Half of the layers that learn, then three quarters."""
    if not now.scenario.training or now.scenario.lora:
        return []
    learning = {row.layer for row in now.weights if row.trainable}
    layers = [row for row in now.layers if row.name in learning]

    def ending_at(count: int) -> str:
        """The module's path reads better, unless it would freeze later layers too."""
        last = layers[count - 1]
        reaches_further = any(f"{row.module}.".startswith(f"{last.module}.") for row in layers[count:])
        return last.module if last.module and not reaches_further else last.name

    return [{"freeze": ending_at(len(layers) * quarters // 4)} for quarters in (2, 3) if len(layers) >= 4]


def _in_half(now: Estimate, *, always: bool = False, lora: bool = False) -> Settings:
    """The half type that the card has, for a job that is in an emulated one. `always` also where it names none."""
    job, half = now.scenario, common.half_type(now)
    if not (_emulates_bf16(now) or (always and not job.precision)):
        return {}
    return {"precision": half if half == "bf16" or job.lora or lora else "amp-fp16"}


def _is_decoder(now: Estimate) -> bool:
    """Also where only the range counts a cache, since saying that there is none narrows it."""
    said = now.scenario.kv_cache is not None or any(note.setting == "kv_cache" for note in now.notes)
    return not now.scenario.training and (said or now.parts["kv_cache"] > 0)


def _emulates_bf16(now: Estimate) -> bool:
    """Such a card has no fused attention in it."""
    if not now.card or common.half_type(now) == "bf16":
        return False
    return now.scenario.float_type == BFLOAT16 or any(row.dtype == "bfloat16" for row in now.weights)
