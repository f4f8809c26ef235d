"""From the words on the command line to models, scenarios and values."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from calc import graph
from calc.advice import Beside, Reading, adjustable_sizes
from calc.advice.diagnosis.pasted import LONGEST
from calc.advice.searches.sweeps import MOST_POINTS
from calc.cli.flags import Settings
from calc.core.errors import Error, did_you_mean
from calc.core.thousands import ungroup_values
from calc.network.model import Model
from calc.scenario import GGUF_LOOPS, SETTINGS, Scenario
from calc.scenario.kinds import CardName, Count, ImageSize, LayerName, Memory, Text
from calc.scenario.setting import OFF


@dataclass(frozen=True)
class Request:
    """Advice is about the first model."""

    model: Model
    scenario: Scenario
    beside: Beside


def request_from(names: Sequence[str], settings: Settings, swept: str | None = None) -> Request:
    shared = {name: value for name, value in settings.items() if name != "each"}
    shared["shapes"] = dict(map(_shape, settings.get("shapes", ())))
    models = [graph.load(name) for name in names]
    controls = [adjustable_sizes(model) if len(models) > 1 else () for model in models]
    owned = {size for sizes in controls for size in sizes}
    # A size goes to the models that have it. One that none has is left in, to be refused.
    each = [{name: value for name, value in shared.items() if name in sizes or name not in owned} for sizes in controls]
    for text in settings.get("each", ()):
        _apply(text, each)
    if not any("mode" in its for its in each):
        for its in each:
            if _means_training(its, swept):
                its["mode"] = "train"
    first, *others = ((model, Scenario(**_usual(model) | its)) for model, its in zip(models, each, strict=True))
    return Request(*first, others)


def _usual(model: Model) -> dict[str, Any]:
    """One of llama.cpp's settings would otherwise choose that for a model from Ollama's store."""
    return {"loop": model.loops[0]} if model.loops == GGUF_LOOPS[::-1] else {}


def field_from(typed: str) -> str:
    field = typed.strip().lower().lstrip("-").replace("-", "_")
    return "shapes" if field == "shape" else field


def values_from(field: str, words: Sequence[str]) -> list[Any]:
    """`8 16 32`, `8,16,32`, `8..64` (doubling) or `8..64+8`. A comma in an amount of memory is a decimal mark."""
    kind = SETTINGS[field].kind if field in SETTINGS else None  # the sweep itself refuses an unknown field
    separator = r"[,;]"
    if isinstance(kind, Memory):
        separator = r"(?<=[a-zA-Z]),|;"
    elif isinstance(kind, Text) and not isinstance(kind, LayerName | CardName):
        separator = ";"
    elif isinstance(kind, Count | ImageSize):
        words = _ungrouped(words)
    values: list[Any] = []
    for word in (part.strip() for each in words for part in re.split(separator, each) if part.strip()):
        span = re.fullmatch(r"(\d{1,10})\.\.(\d{1,10})(?:\+(\d{1,10}))?", word)
        values += _span(*(int(each or 0) for each in span.groups())) if span else [_value(field, word)]
    return values


def reading_from(typed: str) -> Reading:
    size, equals, memory = typed.partition("=")
    peak, minus, before = memory.partition("-")
    if not equals:
        raise Error(f"{typed!r} is not a reading. Write SIZE=PEAK or SIZE=PEAK-BEFORE, like 540x960=7.8GB-1.8GB.")
    return Reading(size, peak, before if minus else 0)


def pasted_from(file: str | None) -> bytes:
    """The end of a file or of standard input."""
    most = 2 * LONGEST  # an even number, which keeps UTF-16 in step
    if file in (None, "-"):
        if sys.stdin is None:
            raise Error("There is no standard input. Give the file that holds the error message.")
        if sys.stdin.isatty():
            ending = "Ctrl+Z and Enter" if sys.platform == "win32" else "Ctrl+D"
            print(f"Paste the error, then press Enter and {ending}.", file=sys.stderr)
        return _tail(sys.stdin.buffer, most)
    try:
        with Path(file or "").open("rb") as stream:
            return _tail(stream, most)
    except (OSError, ValueError) as error:
        if re.search(r"\s.*(memory|alloc|kill|137|error)|^(oom)?killed$", file or "", re.IGNORECASE | re.DOTALL):
            return os.fsencode(file or "")  # the message itself, in place of a file's name
        reason = getattr(error, "strerror", None) or error
        raise Error(f"{file} can't be read: {reason}. Give a text file with the error, or pipe it in.") from None


def _means_training(settings: Settings, swept: str | None) -> bool:
    """Whoever gives a setting that only training has means training. One that is switched off asks for nothing."""
    conditions = [SETTINGS[swept].when] if swept and swept in SETTINGS else []
    for name, typed in settings.items():
        setting = SETTINGS[name]
        if (value := setting.read(typed)) and value not in (setting.default, OFF):
            conditions += [setting.when, setting.condition_for(value)]
    return any("infer" not in condition.get("mode", ["infer"]) for condition in conditions)


def _ungrouped(words: Sequence[str]) -> list[str]:
    """The words are read together: the comma in `512 1,280` is not the one in `128,256`."""
    return ungroup_values("\n".join(words)).split("\n")


def _tail(stream: BinaryIO, most: int) -> bytes:
    last = b""
    while len(chunk := stream.read(most)) == most:
        last = chunk
    return last + chunk


def _apply(text: str, each: list[dict[str, Any]]) -> None:
    match = re.fullmatch(r"(\d{1,4}):([\w-]+)=(.*)", text, re.DOTALL)
    if not match or not 1 <= int(match[1]) <= len(each):
        raise Error(f"--for takes a model's place from 1 to {len(each)} and a flag, like 1:batch=8, not {text!r}.")
    settings, field = each[int(match[1]) - 1], field_from(match[2])
    if field not in SETTINGS:
        raise Error(f"There is no flag {match[2]!r} to give in --for.{did_you_mean(field, SETTINGS)}")
    if field == "shapes":
        settings[field] = settings[field] | dict([_shape(match[3])])
    else:
        settings[field] = _value(field, match[3])


def _value(field: str, word: str) -> Any:
    """`default` leaves a field unset, unless it is one of its choices. A sweep over a size needs each one said."""
    setting = SETTINGS.get(field)
    can_be_unset = setting and setting.stage != "sizes" and "default" not in setting.choices
    return None if can_be_unset and word.lower() == "default" else word


def _span(first: int, last: int, step: int) -> Sequence[int]:
    if not 1 <= first <= last:
        raise Error(f"{first}..{last} is not a range. Write the smaller number first, from 1, like 8..256.")
    values = range(first, last + 1, step) if step else [first << n for n in range((last // first).bit_length())]
    if len(values) > MOST_POINTS:
        raise Error(f"{first}..{last}+{step} has {len(values):,} values. Take larger steps: {MOST_POINTS} at most.")
    return values


def _shape(typed: str) -> tuple[str, str]:
    name, _, shape = typed.rpartition("=")
    if not name:
        raise Error(f"--shape takes a tensor's name and its shape, like input=1x3x224x224, not {typed!r}.")
    return name, shape
