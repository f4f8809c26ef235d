"""Build the module that `vramplan capture` names, and its example inputs."""

import inspect
import re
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
_SAMPLES, _FRAMES = 160_000, 1000  # ten seconds at 16 kHz, and at 100 frames a second
_FETCHES = re.compile(r"_implementation|^(auto_map|quantization_config|use_pretrained_backbone|kernel_config)$")
_AUTO_CLASSES = {  # by task, after "AutoModel"
    "text-generation": ("ForCausalLM", "ForSeq2SeqLM"),
    "image-text-to-text": ("ForImageTextToText",),
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "fill-mask": ("ForMaskedLM",),
    "feature-extraction": ("",),
    "image-classification": ("ForImageClassification",),
    "image-segmentation": ("ForSemanticSegmentation", "ForImageSegmentation"),
    "object-detection": ("ForObjectDetection",),
    "audio-classification": ("ForAudioClassification",),
    "automatic-speech-recognition": ("ForSpeechSeq2Seq", "ForCTC"),
}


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
        target = _by_name(name)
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
    ours, sys.argv = sys.argv, [source]  # or its argparse would read our arguments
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
        remedy = "Name a module, or a function that builds one without arguments. For a whole script, use vramplan run."
        raise Error(f"{source}:{attribute} failed with {type(error).__name__}: {_gist(error)}. {remedy}") from error
    finally:
        sys.argv = ours
    module, inputs = built if isinstance(built, tuple) and len(built) == 2 else (built, ())
    if not isinstance(module, nn.Module):
        raise Error(f"{source}:{attribute} gave {type(module).__name__}. Return a module, or it and its inputs.")
    if isinstance(inputs, Mapping):
        return Target(module, (), inputs)
    return Target(module, inputs if isinstance(inputs, tuple) else (inputs,), {})


def _by_name(name: str) -> Target:
    """Only config.json is fetched."""
    try:
        transformers = import_module("transformers")
    except ModuleNotFoundError:
        remedy = "For your own code, write package.module:function."
        raise Error(f"{name} is taken for a Hub id, which needs pip install transformers. {remedy}") from None
    try:
        values = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).to_dict()
    except (OSError, ValueError) as error:
        remedy = "Give a Hub id or a folder whose model transformers has built in, or package.module:function."
        raise Error(f"transformers can't read the config of {name}: {_gist(error)}. {remedy}") from error
    if values.get("quantization_config"):
        warnings.warn(f"{name} is stored quantised, but is captured unquantised. Estimate with quantize.", stacklevel=2)
    return from_config(values, f"The config of {name}")


def from_config(values: Mapping[str, Any], subject: str, task: str | None = None) -> Target:
    """With the head for `task`, or else the one that it was saved with. Only transformers' own code runs."""
    transformers, family = import_module("transformers"), values["model_type"]
    remedy = "Update transformers, or capture the model from a function of your own."
    if family not in transformers.CONFIG_MAPPING:
        raise Error(
            f"{subject} has model_type {family!r:.40}, which transformers {transformers.__version__} lacks. {remedy}"
        )
    try:
        config = transformers.CONFIG_MAPPING[family].from_dict(_without_code(values))
        kind = _model_class(transformers, config, task)
        with torch.device("meta"):
            module = kind._from_config(config)
        inputs = _usual_inputs(module, config)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{subject} made transformers fail with {type(error).__name__}: {_gist(error)}. {remedy}"
        ) from error
    if kind.__name__.endswith(_PREDICTS_TOKENS):
        module.register_forward_pre_hook(_as_trainer_calls_it, with_kwargs=True)
    return Target(module, (), inputs)


def _without_code(values: Mapping[str, Any]) -> dict[str, Any]:
    """Less the keys with which a config has transformers fetch code or weights."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not _FETCHES.search(str(key))
    }


def _model_class(transformers: Any, config: Any, task: str | None) -> Any:
    def for_task(name: str) -> Any:
        mappings = (getattr(transformers, f"AutoModel{each}")._model_mapping for each in _AUTO_CLASSES[name])
        found = next((each[type(config)] for each in mappings if type(config) in each), None)
        return found[0] if isinstance(found, tuple) else found

    saved = getattr(transformers, (config.architectures or [""])[0], None)
    if not task and isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
        return saved
    if kind := for_task(task or ("text-generation" if config.architectures else "feature-extraction")):
        return kind
    known = ", ".join(filter(for_task, _AUTO_CLASSES))
    raise Error(f"transformers has no {config.model_type} for {task or 'the saved head'}. Set task to one of: {known}.")


def _usual_inputs(module: Any, config: Any) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    takes = inspect.signature(module.forward).parameters
    tokens = min(_TOKENS, getattr(config.get_text_config(), "max_position_embeddings", None) or _TOKENS)
    two_towers = "return_loss" in takes and hasattr(config, "vision_config")
    if module.main_input_name == "input_ids":
        inputs["input_ids"] = torch.ones(2, tokens, dtype=torch.long)
    if module.main_input_name == "pixel_values" or two_towers:
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None) or 224
        size = side if isinstance(side, list | tuple) else (side, side)
        inputs["pixel_values"] = torch.zeros(2, getattr(vision, "num_channels", 3), *size, dtype=module.dtype)
    if module.main_input_name in ("input_values", "input_features"):
        inputs[module.main_input_name] = torch.zeros(
            2, *_audio_shape(module.main_input_name, config), dtype=module.dtype
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes and "pixel_mask" not in takes:
        inputs["decoder_input_ids"] = torch.ones(2, tokens // 2, dtype=torch.long)
    return inputs


def _audio_shape(name: str, config: Any) -> tuple[int, ...]:
    """Of one sample: a spectrogram of the length that the model fixes, or else ten seconds."""
    encoder = getattr(config, "encoder_config", config)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper
        return config.num_mel_bins, 2 * config.max_source_positions
    if hasattr(config, "frequency_stride"):  # the audio spectrogram transformer
        return config.max_length, config.num_mel_bins
    if name == "input_values":
        return (config.audio_channels, _SAMPLES) if hasattr(config, "audio_channels") else (_SAMPLES,)
    widths = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    return _FRAMES, next((getattr(encoder, each) for each in widths if hasattr(encoder, each)), 80)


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
