"""Read the measurements in data/measured/h200."""

import csv
import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import calc
from calc.devices import Convolution
from calc.devices.kernels.workspace import WorkspaceRules
from calc.network.model import Model

FOLDER = Path(__file__).parents[1] / "measured" / "h200"
LEFT_OUT_RULES = FOLDER / "left_out_rules.json.xz"
FOLDS = 10
_SETTINGS = (
    "mode",
    "precision",
    "batch",
    "image",
    "sequence",
    "optimizer",
    "loss",
    "compile",
    "tf32",
    "cudnn_benchmark",
)
_SETTINGS += ("generate", "loop", "padding", "checkpointing", "lora", "quantize")


class Job(NamedTuple):
    name: str  # of the model
    scenario: calc.Scenario
    measured: dict[str, int]  # the row's other whole numbers, such as `reserved_bytes`
    seconds: dict[str, float]  # and its times, such as `step_seconds`

    @property
    def model(self) -> Model:
        return _model(self.name)


def jobs(table: str = "jobs.csv") -> list[Job]:
    with (FOLDER / table).open(newline="", encoding="utf-8") as file:
        return [_job({key: cell for key, cell in row.items() if cell}) for row in csv.DictReader(file)]


def lines(name: str) -> list[dict[str, Any]]:
    content = (FOLDER / name).read_bytes()
    return [*map(json.loads, (lzma.decompress(content) if name.endswith(".xz") else content).splitlines())]


def released_profiles() -> bytes:
    """What the first release's `calibrate` exported on that card."""
    return lzma.decompress((FOLDER / "profiles.json.xz").read_bytes())


def convolutions() -> Iterator[tuple[str, dict[Convolution, int]]]:
    """For each job, its model and the workspace of each call that went to cuDNN."""
    for job in lines("convolutions.jsonl.xz"):
        layers = [each for each in job["convolutions"] if each["backend"].startswith("Cudnn")]
        if layers:
            yield job["model"], {call: size for layer in layers for call, size in _calls(layer)}


def fold_of(model: str) -> int:
    return zlib.crc32(model.encode()) % FOLDS


def rules_without(model: str) -> WorkspaceRules:
    """Hopper's rules as derived without this model, and the others of its fold."""
    return _left_out_rules()[fold_of(model)]


@cache
def _left_out_rules() -> list[WorkspaceRules]:
    return [WorkspaceRules(**each) for each in json.loads(lzma.decompress(LEFT_OUT_RULES.read_bytes()))]


def _calls(layer: dict[str, Any]) -> Iterator[tuple[Convolution, int]]:
    x, weight, y = (tuple(layer[name]) for name in ("input", "weight", "output"))
    strides, dilations = (tuple(layer[name] * len(x))[: len(x) - 2] for name in ("strides", "dilations"))
    names, dtype = ["forward", "input_gradient"], layer["dtype"]
    if layer["transposed"]:
        x, y, names = y, x, names[::-1]
    rest = layer["groups"], strides, dilations, 4 if dtype == "float32" else 2, layer["channels_last"]
    for direction, name in ("forward", names[0]), ("input-gradient", names[1]), ("weight-gradient", "weight_gradient"):
        if name in layer:
            yield Convolution(direction, x, weight, y, *rest, dtype == "bfloat16"), layer[name]


def _job(row: dict[str, str]) -> Job:
    settings: dict[str, Any] = {key: row.pop(key) for key in _SETTINGS if key in row}
    settings |= {"channels_last": "channels_last" in row, "shapes": json.loads(row.get("shapes", "{}"))}
    scenario = calc.Scenario(**settings, gpu="h200", torch_version="2.11")
    seconds = {key: float(cell) for key, cell in row.items() if key.endswith("_seconds")}
    return Job(row["model"], scenario, {key: int(cell) for key, cell in row.items() if cell.isdigit()}, seconds)


@cache
def _model(name: str) -> Model:
    return calc.load(Path(_unpacked().name, f"{name}.onnx"))


@cache
def _unpacked() -> TemporaryDirectory[str]:
    folder = TemporaryDirectory()
    for name in ("captures.tar.xz", "exports.tar.xz"):
        with tarfile.open(FOLDER / name) as archive:
            archive.extractall(folder.name, filter="data")
    return folder
