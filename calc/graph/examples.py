"""A gallery of well-known models, for those who have no file."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from calc.core.bundled import DATA
from calc.core.errors import Error, did_you_mean
from calc.graph.files import read_path
from calc.network.model import Model


@cache
def _titles() -> Mapping[str, str]:
    """By short name, which is the file's."""
    lines = (DATA / "gallery" / "titles.csv").read_text(encoding="utf-8").splitlines()[1:]
    return {name: title for name, _, title in (line.partition(",") for line in lines)}


def gallery() -> dict[str, Path]:
    """The bundled graphs without weights, and the language models' configs, by title. The first is the opening one."""
    files = {path.stem: path for path in (DATA / "gallery").iterdir()}
    return {title: files[name] for name, title in _titles().items()}


def gallery_names() -> tuple[str, ...]:
    return tuple(_titles())


def example(name: str) -> Model:
    """A model from the gallery, by its title or short name: `ResNet-50`, `resnet50`, `bert`."""
    typed = _plain(name)
    spellings = {short: (_plain(short), _plain(title)) for short, title in _titles().items()}
    matches = [short for short, known in spellings.items() if typed in known] or [
        short for short, known in spellings.items() if len(typed) > 2 and any(typed in each for each in known)
    ]
    if len(matches) > 1:
        raise Error(f"{name!r} could be {' or '.join(matches)}. Choose one.")
    if not matches:
        nearest = did_you_mean(name, spellings, most=3) or " It has models such as resnet50, bert_base and qwen3_8b."
        raise Error(f"The gallery has no {name!r}.{nearest} A Hub id has an owner, like Qwen/Qwen3-8B.")
    title = _titles()[matches[0]]
    return read_path(gallery()[title], title)


def stand_in_for(model_id: str) -> str:
    """A sentence to end the Hub's refusal with, where the gallery has that model."""
    typed = _plain(model_id.partition("/")[2])
    known = ((name, title) for name, title in _titles().items() if typed.startswith(_plain(title)))
    return next((f" The gallery's {title} needs no Hub: choose {name}." for name, title in known), "")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
