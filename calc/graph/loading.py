"""The one place where a name becomes a model, for the API, the commands and the page."""

import os
import re
from pathlib import Path

from calc.core.errors import Error
from calc.graph.examples import example, gallery, stand_in_for
from calc.graph.files import read_bytes, read_path
from calc.network.model import Model
from calc.sources.perceptron import mlp
from calc.sources.transformers.hub import NotFetched, fetch_config, is_hub_id, looks_like_id

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_WIDTHS = re.compile(r"[\d\s,x×>-]+")


def load(source: Source, name: str | None = None) -> Model:
    """Read a model without its weights, from whatever the command line takes.

        calc.load("model.onnx")  # an ONNX file, a capture, a config.json or its folder; or their bytes
        calc.load("Qwen/Qwen3-8B")  # a Hub id
        calc.load("resnet50")  # the gallery's
        calc.load("784,100,10")  # a fully connected network

    A path that exists wins. `name` is what results call the model. Any bad input raises `calc.Error`.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return read_bytes(source, name)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"A model is loaded from a path or from bytes, not from {type(source).__name__}.")
    if not isinstance(source, str) or _is_path(source):
        return read_path(source, name)
    try:
        model = named(source)
    except Error as error:
        if "/" in source or _WIDTHS.fullmatch(source):
            raise
        raise Error(f"There is no file {source!r}. {error}") from None
    model.name = name or model.name
    return model


def named(name: str) -> Model:
    """As `load`, but never from a local path, so that a page's visitor can't read the server's files."""
    if is_remote(name):
        return _from_hub(name)
    return mlp(name) if _WIDTHS.fullmatch(name) else example(name)


def is_remote(name: str) -> bool:
    return "/" in name and name not in gallery()  # a title can hold a slash


def _is_path(typed: str) -> bool:
    if os.path.lexists(typed) or not typed.isprintable() or Path(typed).suffix.lower() in (".onnx", ".json"):
        return True
    return Path(typed).name != typed and typed not in gallery() and not is_hub_id(typed)


def _from_hub(model_id: str) -> Model:
    if not looks_like_id(model_id):
        raise Error(f"{model_id!r} is not a Hub id. Write it as owner/name, like Qwen/Qwen3-8B.")
    try:
        return read_path(fetch_config(model_id), model_id)
    except NotFetched as error:
        raise NotFetched(f"{error}{stand_in_for(model_id)}") from None
