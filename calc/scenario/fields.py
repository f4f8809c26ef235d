"""Scenario, with each field declared once. To add one, declare it here and give it a line in docs/what-ifs.md."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from operator import attrgetter
from typing import Any

from calc.core.dtypes import FLOAT_TYPES, DType, Shape
from calc.core.errors import Error
from calc.scenario.kinds import (
    CardName,
    Choice,
    Condition,
    Count,
    Fraction,
    ImageSize,
    LayerName,
    Length,
    Memory,
    ModuleNames,
    Probability,
    Release,
    Shapes,
    Switch,
    TorchVersion,
)
from calc.scenario.setting import OFF, SERVERS, STAGES, Group, Setting, Stage, setting

ALL_LINEAR = "all-linear"
VLLM_VERSIONS = ("0.36", "0.19")  # those that are modelled, the newest first
GGUF_LOOPS = ("llama.cpp", "ollama")
GGUF_MIXES = (
    *("f16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "iq4_nl", "iq4_xs", "mxfp4_moe"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)
NOTHING_FROZEN = "none"  # as `freeze`, it overrules the guess that part of a detector is frozen

_MOST_GPUS, _HIGHEST_RANK = 65536, 4096
_TRAINING, _INFERENCE = {"mode": ("train",)}, {"mode": ("infer",)}
_VLLM: Condition = {"loop": ("vllm",)}
_NO_SERVER: Condition = {"loop": (None, "trainer", "sft")}
_GGUF: Condition = {"loop": GGUF_LOOPS}
_NOT_VLLM: Condition = {"loop": (None, "trainer", "sft", *GGUF_LOOPS)}
_NOT_GGUF: Condition = {"loop": (None, "trainer", "sft", "vllm")}
_GGUF_CACHES = ("q8_0", "q4_0")
_WITH_LORA: Condition = {"lora": range(1, _HIGHEST_RANK + 1)}
_WAYS_TO_TRAIN = ("ddp", "fsdp", "zero1", "zero2")
_AUTOMATIC = "automatic"
_TASKS = (
    *("text-generation", "image-text-to-text", "text-classification", "token-classification", "question-answering"),
    *("fill-mask", "feature-extraction", "image-classification", "image-segmentation", "object-detection"),
    *("audio-classification", "automatic-speech-recognition"),
)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Every field is optional, and may be given as people type it. docs/what-ifs.md describes each."""

    # fmt: off
    mode: str = setting(
        Choice({"infer": "Inference", "train": "Training"},
               synonyms={"inference": "infer", "eval": "infer", "training": "train"}),
        "Mode", "Whether the model is run or trained.", Group.JOB, "network", default="infer")
    loop: str | None = setting(
        Choice({"trainer": "transformers' Trainer", "sft": "TRL's SFTTrainer", "vllm": "A vLLM server",
                "llama.cpp": "llama.cpp", "ollama": "Ollama"},
               synonyms={"plain": None, "trl": "sft", "sfttrainer": "sft", "llamaserver": "llama.cpp"},
               when={"trainer": _TRAINING, "sft": _TRAINING, **dict.fromkeys(("vllm", *GGUF_LOOPS), _INFERENCE)}),
        "Loop", "What runs the model: a loop written by hand, Trainer, TRL's SFTTrainer, or a server.",
        Group.MACHINE, "network", unset="a plain loop", models=["loops"], pytorch_only=True)
    task: str | None = setting(
        Choice({name: name.replace("-", " ").capitalize() for name in _TASKS},
               synonyms={"sequenceclassification": "text-classification", "causallm": "text-generation",
                         "text2textgeneration": "text-generation", "sentencesimilarity": "feature-extraction"}),
        "Head", "Which head a transformers model has, by the Hub's name for its task.", Group.SHAPES, "network",
        unset="its own", when=_NO_SERVER, models=["heads"], pytorch_only=True)

    # Sizes, per GPU and per micro-step. What is left out comes from the file, or is chosen and reported.
    batch: int | None = setting(
        Count(), "Batch", "Samples for each GPU in each step. Under a server, requests at once.", Group.JOB,
        "sizes", models=["batch"])
    image: tuple[int, ...] | None = setting(
        ImageSize(), "Image", "Height by width, like 540x960. A depth, or a clip's frames, goes first: 16x224x224.",
        Group.JOB, "sizes", models=["image"])
    sequence: int | None = setting(
        Length(), "Sequence", "Tokens in each sample, or in the prompt.", Group.JOB, "sizes", models=["sequence"],
        when=_NO_SERVER)
    generate: int | None = setting(
        Length(), "New tokens", "Tokens that transformers' generate adds to the prompt.", Group.JOB, "network",
        unset="one forward pass", when={**_INFERENCE, **_NO_SERVER}, models=["config"], pytorch_only=True,
        sweep=(1, 256, 1024, 4096))
    context: int | None = setting(
        Length(least=0), "Context", "Tokens already in the KV cache. Under a server, the longest request.",
        Group.JOB, "sizes", models=["context"])
    shapes: Mapping[str, Shape] = setting(
        Shapes(), "Shapes", "The shape of an input, or of a tensor whose size the file leaves open, like x=1x3x48x320.",
        Group.SHAPES, "sizes", default={}, when=_NO_SERVER, models=["graph"])

    precision: str | None = setting(
        Choice({"fp32": "fp32", "fp16": "Pure fp16", "bf16": "Pure bf16", "amp-fp16": "Autocast fp16",
                "amp-bf16": "Autocast bf16"},
               synonyms={"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"},
               when=dict.fromkeys(("amp-fp16", "amp-bf16"), _NO_SERVER)),
        "Precision", "Autocast (amp) keeps the weights in fp32. The others cast them too.", Group.JOB, "trace",
        unset="as stored", when=_NOT_GGUF)
    quantize: str | None = setting(
        Choice({"int8": "int8", "int4": "4-bit", "int4-double": "4-bit, double quantised", "fp8": "fp8",
                "gptq-int4": "4-bit GPTQ or AWQ", **{mix: mix.upper() for mix in GGUF_MIXES}},
               synonyms={"nf4": "int4", "4bit": "int4", "8bit": "int8", "w8a8": "int8", "gptq": "gptq-int4",
                         "awq": "gptq-int4", "w4a16": "gptq-int4"},
               when={"fp8": _VLLM, "gptq-int4": _VLLM, **dict.fromkeys(("int8", "int4", "int4-double"), _NOT_GGUF),
                     **dict.fromkeys(GGUF_MIXES, _GGUF)}),
        "Quantised weights", "Store the Linear layers as bitsandbytes, vLLM or a GGUF does. With LoRA this trains.",
        Group.JOB, "network", unset=OFF, pytorch_only=True)
    padding: bool | None = setting(
        Switch("With padding", "No padding"), "Padding",
        "Batches hold padding, and so a mask, which FlashAttention can't take. Unset, only the range counts it.",
        Group.ASSUMPTIONS, "network", unset=_AUTOMATIC, when=_NO_SERVER, models=["config"], pytorch_only=True)
    channels_last: bool = setting(
        Switch(), "Channels last", "Keep the weights and the inputs in torch.channels_last, which tensor cores prefer.",
        Group.SHAPES, "trace", default=False, models=["image"], pytorch_only=True)
    compile: str | None = setting(
        Choice({"default": "torch.compile", "reduce-overhead": "With CUDA graphs"},
               synonyms={"true": "default", "on": "default", "false": None, "inductor": "default"}),
        "Compile", "torch.compile of the model, in this mode. It fuses kernels, and keeps less for backward.",
        Group.MACHINE, "trace", unset=OFF, when=_NO_SERVER, pytorch_only=True, sweep=(None, "default"))
    tf32: bool = setting(
        Switch(), "TF32", "Multiply fp32 matrices on tensor cores, with 10 bits of mantissa. It changes only the time.",
        Group.MACHINE, "card", default=False, when=_NO_SERVER, pytorch_only=True)
    cudnn_benchmark: bool = setting(
        Switch(), "cudnn.benchmark", "cuDNN tries its kernels for each new shape, which takes memory for a moment.",
        Group.MACHINE, "card", default=False, when=_NO_SERVER, pytorch_only=True)
    cut: str | None = setting(
        LayerName(), "Cut the model after", "The last module or layer that runs, for a backbone without its head.",
        Group.SHAPES, "network", unset="no cut", when=_NO_SERVER)

    # Training
    optimizer: str | None = setting(
        Choice({"sgd": "SGD", "sgd-momentum": "SGD, momentum", "adam": "Adam", "adamw": "AdamW",
                "adamw-fused": "AdamW, fused", "rmsprop": "RMSprop", "adagrad": "Adagrad", "adam-8bit": "8-bit Adam",
                "adafactor": "Adafactor"},
               synonyms={"adam8": "adam-8bit", "8bitadam": "adam-8bit"}),
        "Optimizer", "It decides how much state is kept for each weight.", Group.JOB, "trace",
        unset="adamw", when=_TRAINING, ignored_elsewhere=True)
    accumulate: int = setting(
        Count(), "Accumulation steps", "Micro-batches for each optimizer step.", Group.TRAINING, "trace",
        default=1, when=_TRAINING, sweep=(1, 2, 4, 8))
    checkpointing: str | None = setting(
        Choice({OFF: "Off", "blocks": "Each block"}, synonyms={"true": "blocks", "on": "blocks", "false": OFF}),
        "Activation checkpointing", "Recompute activations in the backward pass.", Group.TRAINING, "trace",
        unset=OFF, when=_TRAINING, sweep=(None, "blocks"))
    freeze: str | None = setting(
        LayerName(besides={NOTHING_FROZEN: "Nothing"}), "Freeze up to",
        "The last module or layer that is frozen, or none.", Group.TRAINING, "network",
        unset=_AUTOMATIC, when=_TRAINING)
    lora: int | None = setting(
        Count(most=_HIGHEST_RANK), "LoRA rank", "Train only adapters of this rank, beside the Linear layers.",
        Group.TRAINING, "network", unset="no LoRA", when=_TRAINING, sweep=(None, 4, 16, 64))
    lora_targets: str | None = setting(
        ModuleNames(), "LoRA targets", "The modules with an adapter, like q_proj,v_proj: PEFT's target_modules.",
        Group.TRAINING, "network", unset=ALL_LINEAR, when=_WITH_LORA)
    lora_dropout: float | None = setting(
        Probability(), "LoRA dropout", "PEFT's lora_dropout. Above 0, each adapter keeps a copy of its input.",
        Group.TRAINING, "network", unset="0", when=_WITH_LORA, sweep=(0.0, 0.05))
    ema: bool = setting(
        Switch(), "EMA copy of the weights", "Keep a moving average of the weights.", Group.TRAINING, "trace",
        default=False, when=_TRAINING)
    validation_batch: int | None = setting(
        Count(), "Validation batch", "Add a validation pass at this batch.", Group.TRAINING, "trace",
        unset="no validation", when=_TRAINING, models=["batch"])

    # Inference
    forget_no_grad: bool = setting(
        Switch(), "no_grad forgotten", "Run without torch.no_grad().", Group.INFERENCE, "trace",
        default=False, when={**_INFERENCE, **_NO_SERVER, "generate": (None,)}, pytorch_only=True)
    last_logits: bool = setting(
        Switch(), "Last logits only", "Compute logits for the last position only, as generate always does.",
        Group.INFERENCE, "network", default=False, when={**_INFERENCE, **_NO_SERVER, "generate": (None,)},
        ignored_elsewhere=True, models=["sequence"], pytorch_only=True)
    kv_cache: bool | None = setting(
        Switch("Kept", "Not kept"), "KV cache",
        "Keep keys and values, as transformers does. Unset: kept for a config; for a file, only the range counts them.",
        Group.INFERENCE, "network", unset=_AUTOMATIC, when={**_INFERENCE, **_NO_SERVER},
        models=["sequence", "no cache"], pytorch_only=True)
    kv_precision: str | None = setting(
        Choice({each: each for each in ("fp8", *_GGUF_CACHES)},
               synonyms={"auto": None, "f16": None, "fp8e4m3": "fp8", "fp8e5m2": "fp8"},
               when={"fp8": _VLLM, **dict.fromkeys(_GGUF_CACHES, _GGUF)}),
        "KV cache precision", "vLLM's kv_cache_dtype, or llama.cpp's -ctk and -ctv.", Group.INFERENCE, "network",
        unset=OFF, when={"loop": ("vllm", *GGUF_LOOPS)})
    gpu_layers: int | None = setting(
        Count(least=0), "Layers on the card", "llama.cpp's -ngl. More than there are means all.", Group.INFERENCE,
        "trace", unset="as --fit decides", when=_GGUF, sweep=(0, 8, 16, 24, 32, 999))
    cpu_experts: int | None = setting(
        Count(least=0), "Experts on the CPU", "llama.cpp's --n-cpu-moe: so many layers keep theirs on the host.",
        Group.INFERENCE, "trace", unset="as --fit decides", when={"loop": ("llama.cpp",)}, sweep=(0, 8, 16, 24, 999))
    ubatch: int | None = setting(
        Count(), "Tokens in a pass", "llama.cpp's -ub: how much of a prompt is read at once.", Group.INFERENCE, "trace",
        unset="the server's default", when=_GGUF, sweep=(128, 512, 2048))
    host_bandwidth: int | None = setting(
        Count(), "Host bandwidth", "GB/s of the host's memory, which set the speed of what spills to the CPU.",
        Group.INFERENCE, "card", unset="a guess", when=_GGUF, sweep=(25, 50, 100, 200))
    memory_fraction: float | None = setting(
        Fraction(), "Memory fraction", "vLLM's gpu_memory_utilization: the share of the card that it fills.",
        Group.INFERENCE, "card", unset="vLLM's default", when=_VLLM, sweep=(0.8, 0.85, 0.9, 0.95))
    max_num_seqs: int | None = setting(
        Count(), "Requests in a step", "vLLM's max_num_seqs. A model with recurrent layers may start only with fewer.",
        Group.INFERENCE, "card", unset="vLLM's default", when=_VLLM, sweep=(16, 64, 256, 1024))
    vllm_version: str | None = setting(
        Release({each: each for each in VLLM_VERSIONS}), "vLLM version",
        "The release. It decides the default share, and how the cache is sized.", Group.INFERENCE, "card",
        unset=VLLM_VERSIONS[0], when=_VLLM)

    # Where it runs
    gpus: int = setting(
        Count(most=_MOST_GPUS), "Number of GPUs", "How many cards share the job. Under vLLM, by tensor parallelism.",
        Group.MACHINE, "trace", default=1, sweep=(1, 2, 4, 8))
    strategy: str | None = setting(
        Choice({"ddp": "DDP", "data-parallel": "DataParallel", "fsdp": "FSDP", "zero1": "ZeRO stage 1",
                "zero2": "ZeRO stage 2", "split": "Split by layers"},
               synonyms={"dp": "data-parallel"},
               when={**dict.fromkeys(_WAYS_TO_TRAIN, _TRAINING), "data-parallel": _NO_SERVER}),
        "Strategy", "How the GPUs are used: unless told, ddp in training and split in inference.",
        Group.MACHINE, "trace", when={"gpus": range(2, _MOST_GPUS + 1), **_NOT_VLLM}, pytorch_only=True)
    allocator: str | None = setting(
        Choice({"pytorch": "PyTorch", "pytorch-expandable": "PyTorch, expandable segments",
                "onnxruntime": "ONNX Runtime", "onnxruntime-exact": "ONNX Runtime, exact arena",
                "tensorflow": "TensorFlow (approximate)"}),
        "Framework and allocator", "Automatic is PyTorch, or ONNX Runtime for a graph that only it can run.",
        Group.MACHINE, "trace", unset=_AUTOMATIC, when=_NO_SERVER, ignored_elsewhere=True)
    gpu: str | None = setting(
        CardName(), "Card", "One that 'vramplan gpus' lists, like t4 or 'RTX 4090'; or cpu.", Group.JOB, "card")
    budget: int | None = setting(
        Memory(), "Budget",
        "The most memory to use, like 8 GB. With a card that you chose, the smaller counts. GB is read as GiB.",
        Group.JOB, "card", unset="whole card")
    occupied: int = setting(
        Memory(least=0), "Held by other programs", "Memory of the card that other programs hold, like 1.5 GB.",
        Group.MACHINE, "card", default=0, unset="nothing")
    calibration: str = setting(
        Choice({"auto": "The card's own, if calibrated", "default": "Shipped default", "none": "None"}),
        "Correction", "The CUDA context, workspaces and a residual factor, from the card's own profile if it has one.",
        Group.MACHINE, "card", default="auto")
    torch_version: str | None = setting(
        TorchVersion(), "PyTorch version", "The release, like 2.13. It decides which attention kernel runs.",
        Group.MACHINE, "trace", unset="the profile's or the file's", when=_NO_SERVER, ignored_elsewhere=True)

    # What the export hid. Left out, each is read from the evidence in the file.
    batchnorm: bool | None = setting(
        Switch("Folded by the export", "None was folded"), "BatchNorm",
        "The export folded BatchNorm into the convolutions, though PyTorch runs it as a layer of its own.",
        Group.ASSUMPTIONS, "network", unset=_AUTOMATIC, when=_NO_SERVER, models=["graph"])
    attention: str | None = setting(
        Choice({"fused": "Fused", "eager": "Eager"}), "Attention",
        "Eager attention keeps a square matrix for each head. The fused kernel does not.",
        Group.ASSUMPTIONS, "network", unset=_AUTOMATIC, when=_NOT_VLLM)
    tied_embeddings: bool | None = setting(
        Switch("Tied", "Not tied"), "Embeddings", "The output layer shares the embedding table.",
        Group.ASSUMPTIONS, "network", unset=_AUTOMATIC, when=_NO_SERVER)
    dropout: bool | None = setting(
        Switch("With dropout", "No dropout"), "Dropout", "The model trains with dropout, which an export drops.",
        Group.ASSUMPTIONS, "network", unset=_AUTOMATIC, when=_TRAINING, ignored_elsewhere=True)
    loss: str | None = setting(
        Choice({"cross-entropy": "Cross-entropy", "dice-cross-entropy": "Dice and cross-entropy",
                "binary-cross-entropy": "Binary cross-entropy", "focal": "Focal", "mse": "Mean squared error",
                "none": "None"},
               synonyms={"meansquarederror": "mse", "dicece": "dice-cross-entropy", "bce": "binary-cross-entropy"}),
        "Loss", "On large outputs the loss is often the peak.", Group.ASSUMPTIONS, "trace",
        unset=_AUTOMATIC, when=_TRAINING, ignored_elsewhere=True)
    # fmt: on

    def __post_init__(self) -> None:
        values = vars(self)  # written directly, since the class is frozen
        given = [each for name, each in SETTINGS.items() if values[name] is not each.default]
        for each in given:
            values[each.name] = each.read(values[each.name])
        if self.loop is None and not self.training and self._is_for_a_gguf():
            values["loop"] = GGUF_LOOPS[0]
        if self.gpus > 1 and self.strategy is None and not self.serving:
            values["strategy"] = "ddp" if self.training else "split"
        if self.loop == "sft" and self.training:  # TRL's defaults
            values |= {"precision": self.precision or "amp-bf16", "checkpointing": self.checkpointing or "blocks"}
        elif self.checkpointing == OFF:
            values["checkpointing"] = None
        self._check_strategy()  # these first, since they say more than the declarations could
        if self.serving and self.sequence:
            remedy = "For the longest request, prompt and answer together, set context."
            raise Error(f"{SERVERS[str(self.loop)]} takes no sequence. {remedy}")
        for each in given:
            each.check(values)
        self._check_combination()

    def __hash__(self) -> int:
        return hash(self.key(*STAGES))

    def key(self, *stages: Stage) -> Hashable:
        """A cache key, equal for scenarios that agree on the fields of these stages. Earlier stages are not implied."""
        return _key_of(stages)(self)

    @property
    def training(self) -> bool:
        return self.mode == "train"

    @property
    def serving(self) -> bool:
        return self.loop in SERVERS

    @property
    def with_trainer(self) -> bool:
        """transformers' own, or TRL's subclass of it."""
        return self.loop in ("trainer", "sft")

    @property
    def checkpoints(self) -> bool:
        return self.checkpointing == "blocks"

    @property
    def optimizer_used(self) -> str:
        return self.optimizer or ("adamw-fused" if self.with_trainer else "adamw")

    @property
    def effective_batch(self) -> int | None:
        """The samples of one step, over all its micro-steps and GPUs."""
        return self.batch and self.batch * self.accumulate * (1 if self.strategy in (None, "split") else self.gpus)

    @property
    def autocast(self) -> bool:
        return (self.precision or "").startswith("amp-")

    @property
    def float_type(self) -> DType | None:
        """What the model is cast to, or what autocast computes in."""
        return FLOAT_TYPES.get((self.precision or "").removeprefix("amp-"))

    @property
    def framework(self) -> str:
        """Whose allocator it is: pytorch, onnxruntime or tensorflow."""
        return (self.allocator or "pytorch").partition("-")[0]

    @property
    def runtime(self) -> str:
        """The program that runs it: a server, or else the framework."""
        return str(self.loop) if self.serving else self.framework

    @property
    def needs_pytorch(self) -> bool:
        """Whether it asks for something that ONNX Runtime has no counterpart to."""
        return self.training or self.autocast or self.gpu == "cpu" or any(getattr(self, name) for name in _PYTORCH_ONLY)

    def settings(self) -> dict[str, Any]:
        """The fields that differ from their defaults: `Scenario(**job.settings()) == job`."""
        return {name: getattr(self, name) for name, each in SETTINGS.items() if getattr(self, name) != each.default}

    def _is_for_a_gguf(self) -> bool:
        """Whether it sets something that only llama.cpp has."""
        own = self.gpu_layers, self.cpu_experts, self.ubatch, self.host_bandwidth
        return self.quantize in GGUF_MIXES or self.kv_precision in _GGUF_CACHES or own != (None,) * len(own)

    def _check_strategy(self) -> None:
        if self.strategy and self.gpus == 1:
            raise Error(f"{self.strategy} spreads a job over several GPUs. Set gpus to 2 or more, or leave it out.")
        if self.strategy in _WAYS_TO_TRAIN and not self.training:
            raise Error(f"{self.strategy} is a way to train. For inference, choose split or data-parallel.")

    def _check_combination(self) -> None:
        if self.framework == "onnxruntime":
            if self.training:
                raise Error("ONNX Runtime is simulated for inference only. Choose the pytorch allocator to train.")
            if self.autocast:
                raise Error("ONNX Runtime has no autocast. Choose fp16 for a converted model, or use pytorch.")
            for name in _PYTORCH_ONLY:
                if getattr(self, name):
                    raise Error(f"{name} is simulated for PyTorch only. Choose the pytorch allocator, or leave it out.")
        if self.loop in GGUF_LOOPS and (self.gpu == "cpu" or self.allocator):
            raise Error("llama.cpp is simulated on a GPU, with its own allocator. Choose a card, and no allocator.")
        if self.kv_precision in _GGUF_CACHES and self.attention == "eager":
            raise Error("A quantised cache needs flash attention. Leave attention or kv_precision out.")
        if self.serving and (self.gpu == "cpu" or self.allocator not in (None, "pytorch")):
            raise Error("vLLM runs on a GPU, with PyTorch's allocator. Choose a card, and leave allocator out.")
        if self.generate and self.kv_cache is False:
            raise Error("generate is simulated with its cache. Leave kv_cache out, or estimate one forward pass.")
        if self.training and self.quantize and not self.lora:
            raise Error(
                "Quantised weights don't train. Add lora, to train adapters beside them, or leave quantize out."
            )
        if self.loop == "sft" and (self.loss or self.cut):
            raise Error("SFTTrainer runs the whole model, with a loss of its own. Leave loss and cut out.")
        if self.forget_no_grad and self.quantize:
            raise Error("Quantised weights take no gradients, so no_grad changes nothing. Leave one of the two out.")
        if self.gpu == "cpu" and self.framework != "pytorch":
            raise Error("Host memory is estimated for PyTorch only. Leave allocator out, or choose a card.")
        if self.gpu == "cpu" and self.strategy:
            raise Error(f"{self.strategy} needs GPUs, and the job is set to run on the CPU. Choose a card.")


SETTINGS: Mapping[str, Setting] = {
    each.name: replace(each.metadata["setting"], name=each.name) for each in fields(Scenario)
}
CHOICES: Mapping[str, tuple[str, ...]] = {name: tuple(each.choices) for name, each in SETTINGS.items() if each.choices}
_PYTORCH_ONLY = tuple(name for name, each in SETTINGS.items() if each.pytorch_only)


@cache
def _key_of(stages: tuple[Stage, ...]) -> Callable[[Scenario], Hashable]:
    if not stages or not set(stages) <= set(STAGES):
        raise ValueError(f"A key takes one or more of {STAGES}, not {stages}.")
    hashable = attrgetter(*(name for name, each in SETTINGS.items() if each.stage in stages and name != "shapes"))
    if SETTINGS["shapes"].stage in stages:
        return lambda scenario: (hashable(scenario), frozenset(scenario.shapes.items()))
    return hashable
