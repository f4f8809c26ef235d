"""The job that the user asks about."""

import operator
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from calc.dtypes import FLOAT_TYPES, DType, Shape
from calc.errors import Error, did_you_mean
from calc.units import parse_bytes, parse_image, parse_shape, parse_version

CHOICES: Mapping[str, tuple[str, ...]] = {
    "mode": ("infer", "train"),
    "precision": ("fp32", "fp16", "bf16", "amp-fp16", "amp-bf16"),
    "optimizer": (
        "sgd", "sgd-momentum", "adam", "adamw", "adamw-fused", "rmsprop", "adagrad", "adam-8bit", "adafactor",
    ),
    "checkpointing": ("blocks",),
    "quantize": ("int8", "int4"),
    "strategy": ("ddp", "data-parallel", "fsdp", "zero1", "zero2", "split"),
    "allocator": ("pytorch", "pytorch-expandable", "onnxruntime", "onnxruntime-exact", "tensorflow"),
    "calibration": ("auto", "default", "none"),
    "attention": ("fused", "eager"),
    "loss": ("cross-entropy", "dice-cross-entropy", "binary-cross-entropy", "focal", "mse", "none"),
}  # fmt: skip
DEFAULT_OPTIMIZER = "adamw"
NOTHING_FROZEN = "none"  # as `freeze`, it overrules the guess that part of a detector is frozen
LARGEST_EXTENT = 2**31 - 1  # CUDA kernels index an axis with 32 bits
MOST_BYTES = 2**60

_SYNONYMS = {
    "inference": "infer", "eval": "infer", "training": "train", "float32": "fp32", "float16": "fp16", "half": "fp16",
    "bfloat16": "bf16", "dp": "data-parallel", "meansquarederror": "mse", "adam8": "adam-8bit", "8bitadam": "adam-8bit",
    "dicece": "dice-cross-entropy", "bce": "binary-cross-entropy",
}  # fmt: skip
_COUNTS = {  # field: (least, most)
    "batch": (1, LARGEST_EXTENT),
    "sequence": (1, LARGEST_EXTENT),
    "context": (0, LARGEST_EXTENT),
    "accumulate": (1, LARGEST_EXTENT),
    "lora": (1, 4096),
    "validation_batch": (1, LARGEST_EXTENT),
    "gpus": (1, 65536),
}
_STAGES = {
    "sizes": "batch image sequence context shapes",
    "network": "mode batchnorm attention tied_embeddings dropout cut freeze lora quantize kv_cache",
    "trace": "precision optimizer accumulate checkpointing ema validation_batch forget_no_grad strategy gpus allocator "
    "torch_version loss",
}
SWITCHES = ("ema", "forget_no_grad", "kv_cache", "batchnorm", "tied_embeddings", "dropout")
_TRAINING_ONLY = ("accumulate", "checkpointing", "freeze", "lora", "ema", "validation_batch")
_INFERENCE_ONLY = ("forget_no_grad", "quantize", "kv_cache")
_PYTORCH_ONLY = ("strategy", "forget_no_grad", "quantize", "kv_cache")


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Every field is optional, and may be given as people type it. docs/what-ifs.md describes each."""

    mode: str = "infer"

    # Sizes, per GPU and per micro-step. What is left out comes from the file, or is chosen and reported.
    batch: int | None = None
    image: tuple[int, int] | None = None
    sequence: int | None = None
    context: int | None = None  # tokens already in the KV cache
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # inputs, or tensors whose size the file leaves open

    precision: str | None = None  # default: as stored
    cut: str | None = None  # the last layer that runs

    # Training
    optimizer: str | None = None
    accumulate: int = 1
    checkpointing: str | None = None
    freeze: str | None = None  # the last layer that is frozen
    lora: int | None = None  # rank
    ema: bool = False
    validation_batch: int | None = None

    # Inference
    forget_no_grad: bool = False
    quantize: str | None = None
    kv_cache: bool | None = None  # for a decoder that was exported without one

    # Where it runs
    strategy: str | None = None
    gpus: int = 1
    allocator: str | None = None
    gpu: str | None = None
    budget: int | None = None  # the most bytes to use; with a card, the smaller of the two counts
    occupied: int = 0  # bytes of the card that other programs hold
    calibration: str = "auto"
    torch_version: str | None = None  # default: the profile's, else the file's, else the newest

    # What the export hid. Left out, each is read from the evidence in the file.
    batchnorm: bool | None = None  # whether BatchNorm was folded into the convolutions
    attention: str | None = None
    tied_embeddings: bool | None = None
    dropout: bool | None = None
    loss: str | None = None

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            value = getattr(self, name)
            if value is not default:
                object.__setattr__(self, name, default if value is None else _normalised(name, value))
        if self.gpus > 1 and self.strategy is None:
            object.__setattr__(self, "strategy", "ddp" if self.training else "split")
        self._check_combination()

    def __hash__(self) -> int:
        return hash((*(getattr(self, name) for name in _DEFAULTS if name != "shapes"), frozenset(self.shapes.items())))

    @property
    def training(self) -> bool:
        return self.mode == "train"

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
    def needs_pytorch(self) -> bool:
        """Whether it asks for something that ONNX Runtime has no counterpart to."""
        return self.training or self.autocast or self.gpu == "cpu" or any(getattr(self, name) for name in _PYTORCH_ONLY)

    def key(self, *stages: str) -> Hashable:
        """Equal for scenarios that these stages can't tell apart."""
        values = (getattr(self, name) for stage in stages for name in _STAGES[stage].split())
        return tuple(frozenset(value.items()) if isinstance(value, dict) else value for value in values)

    def settings(self) -> dict[str, Any]:
        """The fields that differ from their defaults: `Scenario(**job.settings()) == job`."""
        return {name: getattr(self, name) for name, default in _DEFAULTS.items() if getattr(self, name) != default}

    def _check_combination(self) -> None:
        given = {name for name, value in self.settings().items() if value}
        for name in _INFERENCE_ONLY if self.training else _TRAINING_ONLY:
            if name in given:
                applies_to, mode = ("inference", "infer") if self.training else ("training", "train")
                raise Error(f"{name} applies to {applies_to} only. Set mode to {mode}, or leave {name} out.")
        if self.strategy and self.gpus == 1:
            raise Error(f"{self.strategy} spreads a job over several GPUs. Set gpus to 2 or more, or leave it out.")
        if self.strategy in ("ddp", "fsdp", "zero1", "zero2") and not self.training:
            raise Error(f"{self.strategy} is a way to train. For inference, choose split or data-parallel.")
        if self.framework == "onnxruntime":
            if self.training:
                raise Error("ONNX Runtime is simulated for inference only. Choose the pytorch allocator to train.")
            if self.autocast:
                raise Error("ONNX Runtime has no autocast. Choose fp16 for a converted model, or use pytorch.")
            for name in _PYTORCH_ONLY:
                if name in given:
                    raise Error(f"{name} is simulated for PyTorch only. Choose the pytorch allocator, or leave it out.")
        if self.forget_no_grad and self.quantize:
            raise Error("Quantised weights take no gradients, so no_grad changes nothing. Leave one of the two out.")
        if self.gpu == "cpu" and self.framework != "pytorch":
            raise Error("Host memory is estimated for PyTorch only. Leave allocator out, or choose a card.")
        if self.gpu == "cpu" and self.strategy:
            raise Error(f"{self.strategy} needs GPUs, and the job is set to run on the CPU. Choose a card.")


_DEFAULTS: Mapping[str, Any] = {each.name: {} if each.name == "shapes" else each.default for each in fields(Scenario)}


def _normalised(name: str, value: Any) -> object:
    if name == "checkpointing" and isinstance(value, bool):
        return "blocks" if value else None
    if name in CHOICES:
        return _choice(name, value)
    if name in _COUNTS:
        return _count(name, value, *_COUNTS[name])
    if name in SWITCHES:
        if value not in (True, False):
            raise Error(f"{name} is a switch. Give True or False, not {value!r}.")
        return bool(value)
    if name in ("budget", "occupied"):
        return _count(name, parse_bytes(value) if isinstance(value, str) else value, int(name == "budget"), MOST_BYTES)
    if name == "torch_version":
        if isinstance(value, float):
            raise Error(f"As a number, torch_version {value} could be {value} or {value}0. Give it as text: '{value}'.")
        if version := parse_version(str(value)):
            return "{}.{}".format(*version)
        raise Error(f"torch_version takes a release of PyTorch, like 2.13, not {value!r}.")
    if name == "image":
        extents = parse_image(value) if isinstance(value, str) else value
        extents = tuple(extents) if isinstance(extents, tuple | list) else (extents, extents)
        if len(extents) != 2:
            raise Error(f"image takes a height and a width, like (540, 960), not {value!r}.")
        return tuple(_count("image", extent, 1, LARGEST_EXTENT) for extent in extents)
    if name == "shapes":
        if not isinstance(value, Mapping):
            raise Error(f"shapes maps tensor names to shapes, like {{'input': (1, 3, 224, 224)}}, not {value!r}.")
        return {tensor: _shape(tensor, shape) for tensor, shape in value.items()}
    if not isinstance(value, str):
        raise Error(f"{name} takes a name, not {value!r}.")
    return "cpu" if name == "gpu" and value.strip().lower() == "cpu" else value or None


def _choice(name: str, value: object) -> str:
    """Case, spaces and punctuation don't matter: `AdamW`, `amp_bf16` and `ZeRO-1` are all understood."""
    choices = CHOICES[name]
    if isinstance(value, str) and value in choices:
        return value
    typed = re.sub(r"[\W_]", "", str(value).lower())
    for choice in choices:
        if typed == choice.replace("-", "") or _SYNONYMS.get(typed) == choice:
            return choice
    raise Error(f"There is no {name} {value!r}.{did_you_mean(str(value), choices)} Choose from {', '.join(choices)}.")


def _count(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", value):
        value = value.replace(",", "")
    try:
        whole = isinstance(value, str) or (isinstance(value, float) and value.is_integer())
        count = int(value) if whole else operator.index(value)
    except (TypeError, ValueError):
        raise Error(f"{name} takes a whole number, not {value!r}.") from None
    if not least <= count <= most:
        raise Error(f"{name} can't be {count:,}. Give a number from {least} to {most:,}.")
    return count


def _shape(tensor: str, shape: object) -> Shape:
    extents = parse_shape(shape) if isinstance(shape, str) else shape
    if not isinstance(extents, tuple | list):
        raise Error(f"The shape of {tensor!r} must be a sequence of whole numbers, like (1, 3, 224, 224).")
    return tuple(_count(f"An axis of {tensor!r}", extent, 0, LARGEST_EXTENT) for extent in extents)
