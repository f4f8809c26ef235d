"""Build the module that `vramplan capture` names, and its example inputs."""

import inspect
import runpy
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from calc.core.errors import Error, did_you_mean
from calc.core.units import parse_shape

_WHOLE_NUMBERS = ("ids", "mask", "labels")  # how the names of such inputs end
_TOKENS = 128
_NAMED_INPUTS = 4
_PREDICTS_TOKENS = ("CausalLM", "LMHeadModel", "MaskedLM", "ForConditionalGeneration")


class Target(NamedTuple):
    module: nn.Module
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]


def build(name: str, shapes: Sequence[str], on_meta: bool) -> Target:
    """From `package.module:attribute` or `file.py:attribute`, which runs that code; or else from a Hub id."""
    source, colon, attribute = name.rpartition(":")
    if colon and all(part.isidentifier() for part in attribute.split(".")):
        target = _from_code(source, attribute, on_meta)
    elif name.endswith(".py"):
        raise Error(f"Name what builds the module too, like {name}:build.")
    else:
        target = _from_config(name)
    if not (shapes or target.arguments or target.keywords):
        takes = ", ".join([*inspect.signature(target.module.forward).parameters][:_NAMED_INPUTS])
        remedy = "Give an example of each input, like --shape 2x3x224x224 or --shape input_ids=2x128."
        raise Error(f"{type(target.module).__name__} takes {takes}. {remedy}")
    if not shapes:
        return target
    dtype = next((each.dtype for each in target.module.parameters() if each.is_floating_point()), torch.float32)
    examples = [_example(each, dtype) for each in shapes]
    return Target(target.module, [x for key, x in examples if not key], {key: x for key, x in examples if key})


def _from_code(source: str, attribute: str, on_meta: bool) -> Target:
    is_file = source.endswith(".py")
    sys.path[:0] = [str(Path(source).resolve().parent)] * is_file + [str(Path.cwd())]  # as Python itself would
    try:
        names = runpy.run_path(source) if is_file else vars(import_module(source))
        first, _, rest = attribute.partition(".")
        if first not in names:
            raise Error(f"{source} has no {first}.{did_you_mean(first, names)} Name a function that builds the module.")
        found = attrgetter(rest)(names[first]) if rest else names[first]
        with torch.device("meta") if on_meta else nullcontext():
            built = found if isinstance(found, nn.Module) else found()
    except Error:
        raise
    except (Exception, SystemExit) as error:
        remedy = "Name a module, or a function that builds one without arguments."
        raise Error(f"{source}:{attribute} failed with {type(error).__name__}: {_gist(error)}. {remedy}") from error
    module, inputs = built if isinstance(built, tuple) and len(built) == 2 else (built, ())
    if not isinstance(module, nn.Module):
        raise Error(f"{source}:{attribute} gave {type(module).__name__}. Return a module, or it and its inputs.")
    if isinstance(inputs, Mapping):
        return Target(module, (), inputs)
    return Target(module, inputs if isinstance(inputs, tuple) else (inputs,), {})


def _from_config(name: str) -> Target:
    """Only config.json is fetched, and only transformers' own code runs."""
    try:
        transformers = import_module("transformers")
    except ModuleNotFoundError:
        remedy = "For your own code, write package.module:function."
        raise Error(f"{name} is taken for a Hub id, which needs pip install transformers. {remedy}") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        remedy = "Give a Hub id or a folder whose model transformers has built in, or package.module:function."
        raise Error(f"transformers can't read the config of {name}: {_gist(error)}. {remedy}") from error
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise Error(f"The config of {name} names no model class of transformers. Build it in a function of your own.")
    with torch.device("meta"):
        module = kind._from_config(config)  # type: ignore[attr-defined]
    if kind.__name__.endswith(_PREDICTS_TOKENS):
        module.register_forward_pre_hook(_as_trainer_calls_it, with_kwargs=True)
    if getattr(config, "quantization_config", None):
        warnings.warn(f"{name} is stored quantised, but is captured unquantised. Estimate with quantize.", stacklevel=2)
    return Target(module, (), _usual_inputs(module, config))


def _usual_inputs(module: Any, config: Any) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    two_towers = "return_loss" in inspect.signature(module.forward).parameters
    if module.main_input_name == "input_ids":
        tokens = min(_TOKENS, getattr(config.get_text_config(), "max_position_embeddings", None) or _TOKENS)
        inputs["input_ids"] = torch.ones(2, tokens, dtype=torch.long)
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.ones(2, tokens // 2, dtype=torch.long)
    if module.main_input_name == "pixel_values" or (two_towers and hasattr(config, "vision_config")):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None) or 224
        size = side if isinstance(side, list | tuple) else (side, side)
        inputs["pixel_values"] = torch.zeros(2, getattr(vision, "num_channels", 3), *size, dtype=module.dtype)
    return inputs


def _as_trainer_calls_it(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With labels, so that it computes its own loss."""
    labels = keywords.get("decoder_input_ids", keywords.get("input_ids"))
    return arguments, {"labels": labels, "use_cache": False, **keywords} if module.training else keywords


def _example(text: str, float_type: torch.dtype) -> tuple[str, Tensor]:
    """From `[NAME=]2x128[:int64]`."""
    name, _, rest = (part.strip() for part in text.rpartition("="))
    extents, _, typed = (part.strip() for part in rest.partition(":"))
    dtype = (
        getattr(torch, typed.lower(), None) if typed else torch.long if name.endswith(_WHOLE_NUMBERS) else float_type
    )
    if not isinstance(dtype, torch.dtype):
        raise Error(f"{typed!r} is not one of PyTorch's types. Write a shape like 2x128:int64.")
    shape = parse_shape(extents)
    if dtype.is_floating_point:
        return name, torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    return name, torch.ones(shape, dtype=dtype)


def _gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
