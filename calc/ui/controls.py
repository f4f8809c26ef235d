"""Where each field of Scenario stands on the page, and how a link spells it. Its declaration says the rest."""

from collections.abc import Mapping
from typing import Any

from calc.core.errors import Error
from calc.devices import find_card
from calc.scenario import SETTINGS, Group, Setting
from calc.scenario.kinds import CardName, Shapes

NO_CARD = "none"
UNSET_AS = {"loop": "plain"}  # where a link that is silent means something else


def _members(*groups: Group) -> tuple[Setting, ...]:
    return tuple(each for group in groups for each in SETTINGS.values() if each.group is group)


MODE, SHAPES, CARD, BUDGET = (SETTINGS[name] for name in ("mode", "shapes", "gpu", "budget"))
SIZES = tuple(each for each in _members(Group.JOB) if each.stage == "sizes")
OF_A_LANGUAGE_MODEL = tuple(SETTINGS[name] for name in ("generate", "lora", "quantize"))  # in view, beside its sizes
OF_A_GGUF = tuple(SETTINGS[name] for name in ("loop", "kv_precision"))
ASSUMPTIONS = _members(Group.ASSUMPTIONS)
FOLDS: Mapping[str, tuple[Setting, ...]] = {
    "Precision and optimizer": tuple(each for each in _members(Group.JOB) if each not in (MODE, *SIZES, CARD, BUDGET)),
    **{each.value: _members(each) for each in Group if each not in (Group.JOB, Group.SHAPES, Group.ASSUMPTIONS)},
    "Shapes and assumptions": _members(Group.SHAPES, Group.ASSUMPTIONS),
}

OF_ONE_MODEL = tuple(  # they stay with it when another is chosen
    name
    for name, each in SETTINGS.items()
    if (each.stage in ("sizes", "network") and each is not MODE)
    or each.group is Group.ASSUMPTIONS
    or name in ("gpu_layers", "cpu_experts")
)
IN_VIEW_BESIDE = (MODE, *SIZES, *(SETTINGS[name] for name in ("precision", "quantize")))
OF_A_MODEL_BESIDE = tuple(
    each
    for name, each in SETTINGS.items()
    if name in OF_ONE_MODEL or each in IN_VIEW_BESIDE or each.group is Group.TRAINING or name == "optimizer"
)


def read(setting: Setting, text: str) -> Any:
    """The field's value, or an Error."""
    if isinstance(setting.kind, CardName):
        return None if text == NO_CARD else find_card(text).id
    if isinstance(setting.kind, Shapes):
        return setting.read(dict(map(_shape, filter(str.strip, text.splitlines()))))
    return setting.read(text)


def is_changed(setting: Setting, text: str | None) -> bool:
    """Whether a link's text asks for something other than silence would. These loops come with a task."""
    return text not in (None, setting.write(setting.default), setting.unset, "vllm", "llama.cpp", "trainer")


def _shape(line: str) -> tuple[str, str]:
    tensor, _, shape = line.rpartition("=")
    if not tensor.strip():
        raise Error(f"{line!r} is not a tensor's name and shape. Write one on each line, like input=1x3x224x224.")
    return tensor.strip(), shape
