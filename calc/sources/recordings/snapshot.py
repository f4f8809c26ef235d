"""What `torch.cuda.memory._dump_snapshot` wrote, as a recording whose only operator is `empty`."""

import io
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NoReturn

from calc.core.errors import Error
from calc.core.gc_pause import gc_paused
from calc.sources.recordings.recording import VERSION, Recording, run_from

LARGEST_FILE = 1 << 30

_OPENING = re.compile(rb"\x80[\x02-\x05].{0,24}(segments|device_traces)", re.DOTALL)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_PLUMBING = re.compile(r"(^|/)(torch|lib/python3[.\d]*(?!.*-packages/))/|^<|(?<!\.py)$")
_EMPTY = {"operator": "empty", "names": (), "inputs": (), "options": {}}

Entry = Mapping[str, Any]


class _PlainData(pickle.Unpickler):
    """Without classes and functions a pickle can run nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(name)


def is_snapshot(head: bytes) -> bool:
    return bool(_OPENING.match(head))


@gc_paused()
def read_snapshot(content: bytes, subject: str) -> Recording:
    try:
        snapshot = _PlainData(io.BytesIO(content)).load()
        histories = snapshot.get("device_traces") or [[]]
        device = max(range(len(histories)), key=lambda each: len(histories[each]))
        if not histories[device] and snapshot["segments"]:
            device = max(snapshot["segments"], key=lambda segment: segment["total_size"])["device"]
        segments = [each for each in snapshot["segments"] if each["device"] == device]
        run = _Reader().read(histories[device] if device < len(histories) else [], segments)
        expandable = any(each.get("is_expandable") for each in segments)
        recording = Recording(VERSION, subject, None, (run_from(run | {"expandable_segments": expandable}),))
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError, MemoryError):
        remedy = "Write it again with torch.cuda.memory._dump_snapshot."
        raise Error(f"{subject} is a damaged memory snapshot, or holds more than plain data. {remedy}") from None
    if not run["storages"]:
        raise Error(f"{subject} holds no allocation. Call torch.cuda.memory._record_memory_history() before the job.")
    return recording


class _Reader:
    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._storages: list[dict[str, Any]] = []
        self._live: dict[int, int] = {}  # storages by address
        self._lines: dict[str, int] = {}
        self._streams: dict[int, int] = {0: 0}
        self._made_in: dict[int, str] = {}  # the phase of each storage that this step made
        self._phase = "forward"

    def read(self, history: Sequence[Entry], segments: Sequence[Entry]) -> dict[str, Any]:
        earlier = _from_before(history, segments)
        for entry in earlier:
            self._allocate(entry, in_history=False)
        for entry in history:
            if entry["action"] in ("alloc", "oom"):
                self._allocate(entry, in_history=True)
            if entry["action"] in ("free_completed", "oom"):
                self._events.append({"free": self._live.pop(entry.get("addr", 0))})
            elif entry["action"] in ("segment_free", "segment_unmap") and not self._events[-1].get("mark"):
                self._events.append({"mark": "empty_cache"})
        ran_out = any(entry["action"] == "oom" for entry in history)
        ending = "out of memory" if ran_out else "no history" if not history else "cut short" if earlier else "snapshot"
        call = _EMPTY | {"outputs": [{"shape": (), "strides": (), "dtype": "uint8"}]}
        found = {"lines": [*self._lines], "storages": self._storages, "events": self._events}
        return {"ending": ending, "calls": [call], **found}

    def _allocate(self, entry: Entry, in_history: bool) -> None:
        frames = [each for each in entry.get("frames", ()) if each["filename"].endswith(".py")]
        files, functions = [each["filename"].replace("\\", "/") for each in frames], {each["name"] for each in frames}
        if in_history:  # autograd's thread has no Python frames
            is_backward = not frames or "backward" in functions
            self._enter("backward" if is_backward else "optimizer" if _in_optimizer(files) else "forward")
        number = self._live[entry.get("addr", 0)] = len(self._storages)
        stream = self._streams.setdefault(entry.get("stream", 0), len(self._streams))
        self._storages.append({"bytes": entry["size"], "stream": stream})
        if functions & {"_apply", "_materialize_copy"}:
            self._storages[-1]["part"] = "weights"
        self._made_in[number] = self._phase
        unknown = "the backward pass" if in_history else "before the history"
        line = self._lines.setdefault(_line(files, frames) or unknown, len(self._lines))
        self._events.append({"call": 0, "line": line, "phase": self._phase, "storages": [number]})

    def _enter(self, phase: str) -> None:
        """What the backward pass leaves for the optimizer is gradients, and what the optimizer leaves is its state."""
        if phase != self._phase and "optimizer" in (phase, self._phase):
            made_in, part = ("backward", "gradients") if phase == "optimizer" else ("optimizer", "optimizer")
            for number in self._live.values():
                if self._made_in.get(number) == made_in:
                    self._storages[number]["part"] = part
            self._events += [{"mark": "step"}] * (self._phase == "optimizer")
            self._made_in.clear()
        self._phase = phase


def _from_before(history: Sequence[Entry], segments: Sequence[Entry]) -> list[Entry]:
    """The blocks that were allocated before the history starts: it frees them, or they are there at its end."""
    found, known = [], set()
    for entry in history:
        if entry["action"] == "free_completed" and entry["addr"] not in known:
            found.append(entry)
        if entry["action"] in ("alloc", "free_completed"):
            known.add(entry["addr"])
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive" and address not in known:
                found.append({**block, "addr": address, "size": block["requested_size"], "stream": segment["stream"]})
            address += block["size"]
    return found


def _in_optimizer(files: Sequence[str]) -> bool:
    """Lightning runs the whole step inside the optimizer's, so only the innermost frames count."""
    outside = next((at for at, file in enumerate(files) if not _PLUMBING.search(file)), len(files))
    return any("torch/optim/" in file for file in files[:outside])


def _line(files: Sequence[str], frames: Sequence[Entry]) -> str:
    """As a dry run writes it: the innermost line outside PyTorch, and the user's own."""
    places: list[str] = []
    for file, frame in zip(files, frames, strict=True):
        installed = _INSTALLED.match(file)
        if not _PLUMBING.search(file) and not (installed and places):
            places.append(f"{file[installed.end() :] if installed else PurePosixPath(file).name}:{frame['line']}")
            if not installed:
                break
    return ", from ".join(places)
