"""Tell what a file holds, and hand it to its source."""

import os
import re
import stat
from pathlib import Path

from google.protobuf.message import DecodeError

from calc.core.errors import Error, did_you_mean
from calc.core.gc_pause import gc_paused
from calc.core.units import format_bytes
from calc.network.model import Model
from calc.sources.capture.file import from_onnx
from calc.sources.capture.model import CapturedModel
from calc.sources.gguf.header import MAGIC
from calc.sources.gguf.loading import from_file
from calc.sources.onnx.model import OnnxModel
from calc.sources.onnx.reading import file_types
from calc.sources.onnx.reading.builder import build, opset_versions
from calc.sources.onnx.reading.stored_tensors import Store
from calc.sources.onnx.reading.validation import damaged
from calc.sources.onnx.reading.wire_format import Buffer, FileBuffer, Truncated, parse_without_weights
from calc.sources.recordings import recording as recordings
from calc.sources.recordings import snapshot
from calc.sources.recordings.model import RecordedModel
from calc.sources.transformers.checkpoint import Files, Folder
from calc.sources.transformers.config import LARGEST_FILE, Config
from calc.sources.transformers.loading import ADAPTER_CONFIG, CONFIG, model_of

_IR_VERSION_TAG = b"\x08"  # every exporter writes this field first
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,64}\{[\s\0]*[\"}]")  # in any Unicode encoding


def read_bytes(source: bytes | bytearray | memoryview, name: str | None) -> Model:
    with memoryview(source) as view, view.cast("B") as content:
        if content[: len(MAGIC)] == MAGIC:
            return from_file(lambda offset, size: bytes(content[offset : offset + size]), name or "model.gguf")
        return _read(content, name or "model.onnx", name or "The file", folder=None)


def read_path(source: str | os.PathLike[str], name: str | None, beside: Files | None = None) -> Model:
    """`beside` is where a config's checkpoint lies, if not in its folder."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own raises where the user is unknown
    try:
        return _read_file(path, name or title_of(path), beside)
    except FileNotFoundError:
        remedy = did_you_mean(path.name, _models_in(path.parent)) or " Check the path."
        raise Error(f"There is no file {path}.{remedy}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(f"{path} can't be read: {reason}. Check the path and its permissions.") from None


def title_of(path: Path) -> str:
    """Every config has the same name, so it goes by its folder's."""
    place = Path(os.path.abspath(path))  # noqa: PTH100 - resolve would follow the Hub cache's links
    return place.parent.name or place.name if place.name in (CONFIG, ADAPTER_CONFIG) else place.name


def _read_file(path: Path, name: str, beside: Files | None = None) -> Model:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        models = _models_in(path) or [f"onnx/{each}" for each in _models_in(path / "onnx")]
        if config := Folder(path).file(CONFIG):
            return _read_config_beside(config, name, models)
        remedy = f"Give one of the files in it: {', '.join(models[:5])}." if models else "Give an .onnx file."
        raise Error(f"{path} is a folder without a config.json. {remedy}")
    if not stat.S_ISREG(status.st_mode):
        raise Error(f"{path} is a device or a pipe, not an ordinary file. Save the model to a file, and give that.")
    with path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            folder = Folder(path.parent)
            return folder.read_each(lambda read: from_file(read, name, path.name, folder), [path.name])[0]
        subject = f"{name}'s {path.name}" if path.suffix == ".json" and name != path.name else name
        beside = beside or (Folder(path.parent) if path.name == CONFIG else None)
        return _read(FileBuffer(file, status.st_size), name, subject, path.parent.resolve(), beside)


def _read_config_beside(config: Path, name: str, exports: list[str]) -> Model:
    """An export's folder has a config too. Unless its family is built here, the export is what is meant."""
    try:
        if (model := _read_file(config, name)).from_config or not exports:
            return model
    except Error:
        if not exports:
            raise
    raise Error(f"{config.parent} is a folder. Give one of the files in it: {', '.join(exports[:5])}.")


def _read(content: Buffer, name: str, subject: str, folder: Path | None, beside: Files | None = None) -> Model:
    if not len(content):
        raise Error(f"{subject} is empty. Export or download the model again.")
    head = bytes(content[: file_types.HEAD_BYTES])
    if _JSON.match(head) or (subject.lower().endswith(".json") and not file_types.by_content(subject, head)):
        if len(content) > LARGEST_FILE:
            raise Error(f"{subject} is too large to be a model's config. Give the config.json beside it.")
        return model_of(name, Config.parse(bytes(content[: len(content)]), subject), beside)
    if recordings.is_recording(head) or snapshot.is_snapshot(head):
        if len(content) > snapshot.LARGEST_FILE:
            raise Error(f"{subject} is over {format_bytes(snapshot.LARGEST_FILE)}. Record fewer steps.")
        read = snapshot.read_snapshot if snapshot.is_snapshot(head) else recordings.from_bytes
        return RecordedModel(name, read(bytes(content[: len(content)]), subject))
    if subject.lower().endswith(".gguf"):
        other = file_types.by_content(subject, head) or f"{subject} is not a GGUF file. Download it again."
        raise Error(other.replace("an ONNX model", "a GGUF file"))
    starts_like_onnx = head.startswith(_IR_VERSION_TAG)
    try:
        if not starts_like_onnx and (mistake := file_types.by_content(subject, head)):
            raise Error(mistake)
        proto, fault = parse_without_weights(content), None
    except DecodeError as error:
        proto, fault = None, error
    if proto is None or not (proto.graph.node or proto.graph.output):
        if mistake := file_types.by_content(subject, head) or file_types.by_name(subject):
            raise Error(mistake)
        if starts_like_onnx and (isinstance(fault, Truncated) or (proto is not None and not proto.HasField("graph"))):
            raise Error(f"{subject} is truncated: it ends in the middle of the model. Download or copy it again.")
        raise Error(f"{subject} is not an ONNX model, or is damaged. Give an .onnx file, or export it again.")
    if recording := from_onnx(proto, subject):
        return CapturedModel(name, recording)
    opsets = opset_versions(proto.opset_import)
    if not opsets and proto.ir_version >= 3:  # they are written after the graph
        raise Error(f"{subject} names no operator set, so it is probably truncated. Download or copy it again.")
    if not proto.graph.output:
        raise damaged("The graph has no outputs.")
    with gc_paused():
        program = build(proto, Store(content, folder))
    return OnnxModel(name, proto, program, opsets.get("", 1))


def _models_in(folder: Path) -> list[str]:
    try:
        return sorted(each.name for each in folder.iterdir() if each.suffix.lower() in (".onnx", ".gguf"))
    except OSError:
        return []
