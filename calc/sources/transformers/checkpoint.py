"""What lies beside a config.json, in a folder or on the Hub. Of the weights, only the safetensors headers are read."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from calc.core.errors import Error
from calc.sources.transformers.config import Config
from calc.sources.transformers.names import canonical

_INDEX, _SINGLE, _SIDECAR = "model.safetensors.index.json", "model.safetensors", "hf_quant_config.json"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_USUAL_HEADER = 1 << 17
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# A module's tensors: `q_proj.weight_scale`, bitsandbytes' `q_proj.weight.absmax`, and stacked `down_proj_blocks`.
_TENSOR = re.compile(r"(?P<module>.*\.experts\.\w+_proj)(_(?P<stacked>\w+))?|(?P<owner>.+?)\.(?P<part>weight\..+|\w+)")
_PAYLOADS = (None, "weight", "qweight", "weight_packed", "blocks", "W_q")

Answer = TypeVar("Answer")


class Files(Protocol):
    def file(self, name: str) -> Path | None: ...

    def read_each(
        self, read: Callable[[Callable[[int, int], bytes]], Answer], names: Iterable[str]
    ) -> list[Answer]: ...


class Folder(NamedTuple):
    """As `hub.Repository`, on this machine."""

    path: Path

    def file(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def read_each(self, read: Callable[[Callable[[int, int], bytes]], Answer], names: Iterable[str]) -> list[Answer]:
        def piece(name: str, offset: int, size: int) -> bytes:
            if not (path := self.file(name)):
                raise FileNotFoundError(name)
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(size)

        return [read(partial(piece, name)) for name in names]


class StoredModule(NamedTuple):
    dtype: str = ""  # of its weight, as safetensors names it
    weight_bytes: int = 0
    total_bytes: int = 0  # with scales, zero points and indices

    @property
    def quantised(self) -> bool:
        return self.dtype not in _FLOATS


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    sidecar: Config | None = None  # ModelOpt's hf_quant_config.json
    modules: Mapping[str, StoredModule] = field(default_factory=dict)  # by canonical name; the experts' are summed

    @classmethod
    def of(cls, config: Config, files: Files) -> "Checkpoint":
        """Loaders cast plain weights to the config's type, so the headers are read only where it doesn't say all."""
        sidecar, modules = None, {}
        with suppress(Error):  # out of the Hub's reach, the config still answers
            sidecar = files.file(_SIDECAR)
        quantised = sidecar or config.quantisation_section().values
        if quantised or not any(part.dtype_name() for part in (config, config.section("text_config"))):
            with suppress(Error, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                modules = _modules(files)  # a download may be under way, or have left only LFS pointers
        return cls(
            config, Config.read(sidecar, f"the {_SIDECAR} beside {config.subject}") if sidecar else None, modules
        )

    @property
    def float_type(self) -> str | None:
        """That of most of the weights that are not quantised."""
        sizes: Counter[str] = Counter()
        for each in self.modules.values():
            sizes[each.dtype] += each.weight_bytes
        return next((_FLOATS[dtype] for dtype, _ in sizes.most_common() if dtype in _FLOATS), None)


def _modules(files: Files) -> dict[str, StoredModule]:
    index = files.file(_INDEX)
    shards = sorted({*json.loads(index.read_bytes())["weight_map"].values()}) if index else [_SINGLE]
    modules: dict[str, StoredModule] = {}
    for header in files.read_each(_header, [Path(each).name for each in shards]):
        for name, (dtype, size) in header.items():
            if (match := _TENSOR.fullmatch(name)) and (part := match["stacked"] or match["part"]) != "bias":
                module = canonical(match["module"] or match["owner"])
                known, is_payload = modules.get(module, StoredModule()), part in _PAYLOADS
                modules[module] = StoredModule(
                    dtype if is_payload else known.dtype,
                    known.weight_bytes + size * is_payload,
                    known.total_bytes + size,
                )
    return {name: each for name, each in modules.items() if each.weight_bytes > 0}


def _header(read: Callable[[int, int], bytes]) -> dict[str, tuple[str, int]]:
    """Each tensor's type and bytes. The file begins with the length of a JSON table, and that table."""
    head = read(0, _USUAL_HEADER)
    if (end := 8 + int.from_bytes(head[:8], "little")) > _LARGEST_HEADER:
        raise ValueError("not a safetensors file")
    table = json.loads((head if end <= len(head) else read(0, end))[8:end])
    table.pop("__metadata__", None)
    return {
        name: (str(each["dtype"]), int(each["data_offsets"][1] - each["data_offsets"][0]))
        for name, each in table.items()
    }
