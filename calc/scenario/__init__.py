"""The job that the user asks about.

`fields` declares each field of `Scenario` once, as a `Setting` whose value is one of the `kinds`. Flags, the page's
controls, links, sweeps and cache keys are all made from `SETTINGS`.
"""

from calc.scenario.fields import (
    ALL_LINEAR,
    CHOICES,
    GGUF_LOOPS,
    GGUF_MIXES,
    NOTHING_FROZEN,
    SETTINGS,
    VLLM_VERSIONS,
    Scenario,
)
from calc.scenario.kinds import LARGEST_EXTENT, MOST_BYTES
from calc.scenario.setting import STAGES, Group, Setting, Stage

__all__ = [
    "ALL_LINEAR",
    "CHOICES",
    "GGUF_LOOPS",
    "GGUF_MIXES",
    "LARGEST_EXTENT",
    "MOST_BYTES",
    "NOTHING_FROZEN",
    "SETTINGS",
    "STAGES",
    "VLLM_VERSIONS",
    "Group",
    "Scenario",
    "Setting",
    "Stage",
]  # fmt: skip
