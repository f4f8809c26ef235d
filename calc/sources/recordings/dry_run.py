"""Run a command with the guest in its Python, and collect what that recorded."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from calc.core.errors import Error
from calc.core.text import in_a_row
from calc.devices import Card
from calc.sources.recordings.landlock import writes_only_in
from calc.sources.recordings.recording import Run, run_from

_LAST_LINES = 15
_LAUNCHERS = re.compile(r"torchrun|deepspeed|mpirun|srun|horovodrun|torch\.distributed\.(run|launch)")
_ONE_PROCESS = "Run the script as one process, with python. For several GPUs, use estimate with --gpus."
_DOWNLOADS = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "HF_HUB_CACHE": None, "HF_DATASETS_CACHE": None}
# Python imports this as it starts. The user's own file of that name, if they have one, runs too.
_SITECUSTOMIZE = """
import importlib.machinery, importlib.util, os, sys
sys.path.remove(os.path.dirname(__file__))
try:
    spec = importlib.util.spec_from_file_location("vramplan_guest", {guest!r})
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    import vramplan_guest.start
except Exception as error:  # Python would carry on without it, and run the script for real
    sys.exit("A dry run needs Python 3.10 or later, and could not start in this one: %r" % error)
if spec := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""


class ScriptFailed(Error):
    def __init__(self, sentence: str, last_lines: Sequence[str]) -> None:
        super().__init__(sentence)
        self.last_lines = last_lines


def dry_run(command: Sequence[str], card: Card, batch: int | None = None) -> Run:
    """`{batch}` in the command becomes `batch`."""
    words = [word.replace("{batch}", str(batch)) for word in command] if batch else [*command]
    _check(words)
    pace: Mapping[str, Any] | None = {}
    while pace is not None:
        reports, status, last_lines = _run_once(words, card, pace)
        pace = next((each["next_pace"] for each in reports if each["next_pace"]), None)
    return replace(run_from(_only_one(reports, program_of(words), status, last_lines)["run"]), batch=batch)


def program_of(command: Sequence[str]) -> str:
    """The script's or the module's name. Its arguments may hold paths and secrets."""
    names = [Path(word).name for word in command]
    module = [*names[names.index("-m") + 1 :], ""][0] if "-m" in names else ""
    return next((name for name in names if name.endswith((".py", ".sh"))), module or names[0])


def _check(words: Sequence[str]) -> None:
    if not words:
        raise Error("Give the command after two dashes, like: vramplan run --gpu t4 -- python train.py")
    program = Path(words[0]).name
    if _LAUNCHERS.fullmatch(program_of(words[:3]) if "-m" in words[:2] else program) or words[1:2] == ["launch"]:
        raise Error(f"A dry run follows one process, and this command starts several. {_ONE_PROCESS}")
    if re.match(r"\w+=", words[0]):
        raise Error(f"Set {words[0].partition('=')[0]} before vramplan, or start the command with env.")
    if program.endswith(".py") and not shutil.which(words[0]):
        raise Error(f"Start the command with the Python that runs it, like: python {words[0]}")
    if not shutil.which(words[0]):
        raise Error(f"There is no program {words[0]!r}. Give the command as you would type it here.")
    options = words[1 : next((at for at, word in enumerate(words[1:], 1) if not word.startswith("-")), None)]
    if program.startswith("python") and any(re.fullmatch(r"-\w*[IES]\w*", each) for each in options):
        raise Error("Python's -I, -E and -S would keep the dry run out of the script. Leave them out.")


def _run_once(words: Sequence[str], card: Card, pace: Mapping[str, Any]) -> tuple[list[Any], int, list[str]]:
    """Each Python's report, the command's status, and its last lines."""
    with TemporaryDirectory(prefix="vramplan-") as name:
        scratch = Path(name).resolve()
        for folder in ("site", "files", "runs", "tmp"):
            (scratch / folder).mkdir()
        guest = str(Path(__file__).with_name("guest") / "__init__.py")
        (scratch / "site/sitecustomize.py").write_text(_SITECUSTOMIZE.format(guest=guest), encoding="utf-8")
        writable = [*(str(scratch / each) for each in ("runs", "tmp")), "/dev", "/proc", *_downloads()]
        seen = {"name": card.name, "capability": card.compute_capability, "total_memory": card.usable_bytes}
        seen |= {"multi_processor_count": card.multiprocessors}
        orders = {"scratch": str(scratch), "writable": writable, "folder": str(Path.cwd()), "pace": pace}
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(scratch / "site"), os.environ.get("PYTHONPATH")))),
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch / "tmp")),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTORCH_JIT": "0",
            "MPLBACKEND": "agg",
        }
        with writes_only_in(
            [str(scratch), *writable, *_outside_the_project(_cache(), os.getenv("UV_CACHE_DIR"))]
        ) as restrict:
            environment["VRAMPLAN_DRY_RUN"] = json.dumps(orders | {"card": seen, "confined": bool(restrict)})
            status, last_lines = _execute(words, environment, restrict)
        reports = [json.loads(each.read_text(encoding="utf-8")) for each in (scratch / "runs").iterdir()]
    return reports, status, last_lines


def _cache() -> Path:
    """Programs such as uv write here. What Python writes goes to the overlay, since some keep checkpoints here too."""
    return Path(os.getenv("XDG_CACHE_HOME") or "~/.cache")


def _downloads() -> list[str]:
    """They are real and worth keeping, so these folders stay writable."""
    return _outside_the_project(
        *(os.getenv(name) or (usual and _cache() / usual) for name, usual in _DOWNLOADS.items())
    )


def _outside_the_project(*folders: str | Path | None) -> list[str]:
    resolved = (Path(each).expanduser().resolve() for each in folders if each)
    return [str(each) for each in resolved if not Path.cwd().is_relative_to(each)]


def _execute(
    words: Sequence[str], environment: Mapping[str, str], restrict: Callable[[], None] | None
) -> tuple[int, list[str]]:
    """Whatever ends this, nothing that the command started outlives it."""
    with (
        subprocess.Popen(
            words,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            preexec_fn=restrict,
            start_new_session=True,
        ) as process,
    ):
        try:
            last_lines = deque((line.rstrip() for line in process.stdout or () if line.strip(" ^~\n")), _LAST_LINES)
            return process.wait(), [*last_lines]
        finally:
            with suppress(OSError, psutil.Error):
                if os.name == "posix":
                    os.killpg(process.pid, signal.SIGKILL)
                for each in (*(leader := psutil.Process(process.pid)).children(recursive=True), leader):
                    each.kill()


def _only_one(reports: Sequence[Mapping[str, Any]], program: str, status: int, lines: list[str]) -> Mapping[str, Any]:
    if refusal := next((each["refusal"] for each in reports if each["refusal"]), None):
        remedy = _ONE_PROCESS if refusal == "torch.distributed" else "Run the script without it, if it allows that."
        raise ScriptFailed(f"{program} uses {refusal}, which a dry run can't follow. {remedy}", lines)
    if status:
        how = f"was ended by signal {-status}" if status < 0 else f"failed with status {status}"
        advice = (
            "If it works on a GPU, it may use an extension that needs real CUDA, or rely on a value that was made up."
        )
        raise ScriptFailed(f"{program} {how} in the dry run. {advice}", lines)
    used = [each for each in reports if any(storage["bytes"] for storage in each["run"]["storages"])]
    if len(used) > 1:
        raise Error(f"{program} used the card from {len(used)} processes. Give the command of the one that trains.")
    if not used:
        others = [name for each in reports for name in each["run"]["other_frameworks"]]
        cause = f"It uses {in_a_row(others)}, which a dry run can't follow." if others else "Only PyTorch is followed."
        raise ScriptFailed(f"{program} put no PyTorch tensor on the card. {cause} Check that it chooses cuda.", lines)
    return used[0]
