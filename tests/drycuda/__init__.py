"""Run commands and functions on pretend cards. README.md lists the cards and what can be planted."""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.drycuda import launcher

ROOT = Path(__file__).resolve().parents[2]
PLANTS = (
    "context_mib",
    "conv_workspace",
    "varied_workspace",
    "others_mib",
    "busy_percent",
    "ledger",
    "hide_process_memory",
    "pid_shift",
    "desktop",
    "wsl",
    "old_nvml",
    "rnn_space",
)


def require():
    """Skip the test where the double can't run. In CI, where a skip would go unnoticed, fail it."""
    if reason := launcher.obstacle():
        import pytest

        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def usable_mib(card):
    """What CUDA offers of a card, before any context."""
    *_, total, kept_by_driver = launcher.CARDS[card].split(",")
    return int(total) - int(kept_by_driver)


def module(name, *arguments):
    """The command that runs a Python module."""
    return [sys.executable, "-m", name, *arguments]


def start(command, *, cards=("a100",), env=None, **keywords):
    """A Popen of the command itself, so that signals reach it, with its output piped as text.

    `env` adds to the environment. A keyword in PLANTS sets that DRYCUDA_ variable; any other goes to Popen.
    """
    require()
    plants = {name: keywords.pop(name) for name in PLANTS if name in keywords}
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        **{f"DRYCUDA_{name.upper()}": 1 if value is True else value for name, value in plants.items()},
        **(env or {}),
    }
    return subprocess.Popen(
        [sys.executable, launcher.__file__, *(f"--card={card}" for card in cards), "--", *map(str, command)],
        env={name: str(value) for name, value in variables.items()},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **keywords},
    )


def run(command, *, check=True, timeout=900, **keywords):
    """As `start`, but wait and return a CompletedProcess. With `check`, a failure raises with the command's output."""
    with start(command, **keywords) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
    if check and process.returncode:
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{stdout}\n{stderr}")
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def call(function, *arguments, **keywords):
    """The result of a module-level function of this repository, called in a fresh process. Keywords go to `run`."""
    # By its path, since `__module__` is "__main__" in a tool.
    name = ".".join(Path(inspect.getfile(function)).resolve().relative_to(ROOT).with_suffix("").parts)
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "call.pickle")
        exchange.write_bytes(pickle.dumps((name, function.__name__, arguments)))
        run(module("tests.drycuda.callee", exchange), **keywords)
        return pickle.loads(exchange.read_bytes())
