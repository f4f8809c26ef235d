"""Find an out-of-memory message in pasted text and read its figures."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

from calc.advice.pasted import plain, unspaced
from calc.units import TIB

Source = Literal["pytorch", "tensorflow", "jax", "onnxruntime", "cuda", "host", "killed", "disk", "warning"]


@dataclass(frozen=True)
class Message:
    """Bytes, each None where the message doesn't give it."""

    source: Source
    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None  # includes `allocated`, however the message counts
    private_pools: int | None = None
    process: int | None = None  # all that the failing process holds
    processes: tuple[int, ...] = ()  # listed by id; in a container the failing process is among them
    allowed: int | None = None  # a cap that the program set on itself
    room_under_cap: int | None = None
    node: str | None = None
    shape: tuple[int, ...] | None = None


_SIZE = r"(\d{1,20}(?:\.\d{1,9})?)(bytes?|[kmgtpe]i?b|b)"
_LONGEST_MESSAGE = 3000  # characters, with room for dozens of listed processes
_MOST_MESSAGES = 200
_UNLIMITED = 1024 * TIB  # "no limit" and "not known" are printed as 2**64 bytes
_ELEMENT_BYTES = {
    "double": 8, "int64": 8, "uint64": 8, "complex64": 8, "complex128": 16, "float": 4, "int32": 4, "uint32": 4,
    "half": 2, "bfloat16": 2, "int16": 2, "uint16": 2, "int8": 1, "uint8": 1, "bool": 1,
}  # fmt: skip


def read_message(pasted: str | bytes) -> Message | None:
    """The most telling message in the text. A failure on the GPU is often followed by vaguer ones that it caused."""
    spaced = plain(pasted)
    text = unspaced(spaced)
    for reader in _READERS:
        if message := reader(text):
            return message
    if re.search(_KILLED, spaced):
        return Message("killed")
    if re.search(r"(?<!OutOf)MemoryError|std::bad_alloc|bad allocation|Cannot allocate memory", spaced):
        return Message("host", requested=_size(text, r"unabletoallocate{}"))
    if _search(r"withfreed_by_count=", text):
        return Message("warning", requested=_size(text, r"tryingtoallocate{}withfreed_by_count="))
    return None


def _pytorch(text: str) -> Message | None:
    """Every rank prints a message, and some are cut short: take the first of the fullest."""
    messages = [_pytorch_figures(part) for part in _parts(text, r"(?<!you)triedtoallocate|currentlyallocated:")]
    if not messages and not _search(r"defaultcpuallocator", text):
        messages = [_pytorch_figures(part) for part in _parts(text, r"gpu\d{1,3}(?:;|hasatotal)")]
    fullest = max(messages, key=_figures_in, default=None)
    return fullest if fullest and _figures_in(fullest) else None


def _pytorch_figures(text: str) -> Message:
    allocated = _size(text, r"{}(?:alreadyallocated|isallocated|allocatedbypytorch)", r"currentlyallocated:{}")
    idle = _size(text, r"{}cached", r"{}(?:is)?reservedbypytorchbutunallocated")
    reserved = _size(text, r"{}reservedintotal") if idle is None or allocated is None else allocated + idle
    listed = (_bytes(match) for match in re.finditer(rf"process\d{{1,10}}has{_SIZE}", text, re.IGNORECASE))
    return Message(
        "pytorch",
        requested=_size(text, r"triedtoallocate(?:morethan)?{}", r"requested:{}"),
        capacity=_size(text, r"totalcapaci?tyof{}", r"{}totalcapacity", r"devicelimit:{}"),
        free=_size(text, r"free\(accordingtocuda\):{}", r"{}(?:is)?free(?!\()"),
        allocated=allocated,
        reserved=reserved,
        private_pools=_size(text, r"{}allocatedinprivatepools"),
        process=_known(_size(text, r"thisprocesshas{}")),
        processes=tuple(filter(_known, listed)),
        allowed=_known(_size(text, r"{}allowed", r"memoryfraction\):{}")),
    )


def _tensorflow(text: str) -> Message | None:
    if match := _search(r"oomwhenallocatingtensor(?:with|of)shape\[([\d,]{0,200})\]", text):
        shape = tuple(int(extent) for extent in match[1].split(",") if extent)
        after = text[match.end() :][:200]
        element = _search(rf"^andtype({'|'.join(_ELEMENT_BYTES)})", after)
        requested = prod(shape) * _ELEMENT_BYTES[element[1].lower()] if element else None
        on_host = _search(r"device:cpu:\d|byallocator(?:mkl)?cpu|host_bfc", after)
        return Message("host" if on_host else "tensorflow", requested, shape=shape, allowed=_tensorflow_limit(text))
    failure = rf"allocator\((?P<name>\w{{1,40}})\)ranoutofmemorytryingtoallocate{_SIZE}(?!withfreed_by_count)"
    if match := _search(failure, text):
        source: Source = "host" if _search("cpu|host", match["name"]) else "tensorflow"
        return Message(source, _size(match[0], "toallocate{}"), allowed=_tensorflow_limit(text))
    return None


def _tensorflow_limit(text: str) -> int | None:
    match = _search(r"limit:(\d{1,20})inuse:", text)
    return int(match[1]) if match else None


def _jax(text: str) -> Message | None:
    requested = _size(text, r"outofmemory(?:whiletryingtoallocate|allocating){}")
    return None if requested is None else Message("jax", requested)


def _onnxruntime(text: str) -> Message | None:
    capped = r"availablememoryof(?P<room>\d{1,20})issmallerthanrequestedbytesof"
    match = _search(rf"(?:failedtoallocatememoryforrequestedbufferofsize|{capped})(?P<size>\d{{1,20}})", text)
    if not match:
        return None
    before = text[max(0, match.start() - _LONGEST_MESSAGE) : match.start()]
    nodes = re.findall(r"running(\w{1,80}?)node\.name:'([^']{0,300})'", before, re.IGNORECASE)
    node = "{} {}".format(*nodes[-1]).strip() if nodes else None
    room = int(match["room"]) if match["room"] else None
    return Message("onnxruntime", int(match["size"]), room_under_cap=room, node=node)


def _without_figures(source: Source, pattern: str) -> Callable[[str], Message | None]:
    def read(text: str) -> Message | None:
        return Message(source, _size(text, r"youtriedtoallocate{}")) if _search(pattern, text) else None

    return read


def _cuda(text: str) -> Message | None:
    """TensorFlow logs the driver's refusals as it probes for memory, and carries on."""
    probing = _search(r"withfreed_by_count=", text)
    pattern = (
        r"(?:cuda|hip)(?:runtime)?(?:error|failure)?[\d:()]{0,6}outofmemory|cuda_error_out_of_memory"
        r"|cudaerrormemoryallocation|cu(?:blas|dnn)_status_alloc_failed|torch\.(?:cuda\.)?outofmemoryerror"
        r"|unabletofind(?:anengine|avalidcudnnalgorithm)|failedtogetconvolutionalgorithm|oomwhenallocating"
        r"|resourceexhaustederror.{0,200}failedtoallocatememory"
    )
    return Message("cuda") if not probing and _search(pattern, text) else None


_READERS = (
    _pytorch,
    _tensorflow,
    _jax,
    _onnxruntime,
    _without_figures("host", r"defaultcpuallocator:"),
    _without_figures("disk", r"nospaceleftondevice|diskquotaexceeded|resource_?exhausted.{0,600}(?:savev2|ckpt)"),
    _cuda,
)
_KILLED = (
    r"\bKilled\b|OOMKilled|SIGKILL|oom[-_]kill|(?m:^\s{0,20}(?:zsh: )?killed\b)"
    r"|(?i:(?:exit|return)(?:ed)?[\s_]{0,3}(?:with\s{1,3})?(?:code|status)?[\s:=(]{0,6}(?:137|-9)\b|signal:? 9\b)"
)


def _parts(text: str, start: str) -> Iterator[str]:
    starts = [match.start() for match in re.finditer(start, text, re.IGNORECASE)][:_MOST_MESSAGES]
    for begin, end in zip(starts, [*starts[1:], len(text)], strict=False):
        yield text[begin : min(end, begin + _LONGEST_MESSAGE)]


def _figures_in(message: Message) -> int:
    return sum(isinstance(value, int) for value in vars(message).values())


def _search(pattern: str, text: str) -> re.Match[str] | None:
    return re.search(pattern, text, re.IGNORECASE)


def _size(text: str, *patterns: str) -> int | None:
    """The size that stands for `{}` in the first pattern that matches."""
    matches = (_search(pattern.replace("{}", _SIZE), text) for pattern in patterns)
    return next((_bytes(match) for match in matches if match), None)


def _bytes(match: re.Match[str]) -> int:
    return round(float(match[1]) * (1 << 10 * "bkmgtpe".index(match[2][0].lower())))


def _known(size: int | None) -> int | None:
    return size if size and size < _UNLIMITED else None
