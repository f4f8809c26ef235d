"""What there is to say about one field of Scenario."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, get_args

from calc.core.errors import Error
from calc.scenario.kinds import Choice, Condition, Switch, ValueKind

Stage = Literal["sizes", "network", "trace", "card"]  # of an estimate, in order
STAGES: tuple[Stage, ...] = get_args(Stage)

SERVERS = {"vllm": "vLLM", "llama.cpp": "llama.cpp", "ollama": "Ollama"}  # the loops that are, with their names
OFF = "off"  # as `unset`: leaving the field out is one of its choices


class Group(Enum):
    """A panel of `--help`, and a part of the page's sidebar."""

    JOB = "The job"
    TRAINING = "Training options"
    INFERENCE = "Inference options"
    MACHINE = "GPUs and framework"
    SHAPES = "Other shapes and parts"
    ASSUMPTIONS = "What the export hid"


@dataclass(frozen=True)
class Setting:
    kind: ValueKind
    label: str
    help: str
    group: Group
    stage: Stage  # the first that reads it
    default: Any = None
    unset: str | None = None  # what leaving it out means: a few words, or one of its choices
    when: Condition = field(default_factory=dict)  # elsewhere the page hides it, and Scenario refuses it
    ignored_elsewhere: bool = False  # where `when` fails, Scenario lets it pass
    models: Collection[str] = ()  # the page shows it only for a model with these traits; see ui.query.traits_of
    pytorch_only: bool = False
    sweep: Sequence[Any] = ()  # the values to try, where its kind implies none
    name: str = ""

    @property
    def flag(self) -> str:
        """Without the dashes. `--shape` gives one of the `shapes`."""
        return "shape" if self.name == "shapes" else self.name.replace("_", "-")

    @property
    def choices(self) -> Mapping[str, str]:
        """The labels, by choice."""
        return self.kind.labels if isinstance(self.kind, Choice) else {}

    @property
    def usual_values(self) -> Sequence[Any]:
        """What a sweep tries unless it is told."""
        if isinstance(self.kind, Switch):
            return False, True
        return self.sweep or (*[None] * (self.unset == OFF), *self.choices)

    def read(self, typed: Any) -> Any:
        return self.kind.read(self.name, typed) if typed is not None else copy(self.default)

    def write(self, value: Any) -> str:
        """As a flag or a link spells it; empty for None."""
        return "" if value is None else self.kind.write(value)

    def condition_for(self, value: Any) -> Condition:
        """What this one value needs of the other fields, beyond `when`."""
        return self.kind.when.get(value, {}) if isinstance(self.kind, Choice) else {}

    def check(self, values: Mapping[str, Any]) -> None:
        """Refuse its value among these, which are all the fields', if it does not apply there."""
        name, value = self.name, values[self.name]
        if not value or value == self.default:  # off asks for nothing
            return
        if self.when and not self.ignored_elsewhere:
            self._require(name, self.when, values)
        if condition := self.condition_for(value):
            self._require(f"{name} {value}", condition, values)

    def _require(self, subject: str, condition: Condition, values: Mapping[str, Any]) -> None:
        if failing := unmet(condition, values):
            raise Error(_refusal(subject, self.name, failing[0], condition[failing[0]], values["loop"]))


def setting(kind: ValueKind, label: str, help: str, group: Group, stage: Stage, **more: Any) -> Any:
    """A dataclass field that carries its Setting."""
    declared = Setting(kind, label, help, group, stage, **more)
    if isinstance(declared.default, dict):
        return field(default_factory=dict, metadata={"setting": declared})
    return field(default=declared.default, metadata={"setting": declared})


def unmet(condition: Condition, values: Mapping[str, Any]) -> list[str]:
    """The fields whose values the condition does not allow."""
    return [name for name, allowed in condition.items() if values[name] not in allowed]


def _refusal(subject: str, name: str, other: str, allowed: Collection[Any], loop: str) -> str:
    if other == "mode":
        (mode,) = allowed
        activity = "training" if mode == "train" else "inference"
        return f"{subject} applies to {activity} only. Set mode to {mode}, or leave {name} out."
    if other == "loop" and None in allowed and loop in SERVERS:
        return f"{subject} does not apply under {SERVERS[loop]}. Leave {name} out, or change loop."
    values = (allowed.start, "more") if isinstance(allowed, range) else allowed
    words = ("unset" if each is None else str(each) for each in values)
    return f"{subject} applies only where {other} is {' or '.join(words)}. Change {other}, or leave {name} out."
