"""The one place where a name becomes a model, for the API, the commands and the page."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from calc.core.errors import Error
from calc.graph.examples import example, gallery, gallery_names, stand_in_for
from calc.graph.files import read_bytes, read_path, title_of
from calc.network.model import Model
from calc.sources.gguf import ollama
from calc.sources.gguf.loading import from_repository
from calc.sources.hub import Address, NotFetched, Repository, is_on_the_hub
from calc.sources.perceptron import mlp
from calc.sources.transformers.config import Config
from calc.sources.transformers.loading import ADAPTER_CONFIG, CONFIG, base_of, lora_settings

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_WIDTHS = re.compile(r"[\d\s,x×>-]+")


def load(source: Source, name: str | None = None) -> Model:
    """Read a model without its weights, from whatever the command line takes.

        calc.load("model.onnx")  # an ONNX file, a capture, a config.json or its folder, or an adapter's folder
        calc.load("Qwen/Qwen3-8B")  # a Hub id, perhaps with @revision, or the address of its page
        calc.load("Qwen/Qwen3-8B-GGUF:Q4_K_M")  # a GGUF there, by its path, or by its name in Ollama's store
        calc.load("resnet50")  # the gallery's
        calc.load("784,100,10")  # a fully connected network

    A path that exists wins. `name` is what results call the model. Any bad input raises `calc.Error`.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return read_bytes(source, name)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"A model is loaded from a path or from bytes, not from {type(source).__name__}.")
    if not isinstance(source, str) or _is_path(source):
        adapter = _adapter_at(Path(os.path.expanduser(source)))  # noqa: PTH111 - Path's own raises for unknown users
        return _adapted(adapter, name or title_of(adapter), _local_base) if adapter else read_path(source, name)
    try:
        model = named(source)
    except Error as error:
        if "/" in source or ollama.is_tagged(source) or _WIDTHS.fullmatch(source):
            raise
        raise Error(f"There is no file {source!r}. {error}") from None
    model.name = name or model.name
    return model


def named(name: str) -> Model:
    """As `load`, but never from a local path, so that a page's visitor can't read the server's files."""
    if name not in gallery_names() and (ollama.manifest_of(name) or (ollama.is_tagged(name) and "/" not in name)):
        return ollama.pulled(name)
    if is_remote(name):
        return _from_hub(name)
    return mlp(name) if _WIDTHS.fullmatch(name) else example(name)


def is_remote(name: str) -> bool:
    return "/" in name and name not in gallery()  # a title can hold a slash


def _is_path(typed: str) -> bool:
    if os.path.lexists(typed) or not typed.isprintable():
        return True
    if is_on_the_hub(typed) or "://" in typed:
        return False
    return Path(typed).suffix.lower() in (".onnx", ".json", ".gguf") or (
        Path(typed).name != typed and typed not in gallery()
    )


def _from_hub(typed: str, may_be_adapter: bool = True) -> Model:
    if not (address := Address.parse(typed)):
        raise Error(f"{typed!r} is not a Hub id. Write it as owner/name, like Qwen/Qwen3-8B.")
    path = PurePosixPath(address.path)
    files = Repository(address, "/".join(path.parent.parts if path.suffix else path.parts))
    if address.names_a_gguf:
        return from_repository(Repository(address), {})
    if address.label or "gguf" in address.repo.lower():  # such a repository may have a config.json too
        if sizes := files.gguf_sizes():
            return from_repository(files, sizes)
        if address.label:
            raise NotFetched(f"{address} has no GGUF file. Leave :{address.label} out, or name a repository of them.")
    try:
        if config := files.file(CONFIG):
            return read_path(config, str(address), files)
        adapter = files.file(ADAPTER_CONFIG) if may_be_adapter else None
    except NotFetched as error:
        raise NotFetched(f"{error}{stand_in_for(address.repo)}") from None
    if not adapter:
        sizes = {}
        with suppress(NotFetched):
            sizes = files.gguf_sizes()
        if sizes:
            return from_repository(files, sizes)
        raise NotFetched(f"{address} has no config.json and no GGUF file: give the model that it was made from.")
    return _adapted(adapter, str(address), lambda base: _from_hub(base, may_be_adapter=False))


def _adapter_at(path: Path) -> Path | None:
    """As in transformers, a folder's own config.json comes first."""
    adapter = path if path.name == ADAPTER_CONFIG else path / ADAPTER_CONFIG
    return adapter if os.path.isfile(adapter) and not os.path.isfile(path / CONFIG) else None  # noqa: PTH113 - it never raises


def _local_base(base: str) -> Model:
    return read_path(base, None) if _is_path(base) else _from_hub(base, may_be_adapter=False)


def _adapted(path: Path, name: str, load_base: Callable[[str], Model]) -> Model:
    """The adapter's base model, which trains with the adapter's settings."""
    try:
        adapter = Config.read(path, f"{name}'s {ADAPTER_CONFIG}")
    except OSError as error:
        raise Error(f"{path} can't be read: {error.strerror}. Check its permissions.") from None
    base, settings = base_of(adapter), lora_settings(adapter)
    try:
        model = load_base(base)
    except Error as error:
        raise Error(f"{name} is an adapter for {base!r:.200}. {error}") from None
    model.name, model.adapter = name, settings
    return model
