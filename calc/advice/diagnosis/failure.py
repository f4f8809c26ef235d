"""A failure as a reader finds it in a log, and the diagnosis that is made of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from calc.core.notes import Note

Cause = Literal[
    "too large", "fragmentation", "another process", "another library", "capped", "driver", "kv cache", "gpu memory",
    "host memory", "shared memory", "disk", "not memory", "warning", "unknown",
]  # fmt: skip
ProgramName = Literal[
    "pytorch", "mps", "tensorflow", "jax", "xla", "onnxruntime", "tensorrt", "paddle", "vllm", "llama.cpp", "ollama",
    "ctranslate2", "sglang", "tgi",
]  # fmt: skip

ON_GPU: tuple[Cause, ...] = (
    "too large", "fragmentation", "another process", "another library", "capped", "driver", "kv cache", "gpu memory",
)  # fmt: skip
ONLY_INFER: tuple[ProgramName, ...] = (
    "onnxruntime", "tensorrt", "vllm", "sglang", "tgi", "llama.cpp", "ollama", "ctranslate2",
)  # fmt: skip

FIGURE_NAMES = {
    "requested": "The request that failed",
    "capacity": "The card's capacity",
    "allowed": "The program's own cap",
    "allocated": "Allocated: live tensors",
    "private_pools": "Of that, CUDA graphs' pools",
    "idle": "Reserved but unallocated",
    "outside": "This process, outside PyTorch",
    "others": "Other processes",
    "unaccounted": "Unlisted: the context, libraries or other processes",
    "free": "Free",
    "room_under_cap": "Left under the cap",
}


@dataclass(frozen=True)
class Failure:
    position: int  # in `Log.text`
    cause: Cause
    headline: str
    program: ProgramName | None = None  # whose wording it is. Another program may be built on that one
    figures: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    advice: tuple[str, ...] = ()  # in place of the usual advice for the cause
    also: tuple[Cause, ...] = ()  # further causes, the weightiest first
    follows: tuple[Cause, ...] = ()  # an earlier failure with one of these causes would explain this one
    context: int | None = None  # the longest request that a server was set for


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    headline: str
    figures: Mapping[str, int]  # bytes, by a key of FIGURE_NAMES
    notes: tuple[Note, ...]
    advice: tuple[str, ...]
    accounted_for: bool | None = None  # whether the model that was given needs that much; None where nothing tells
    causes: tuple[Cause, ...] = ()  # `cause`, then any others
    program: ProgramName | None = None


def known(**figures: int | None) -> dict[str, int]:
    """Those that the message gave, in the order in which they are shown."""
    return {name: size for name in FIGURE_NAMES if (size := figures.get(name)) is not None}


def need(figures: Mapping[str, int]) -> int:
    """The least that the job's tensors take at their peak."""
    return figures.get("allocated", 0) + figures.get("requested", 0)
