"""A flag for each field of Scenario, declared once for every command that takes a model."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Annotated, Any

import typer

from calc.scenario import CHOICES, DEFAULT_OPTIMIZER, Scenario

Settings = Mapping[str, Any]  # the flags that were given, as typed, by field; and those of --for under "each"

_PANELS: Mapping[str, Mapping[str, tuple[str, str]]] = {  # panel: {field: (what it takes, help)}
    "The job": {
        "mode": ("NAME", "{choices}. Default: infer."),
        "batch": ("N", "Samples for each GPU in each step."),
        "image": ("HxW", "Height by width, like 540x960."),
        "sequence": ("N", "Tokens in each sample."),
        "precision": ("NAME", "{choices}. amp is autocast; the others cast the weights. Default: as stored."),
        "optimizer": ("NAME", f"{{choices}}. Default: {DEFAULT_OPTIMIZER}."),
        "gpu": ("CARD", "A card from 'vramplan gpus', like t4 or 'RTX 4090'; or cpu."),
        "budget": ("SIZE", "The most memory to use, like 8GiB. With --gpu, the smaller of the two counts."),
    },
    "Training": {
        "accumulate": ("N", "Micro-steps for each optimizer step."),
        "checkpointing": ("NAME", "{choices}: recompute activations in backward."),
        "freeze": ("LAYER", "Freeze everything up to this layer; or none."),
        "lora": ("RANK", "Train only LoRA adapters."),
        "ema": ("", "Keep a moving average of the weights."),
        "validation_batch": ("N", "Add a validation pass at this batch."),
    },
    "Inference": {
        "context": ("N", "Tokens already in the KV cache."),
        "kv_cache": ("", "Keep the cache of a decoder exported without one. Unset, only the range does."),
        "quantize": ("NAME", "Weights as {choices}."),
        "forget_no_grad": ("", "Run without torch.no_grad()."),
    },
    "Where it runs": {
        "gpus": ("N", "How many cards."),
        "strategy": ("NAME", "{choices}."),
        "occupied": ("SIZE", "Memory that other programs hold."),
        "allocator": ("NAME", "{choices}."),
        "calibration": ("NAME", "{choices}. auto takes the card's own profile if it has one."),
        "torch_version": ("X.Y", "The release of PyTorch. Default: the profile's, else the file's."),
    },
    "Other shapes, parts and several models": {
        "shapes": ("NAME=SHAPE", "A tensor's shape, like x=1x3x48x320. Repeatable."),
        "cut": ("LAYER", "Run the model only up to this layer."),
        "each": ("N:FLAG=VALUE", "A flag for the Nth model alone, like 2:image=48x320. Repeatable."),
    },
    "What the export hid (read from the file unless given)": {
        "batchnorm": ("", "BatchNorm was folded into the convolutions."),
        "attention": ("NAME", "{choices}."),
        "tied_embeddings": ("", "The output layer shares the embedding."),
        "dropout": ("", "The model trains with dropout."),
        "loss": ("NAME", "{choices}."),
    },
}
_REPEATABLE = {"shapes": "--shape", "each": "--for"}
_DEFAULTS = {field.name: field.default for field in fields(Scenario)}
SWITCHES = frozenset(field for panel in _PANELS.values() for field, (takes, _) in panel.items() if not takes)


def with_scenario_flags(function: Callable[..., int]) -> Callable[..., int]:
    """Put the flags in place of a command's `settings` parameter."""
    flags = list(_parameters())

    @functools.wraps(function)
    def command(**given: Any) -> int:
        typed = {flag.name: given.pop(flag.name) for flag in flags}
        return function(**given, settings={name: value for name, value in typed.items() if value is not None})

    own = [each for each in inspect.signature(function).parameters.values() if each.name != "settings"]
    parameters = [*(each.replace(kind=each.KEYWORD_ONLY) for each in own), *flags]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _parameters() -> Iterator[inspect.Parameter]:
    for panel, members in _PANELS.items():
        for field, (takes, text) in members.items():
            flag = _REPEATABLE.get(field, f"--{field.replace('_', '-')}")
            if field in SWITCHES and _DEFAULTS[field] is None:
                flag += f"/--no-{flag[2:]}"
            kind = bool if field in SWITCHES else list[str] if field in _REPEATABLE else str
            text = text.format(choices=", ".join(CHOICES.get(field, ())))
            option = typer.Option(flag, metavar=takes, help=text, rich_help_panel=panel, show_default=False)
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            yield inspect.Parameter(field, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
