"""Which devices `--gpu` means, and the software that would measure them."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from calc.core.errors import Error, did_you_mean
from calc.core.units import parse_version
from calc.devices import HOST, LocalCard, local_cards, nvml
from calc.devices.catalogue import host, usual_threads
from calc.devices.names import spelling
from calc.devices.profiles.records import Device
from calibrate.children import ChildFailed, Children
from calibrate.frameworks import FRAMEWORKS, PYTORCH, Framework
from calibrate.interpreter import Interpreter
from calibrate.messages import CudaDevice, Survey, Task

ALL = "all"
OLDEST_TORCH = (2, 0)  # the first that counts the bytes requested, from which the probes read workspaces
_SURVEY = Task("calibrate.frameworks.pytorch:survey")


@dataclass(frozen=True)
class Target:
    label: str  # "cuda:0" or "cpu"
    device: Device
    python: Interpreter

    def __str__(self) -> str:
        return self.label if self.on_host else f"{self.label} ({self.device.name})"

    @property
    def on_host(self) -> bool:
        return self.device.kind == "cpu"

    def versions(self, allocator: str) -> dict[str, str | None]:
        """Those that are cheap to read. A profile is stale once one of them changes."""
        frameworks = {
            each.distribution: self.python.version(each.distribution) for each in (PYTORCH, FRAMEWORKS[allocator])
        }
        return frameworks if self.on_host else {"driver": nvml.driver_version(), **frameworks}

    def software(self, allocator: str) -> dict[str, str | None]:
        software = {**self.versions(allocator), "system": platform.system() or None}
        with suppress(metadata.PackageNotFoundError):
            software["vramplan"] = metadata.version("vramplan")
        return software


def find_targets(typed: Sequence[str], children: Children) -> list[Target]:
    _require_torch(children.python)
    names = _listed(typed)
    gpus = _gpus(children) if any(name.lower() != HOST for name in names) else []
    chosen = [target for name in names for target in _choose(name, gpus, children.python)]
    return list({target.label: target for target in chosen}.values())


def parse_allocators(typed: Sequence[str], python: Interpreter) -> list[str]:
    by_spelling = {spelling(name): name for name in FRAMEWORKS}
    chosen = []
    for name in _listed(typed):
        if not (allocator := by_spelling.get(spelling(name))):
            hint = f"{did_you_mean(name, FRAMEWORKS)} Choose from {', '.join(FRAMEWORKS)}."
            raise Error(f"The allocator {name!r} can't be measured.{hint}")
        if not _installed(framework := FRAMEWORKS[allocator], python):
            raise Error(f"Measuring {allocator} needs its GPU build; run `pip install {framework.distribution}`.")
        chosen.append(allocator)
    return list(dict.fromkeys(chosen))


def choose_allocators(asked: Sequence[str], target: Target) -> list[str]:
    """Those asked for, or else every one that the device can be measured with."""
    if target.on_host:
        if set(asked) - {"pytorch"}:
            raise Error("Host memory is measured with PyTorch's own allocator only; leave --allocator out.")
        return ["pytorch"]
    impossible = () if platform.system() == "Linux" else ("pytorch-expandable",)
    return list(asked) or [
        name for name, each in FRAMEWORKS.items() if _installed(each, target.python) and name not in impossible
    ]


def match_by_name(devices: Sequence[CudaDevice], cards: Sequence[LocalCard], visible: str | None) -> list[str]:
    """The UUIDs, where PyTorch tells none, or for a MIG slice its parent's. Cards of one name keep their order."""
    unclaimed = list(cards)
    if visible is not None:
        entries = [entry.strip() for entry in visible.split(",")]
        named = [
            card for entry in entries for at, card in enumerate(cards) if entry == str(at) or _is(entry, card.uuid)
        ]
        unclaimed = named + [card for card in cards if card not in named]
    uuids = []
    for device in devices:
        if not (card := next((card for card in unclaimed if card.name == device.name), None)):
            raise Error(f"The driver tells nothing of {device.name}; check that `nvidia-smi` shows its memory.")
        unclaimed.remove(card)
        uuids.append(card.uuid)
    return uuids


def _listed(typed: Sequence[str]) -> list[str]:
    """An option may be repeated, or hold several values with commas between."""
    return [name.strip() for each in typed for name in each.split(",")]


def _require_torch(python: Interpreter) -> None:
    if not python.has_torch:
        raise Error(
            f"Measuring needs PyTorch, and {python.executable} has none; "
            "give the Python that you train with as --python PATH, or run `pip install torch`."
        )
    version = python.version(PYTORCH.distribution)
    if (parse_version(version or "") or OLDEST_TORCH) < OLDEST_TORCH:
        raise Error("Measuring needs PyTorch {}.{} or later, and this is {}.".format(*OLDEST_TORCH, version))


def _installed(framework: Framework, python: Interpreter) -> bool:
    # `find_targets` looks for PyTorch.
    return framework.name == PYTORCH.name or python.version(framework.distribution) is not None


def _gpus(children: Children) -> list[Target]:
    with nvml.session():
        survey, cards = _survey(children), local_cards()
        uuids = [card.uuid for seen in survey.devices for card in cards if seen.uuid and card.uuid.endswith(seen.uuid)]
        if len(uuids) != len(survey.devices):
            uuids = match_by_name(survey.devices, cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return [
            Target(f"cuda:{ordinal}", _device(seen, nvml.read_card(uuid)), children.python)
            for ordinal, (seen, uuid) in enumerate(zip(survey.devices, uuids, strict=True))
        ]


def _survey(children: Children) -> Survey:
    try:
        survey: Survey = children.call_first(_SURVEY)
    except ChildFailed as failure:
        raise Error(f"Starting PyTorch {failure}; install a build of it that works with this driver.") from None
    if not survey.cuda:
        raise Error("This PyTorch was built without CUDA; install a CUDA build of it, or run `calibrate --gpu cpu`.")
    if not survey.devices:
        raise Error("PyTorch sees no GPU; check CUDA_VISIBLE_DEVICES, and that the driver is new enough for it.")
    return survey


def _device(seen: CudaDevice, card: LocalCard) -> Device:
    return Device(
        kind="gpu",
        name=card.name,
        uuid=card.uuid,
        total_bytes=card.total_bytes,
        usable_bytes=seen.usable_bytes,
        compute_capability=seen.compute_capability,
        multiprocessors=seen.multiprocessors,
        threads_per_multiprocessor=seen.threads_per_multiprocessor or usual_threads(seen.compute_capability),
    )


def _host(python: Interpreter) -> Target:
    memory = host()
    device = Device(
        kind="cpu",
        name=HOST,
        uuid=platform.node() or HOST,
        total_bytes=memory.total_bytes,
        usable_bytes=memory.usable_bytes,
        compute_capability=memory.compute_capability,
        multiprocessors=memory.multiprocessors,
        threads_per_multiprocessor=memory.threads_per_multiprocessor,
    )
    return Target(HOST, device, python)


def _choose(typed: str, gpus: list[Target], python: Interpreter) -> list[Target]:
    name = typed.lower()
    if name in (HOST, ALL):
        return gpus if name == ALL else [_host(python)]
    ordinal = re.fullmatch(r"(?:cuda|gpu)?[: ]?(\d)|(?:cuda|gpu)[: ]?(\d+)|cuda", name)
    if ordinal:
        found = [gpu for gpu in gpus if gpu.label == f"cuda:{ordinal[1] or ordinal[2] or 0}"]
    else:
        found = [gpu for gpu in gpus if _is(typed, gpu.device.uuid) or _is_called(typed, gpu.device.name)]
    if not found:
        raise Error(f"There is no GPU {typed!r} here; choose {', '.join(map(str, gpus))}, {ALL} or {HOST}.")
    return found


def _is(prefix: str, uuid: str) -> bool:
    return len(prefix) > len("GPU-") and uuid.lower().startswith(prefix.lower())


def _is_called(typed: str, name: str) -> bool:
    return len(spelling(typed)) > 1 and spelling(typed) in spelling(name)
