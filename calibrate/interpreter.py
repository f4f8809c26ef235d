"""The Python whose PyTorch is measured: this one, or a training environment's, into which nothing is installed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from calc.core.errors import Error

OLDEST_PYTHON = (3, 10)  # that the modules which children import are written for
_PATIENCE_SECONDS = 60
_IN_AN_ENVIRONMENT = ("bin/python", "Scripts/python.exe", "python.exe")
# With -c the current folder comes first on the path, where a user's own torch.py or json.py may lie.
_WITHOUT_CURRENT_FOLDER = "import sys; sys.path[:] = filter(None, sys.path)"
_DESCRIBE = f"""{_WITHOUT_CURRENT_FOLDER}
import importlib.util, json
print("\\n" + json.dumps([sys.version_info[:2], sys.path, bool(importlib.util.find_spec("torch"))]))
"""
# Only this package is lent. Our site-packages on the path would put our NumPy under their PyTorch.
_RUN_MODULE = f"""{_WITHOUT_CURRENT_FOLDER}
import importlib.util, runpy
spec = importlib.util.spec_from_file_location("calibrate", sys.argv.pop(1))
sys.modules["calibrate"] = importlib.util.module_from_spec(spec)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    path: tuple[str, ...]  # its `sys.path`
    has_torch: bool
    is_ours: bool = False

    def version(self, distribution: str) -> str | None:
        """Read afresh each time and without an import, so that a daemon notices an upgrade at no cost."""
        return next((each.version for each in metadata.distributions(name=distribution, path=list(self.path))), None)

    def command(self, module: str, *arguments: str) -> list[str]:
        """Runs a module of this package, which may import only the standard library and the framework."""
        package = str(Path(__file__).with_name("__init__.py"))
        return [self.executable, "-c", _RUN_MODULE, package, module, *arguments]

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": os.pathsep.join(self.path)} if self.is_ours else {"PYTHONDONTWRITEBYTECODE": "1"}


def find_interpreter(typed: str | None = None) -> Interpreter:
    """`typed` is a Python, by its path or its name, or an environment's folder. None is the one that runs this."""
    if typed is None:
        return Interpreter(sys.executable, tuple(sys.path), find_spec("torch") is not None, is_ours=True)
    remedy = "give --python the Python that you train with, such as .venv/bin/python"
    place = os.path.expanduser(typed)  # noqa: PTH111 (a Path would drop the "./" that keeps `which` off the PATH)
    candidates = [place, *(str(Path(place, each).absolute()) for each in _IN_AN_ENVIRONMENT if typed)]
    if not (found := next(filter(None, map(shutil.which, candidates)), None)):
        raise Error(f"There is no Python at {typed!r}; {remedy}.")
    executable = str(Path(found).absolute())  # not resolved: a virtual environment's Python is a link out of it
    try:
        printed = subprocess.check_output(
            [executable, "-B", "-c", _DESCRIBE],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_PATIENCE_SECONDS,
        )
        (major, minor), path, has_torch = json.loads(printed.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        raise Error(f"{executable} does not run as Python 3; {remedy}.") from None
    if (major, minor) < OLDEST_PYTHON:
        raise Error("{} is Python {}.{}; measuring needs {}.{} or later.".format(found, major, minor, *OLDEST_PYTHON))
    return Interpreter(executable, tuple(path), has_torch)
