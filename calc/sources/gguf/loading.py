"""From a GGUF's first bytes, its folder or its repository to a model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath

from calc.core.errors import Error, did_you_mean
from calc.sources.gguf.header import MOST_TENSORS, Header, Read, damaged, read_header
from calc.sources.gguf.model import Gguf, GgufModel, model_of
from calc.sources.hub import NotFetched, Repository
from calc.sources.transformers.checkpoint import Files

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_LABEL = re.compile(
    r"(?<![a-z\d])(UD-)?([IT]?Q\d(_[a-z\d]+)*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z\d])", re.IGNORECASE
)
_USUAL = ("Q4_K_M", "Q8_0")  # what `llama-server -hf` looks for
_MOST_PARTS = 256


def from_file(read: Read, name: str, file: str = "", beside: Files | None = None) -> Gguf:
    """The other parts of a split model lie `beside` this `file`."""
    header = read_header(read, name)
    if header.metadata.get("split.count", 1) in (0, 1):
        return model_of(name, header)
    if not (beside and _PART.search(file)):
        remedy = "Give its Hub name, or the path of a part that lies beside the others under its own name."
        raise Error(f"{name} is one part of a split model, and every part's header counts. {remedy}")
    try:
        return model_of(name, _whole(beside, file, name))
    except FileNotFoundError as missing:
        raise Error(f"{name} is one part of a split model, and {missing} is missing. Download it too.") from None


def from_repository(repository: Repository, sizes: Mapping[str, int]) -> Gguf:
    """The file that the address chooses among these, by its path or its label. Without a choice, the usual one."""
    address, totals = repository.address, defaultdict[str, int](int)
    for path, size in sorted(sizes.items()):
        totals[_first_part(path)] += size
    labels = _labels(totals)
    models = {label: path for label, path in labels.items() if "mmproj" not in path.lower()} or labels
    if address.names_a_gguf:
        path, name = address.path, PurePosixPath(address.path).name
    else:
        label = _chosen(address.label, labels, address.repo) if address.label else _usual(models)
        path, name = labels[label], f"{address._replace(label='')}:{label}"
    try:
        model = model_of(name, _whole(repository, path, name))
    except OSError as error:
        raise repository.refusal(path, error) from None
    if isinstance(model, GgufModel) and len(models) > 1 and not (address.label or address.names_a_gguf):
        model.siblings = dict(sorted(((label, totals[path]) for label, path in models.items()), key=lambda it: it[1]))
    return model


def _whole(files: Files, file: str, subject: str) -> Header:
    count = int(match[1]) if (match := _PART.search(file)) else 1
    if not 0 < count <= _MOST_PARTS:
        raise Error(f"{subject} is split into {count:,} parts, and the limit is {_MOST_PARTS}. Merge them.")
    parts = [_PART.sub(f"-{number:05}-of-{count:05}", file) for number in range(1, count + 1)]
    headers = files.read_each(lambda read: read_header(read, subject), parts)
    tensors, metadata = tuple(each for header in headers for each in header.tensors), headers[0].metadata
    if len(tensors) > MOST_TENSORS or len(tensors) != metadata.get("split.tensors.count", len(tensors)):
        raise damaged(subject, "its parts don't hold the tensors that the first one counts")
    return Header(metadata, tensors)


def _first_part(path: str) -> str:
    return _PART.sub(r"-00001-of-\1", path)


def _labels(paths: Mapping[str, int]) -> dict[str, str]:
    """Each path under its quantisation, or under its whole name where that is not enough to tell it by."""
    labels: dict[str, str] = {}
    for path in sorted(paths, key=len):
        stem = PurePosixPath(_PART.sub("", path)).stem
        found = [match[0].upper() for match in _LABEL.finditer(stem)]
        labels[found[-1] if found and found[-1] not in labels and "mmproj" not in stem.lower() else stem] = path
    return labels


def _usual(labels: Mapping[str, str]) -> str:
    return next((label for usual in _USUAL for label in sorted(labels) if label.endswith(usual)), min(labels))


def _chosen(typed: str, labels: Mapping[str, str], repo: str) -> str:
    """`Q4_K_XL` also finds `UD-Q4_K_XL`, and `latest` is Ollama's word for no choice."""
    if typed == "latest":
        return _usual(labels)
    wanted = re.compile(rf"(^|[-._]){re.escape(typed)}(\.gguf)?$", re.IGNORECASE)
    found = [label for label, path in labels.items() if wanted.search(label) or wanted.search(_PART.sub("", path))]
    if not found:
        known = ", ".join(sorted(labels))
        raise NotFetched(f"{repo} has no {typed}.{did_you_mean(typed, labels)} Choose from {known}.")
    return min(found, key=len)
