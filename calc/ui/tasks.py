"""What people do with a language model, as one choice in place of a mode and a loop."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from calc.scenario import GGUF_LOOPS, GGUF_MIXES
from calc.ui import state, widgets
from calc.ui.query import Draft
from calc.ui.state import Settings

LOOKS: Mapping[str, Any] = {"width": "stretch", "label_visibility": "collapsed"}

_USUAL_RANK = "16"


class Task(NamedTuple):
    label: str
    settings: Settings


TASKS = {
    "fine-tune": Task("Fine-tune", {"mode": "train", "loop": "", "generate": ""}),
    "generate": Task("Generate", {"mode": "infer", "loop": "", "generate": "256"}),
    "serve": Task("Serve", {"mode": "infer", "loop": "vllm", "generate": ""}),
    "gguf": Task("GGUF", {"mode": "infer", "loop": "llama.cpp", "generate": "", "quantize": "q4_k_m"}),
}
METHODS = {
    "full": Task("Full", {"lora": "", "quantize": ""}),
    "lora": Task("LoRA", {"lora": _USUAL_RANK, "quantize": ""}),
    "qlora": Task("QLoRA", {"lora": _USUAL_RANK, "quantize": "int4-double"}),
}


def task_of(draft: Draft) -> str:
    if draft.values.get("loop") in GGUF_LOOPS:
        return "gguf"
    return "fine-tune" if draft.values["mode"] == "train" else "serve" if draft.values.get("loop") else "generate"


def picker(draft: Draft) -> None:
    widgets.segments("activity", "Task", _labels(TASKS), task_of(draft), save=_choose_task, **LOOKS)
    if task_of(draft) == "fine-tune":
        method = "full" if not draft.values.get("lora") else "qlora" if draft.values.get("quantize") else "lora"
        widgets.segments("method", "Method", _labels(METHODS), method, save=_choose_method, **LOOKS)


def _labels(tasks: Mapping[str, Task]) -> dict[str, str]:
    return {name: task.label for name, task in tasks.items()}


def _choose_task(name: str) -> None:
    """Quantised weights don't train, so fine-tuning them brings adapters."""
    if state.settings().get("quantize") in GGUF_MIXES and name != "gguf":
        state.update({"quantize": ""})
    settings = state.settings()
    needs_adapters = name == "fine-tune" and "quantize" in settings and "lora" not in settings
    state.update({**TASKS[name].settings, **({"lora": _USUAL_RANK} if needs_adapters else {})})


def _choose_method(name: str) -> None:
    """A rank that was typed stays."""
    changes = METHODS[name].settings
    state.update({**changes, "lora": changes["lora"] and state.settings().get("lora", changes["lora"])})
