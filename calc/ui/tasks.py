"""What people do with a language model, as one choice in place of a mode and a loop."""

from typing import NamedTuple

from calc.ui import state, widgets
from calc.ui.query import Draft
from calc.ui.state import Settings


class Task(NamedTuple):
    label: str
    settings: Settings


TASKS = {
    "fine-tune": Task("Fine-tune", {"mode": "train", "loop": "", "generate": ""}),
    "generate": Task("Generate", {"mode": "infer", "loop": "", "generate": "256"}),
    "serve": Task("Serve", {"mode": "infer", "loop": "vllm", "generate": ""}),
}


def task_of(draft: Draft) -> str:
    return "fine-tune" if draft.values["mode"] == "train" else "serve" if draft.values.get("loop") else "generate"


def picker(draft: Draft) -> None:
    labels = {name: task.label for name, task in TASKS.items()}
    widgets.segments(
        "task", "Task", labels, task_of(draft), save=_choose, width="stretch", label_visibility="collapsed"
    )


def _choose(name: str) -> None:
    state.update(TASKS[name].settings)
