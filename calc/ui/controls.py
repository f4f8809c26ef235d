"""A control for each field of Scenario: what it is called, what it offers, and when it applies."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from calc.errors import Error
from calc.scenario import Scenario
from calc.ui.state import SWITCH_WORDS

NO_CARD = "none"


@dataclass(frozen=True)
class Control:
    name: str  # the field, and the setting in the URL
    label: str
    kind: Literal["count", "text", "choice", "switch", "card", "layer", "shapes"]
    help: str | None = None
    # What must hold for it to apply: "train" or "infer", a size that the model has, "no cache" or "several gpus".
    needs: Collection[str] = ()
    options: Mapping[str, str] = field(default_factory=dict)  # labels by text; "" leaves the field at its default
    placeholder: str | None = None  # what an empty control means

    def read(self, text: str) -> Any:
        """The field's value, or an Error."""
        if self.kind == "card" and text == NO_CARD:
            return None
        typed: Any = text
        if self.kind == "shapes":
            typed = dict(map(_shape, filter(str.strip, text.splitlines())))
        elif self.kind == "switch" or "on" in self.options:
            typed = SWITCH_WORDS.get(text.lower(), text)
        # Scenario checks combinations too, so the value gets company that suits it.
        company: dict[str, Any] = {"mode": "train"} if {"train", "several gpus"} & {*self.needs} else {}
        company |= {"gpus": 2} if "several gpus" in self.needs else {}
        return getattr(Scenario(**company | {self.name: typed}), self.name)


def _shape(line: str) -> tuple[str, str]:
    tensor, _, shape = line.rpartition("=")
    if not tensor.strip():
        raise Error(f"{line!r} is not a tensor's name and shape. Write one on each line, like input=1x3x224x224.")
    return tensor.strip(), shape


def _evidence(name: str, label: str, options: Mapping[str, str], help: str, needs: Collection[str] = ()) -> Control:
    return Control(name, label, "choice", help, needs, {"": "Automatic", **options})


_PRECISIONS = {
    "": "As stored", "fp32": "fp32", "amp-fp16": "Autocast fp16", "amp-bf16": "Autocast bf16", "fp16": "Pure fp16",
    "bf16": "Pure bf16",
}  # fmt: skip
_OPTIMIZERS = {
    "adamw": "AdamW", "adamw-fused": "AdamW, fused", "adam": "Adam", "adam-8bit": "8-bit Adam", "sgd": "SGD",
    "sgd-momentum": "SGD, momentum", "rmsprop": "RMSprop", "adagrad": "Adagrad", "adafactor": "Adafactor",
}  # fmt: skip
_WAYS_TO_INFER = {"split": "Split by layers", "data-parallel": "DataParallel"}
_WAYS_TO_TRAIN = {"ddp": "DDP", "fsdp": "FSDP", "zero1": "ZeRO stage 1", "zero2": "ZeRO stage 2", **_WAYS_TO_INFER}
_ALLOCATORS = {
    "": "Automatic",
    "pytorch": "PyTorch",
    "pytorch-expandable": "PyTorch, expandable segments",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-exact": "ONNX Runtime, exact arena",
    "tensorflow": "TensorFlow (approximate)",
}
_CORRECTIONS = {"auto": "The card's own, if calibrated", "default": "Shipped default", "none": "None"}
_LOSSES = {
    "cross-entropy": "Cross-entropy", "dice-cross-entropy": "Dice and cross-entropy", "focal": "Focal",
    "binary-cross-entropy": "Binary cross-entropy", "mse": "Mean squared error", "none": "None",
}  # fmt: skip
_TRAIN, _INFER = ("train",), ("infer",)

MODE = Control("mode", "Mode", "choice", options={"train": "Training", "infer": "Inference"})
SIZES = (
    Control("batch", "Batch", "count", "Samples for each GPU in each step.", ("batch",)),
    Control("image", "Image", "text", "Height by width in pixels, like 540x960.", ("image",)),
    Control("sequence", "Sequence", "count", "Tokens in each sample.", ("sequence",)),
    Control("context", "Context", "count", "Tokens already in the KV cache.", ("context",)),
)
PRECISION = Control(
    "precision", "Precision", "choice", "Autocast keeps the weights in fp32. Pure casts them too.", (), _PRECISIONS
)
OPTIMIZER = Control("optimizer", "Optimizer", "choice", needs=_TRAIN, options=_OPTIMIZERS)
CARD = Control("gpu", "Card", "card")
BUDGET = Control(
    "budget",
    "Budget",
    "text",
    "The most memory to use, like 8 GB. With a card that you chose, the smaller counts. GB is read as GiB.",
    (),
    {},
    "whole card",
)
ASSUMPTIONS = (
    _evidence("batchnorm", "BatchNorm", {"on": "Folded by the export", "off": "None was folded"},
              "Exporters fold it into convolutions, but PyTorch runs it as a layer of its own."),
    _evidence("attention", "Attention", {"fused": "Fused", "eager": "Eager"},
              "Eager attention keeps a square matrix for each head. The fused kernel does not."),
    _evidence("tied_embeddings", "Embeddings", {"on": "Tied", "off": "Not tied"},
              "Whether the output layer shares the embedding table."),
    _evidence("dropout", "Dropout", {"on": "With dropout", "off": "No dropout"}, "An export drops it.", _TRAIN),
    _evidence("loss", "Loss", _LOSSES, "On large outputs the loss is often the peak.", _TRAIN),
)  # fmt: skip
SHAPES = Control(
    "shapes", "Shapes", "shapes", "One on each line: an input, or a tensor whose size the file leaves open."
)

FOLDS: Mapping[str, tuple[Control, ...]] = {
    "Training options": (
        Control("accumulate", "Accumulation steps", "count", "Micro-batches for each optimizer step.", _TRAIN),
        Control("checkpointing", "Activation checkpointing", "choice", "Recompute activations in the backward pass.",
                _TRAIN, {"": "Off", "blocks": "Each block"}),
        Control("freeze", "Freeze up to", "layer", "The last module or layer that is frozen.", _TRAIN, {}, "Automatic"),
        Control("lora", "LoRA rank", "count", "Train only adapters beside the Linear layers.", _TRAIN, {}, "no LoRA"),
        Control("validation_batch", "Validation batch", "count", "Adds a validation pass.", ("train", "batch"), {},
                "no validation"),
        Control("ema", "EMA copy of the weights", "switch", needs=_TRAIN),
    ),
    "Inference options": (
        Control("quantize", "Quantised weights", "choice", None, _INFER, {"": "Off", "int8": "int8", "int4": "int4"}),
        _evidence("kv_cache", "KV cache", {"on": "Kept", "off": "Not kept"},
                  "transformers keeps one unless told not to. Automatic counts it in the range only.",
                  ("infer", "sequence", "no cache")),
        Control("forget_no_grad", "no_grad forgotten", "switch", "Run without torch.no_grad().", _INFER),
    ),
    "GPUs and framework": (
        Control("gpus", "Number of GPUs", "count"),
        Control("strategy", "Strategy", "choice", None, ("train", "several gpus"), _WAYS_TO_TRAIN),
        Control("strategy", "Strategy", "choice", None, ("infer", "several gpus"), _WAYS_TO_INFER),
        Control("occupied", "Held by other programs", "text", "Memory, like 1.5 GB.", placeholder="nothing"),
        Control("allocator", "Framework and allocator", "choice",
                "Automatic is PyTorch, or ONNX Runtime for a graph that only it can run.", (), _ALLOCATORS),
        Control("calibration", "Correction", "choice", "The CUDA context, workspaces and a residual factor.", (),
                _CORRECTIONS),
        Control("torch_version", "PyTorch version", "text", "Like 2.13. It decides which attention kernel runs.",
                placeholder="the profile's or the file's"),
    ),
    "Shapes and assumptions": (
        SHAPES,
        Control("cut", "Cut the model after", "layer", "For a backbone without its head.", placeholder="No cut"),
        *ASSUMPTIONS,
    ),
}  # fmt: skip

CONTROLS = (MODE, *SIZES, PRECISION, OPTIMIZER, CARD, BUDGET, *(each for fold in FOLDS.values() for each in fold))
OF_A_MODEL_BESIDE = (MODE, *SIZES, PRECISION, SHAPES)
OF_ONE_MODEL = ("cut", "freeze", *(each.name for each in (*SIZES, SHAPES, *ASSUMPTIONS)))  # no other model takes them
