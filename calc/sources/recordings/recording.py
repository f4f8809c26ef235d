"""A recording, and its file: gzipped JSON with these fields. docs/scripts.md describes the format."""

import gzip
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

from annotated_types import Interval, Len

from calc.core.errors import Error
from calc.core.gc_pause import gc_paused

VERSION = 1
MOST_BYTES = 1 << 29  # unpacked: about twice a dry run's longest

_OPENING = b'{"vramplan_recording":'

Count = Annotated[int, Interval(ge=0, lt=2**62)]
Extents = Annotated[tuple[Count, ...], Len(max_length=64)]


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Extents
    strides: Extents
    dtype: Annotated[str, Len(max_length=32)]


@dataclass(frozen=True, slots=True)
class Call:
    """An operator on tensors of some layouts. None is a tensor on the host, or one that is left out."""

    operator: str
    names: tuple[str, ...]  # of the argument that each input belongs to
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    options: Mapping[str, bool | int | str | tuple[bool | int, ...]]


@dataclass(frozen=True, slots=True)
class Storage:
    bytes: Count
    part: Literal["weights", "gradients", "optimizer"] | None = None  # otherwise the phase tells
    most_bytes: Count = 0  # where its size follows from made-up values
    stream: Count = 0


@dataclass(frozen=True, slots=True)
class Event:
    """One of three: a call, a free or a mark. A storage is allocated by the first call that names it."""

    call: Count | None = None
    line: Count = 0
    phase: Literal["forward", "backward", "optimizer"] = "forward"
    no_grad: bool = False
    storages: tuple[Count, ...] = ()  # of the call's tensors, inputs first
    free: Count | None = None
    mark: Literal["step", "batch", "empty_cache"] | None = None
    left: Count = 0  # batches that the loader has after this one


@dataclass(frozen=True, eq=False)
class Run:
    # The script ended; its peak repeated; it was waited on long enough; it ran too long. Or how whole a snapshot is.
    ending: Literal["ended", "repeated", "waited", "too long", "snapshot", "cut short", "no history", "out of memory"]
    lines: tuple[str, ...]
    calls: tuple[Call, ...]
    storages: tuple[Storage, ...]
    events: tuple[Event, ...]
    batch: Count | None = None  # that the command was given
    torch_version: str | None = None
    guessed_lines: tuple[Count, ...] = ()  # that count made-up values
    other_frameworks: tuple[str, ...] = ()
    expandable_segments: bool = False
    compile: Literal["default", "reduce-overhead"] | None = None
    tf32: bool = False
    cudnn_benchmark: bool = False

    @property
    def is_snapshot(self) -> bool:
        return self.ending in ("snapshot", "cut short", "no history", "out of memory")

    def allocations(self) -> Iterator[tuple[Event, list[int]]]:
        """Each event, with the storages that it allocates."""
        seen = set[int]()
        for event in self.events:
            new = [each for each in dict.fromkeys(event.storages) if each not in seen]
            seen.update(new)
            yield event, new


@dataclass(frozen=True, eq=False)
class Recording:
    vramplan_recording: int
    program: str
    card: str | None  # that the script saw
    runs: Annotated[tuple[Run, ...], Len(min_length=1)]  # one for each batch


def is_recording(head: bytes) -> bool:
    try:
        return zlib.decompressobj(wbits=31).decompress(head, len(_OPENING)) == _OPENING
    except zlib.error:
        return False


def to_bytes(recording: Recording) -> bytes:
    return gzip.compress(_adapter(Recording).dump_json(recording, exclude_defaults=True), 6, mtime=0)


@gc_paused()
def from_bytes(content: bytes, subject: str) -> Recording:
    """gzip's checksum tells a damaged one."""
    try:
        text = (unpacker := zlib.decompressobj(wbits=31)).decompress(content, MOST_BYTES)
        version = json.JSONDecoder().raw_decode(text[len(_OPENING) :][:32].decode("latin-1"))[0]
        if version != VERSION:
            raise Error(f"{subject} was recorded by a later vramplan. Upgrade vramplan, or run the script again.")
        recording: Recording = _adapter(Recording).validate_json(text)
        if unpacker.eof and all(map(_is_whole, recording.runs)):
            return recording
    except (ValueError, zlib.error):
        pass
    raise Error(f"{subject} is a damaged recording. Run the script again.")


@gc_paused()
def run_from(fields: Mapping[str, Any]) -> Run:
    run: Run = _adapter(Run).validate_python(fields)
    return run


def _is_whole(run: Run) -> bool:
    """Whether all that it refers to is there."""
    layouts = [[*filter(None, (*call.inputs, *call.outputs))] for call in run.calls]
    return (
        any(event.call is not None for event in run.events)
        and all(len(call.names) == len(call.inputs) for call in run.calls)
        and all(len(each.shape) == len(each.strides) for of_call in layouts for each in of_call)
        and all(line < len(run.lines) for line in run.guessed_lines)
        and all(
            (event.free or 0) < len(run.storages) and not event.storages
            if event.call is None
            else event.call < len(layouts)
            and len(event.storages) == len(layouts[event.call])
            and event.line < len(run.lines)
            and max(event.storages, default=0) < len(run.storages)
            for event in run.events
        )
    )


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter  # slow to import

    return TypeAdapter(kind)
