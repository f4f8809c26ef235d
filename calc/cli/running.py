"""`vramplan run`: it runs the user's command, and answers as `estimate` does."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from calc.advice.scripts import run_script
from calc.cli import answers
from calc.cli.flags import Settings
from calc.cli.inputs import Request
from calc.cli.waiting import progress_bar
from calc.core.errors import Error
from calc.core.text import printable
from calc.scenario import Scenario
from calc.sources.recordings.dry_run import ScriptFailed
from calc.sources.recordings.recording import is_recording

_HEAD_BYTES = 4096


def run(command: Sequence[str], place: Settings, output: str | None, form: str, strict: bool) -> int:
    scenario = Scenario(**place)
    answers.check_gate(scenario, strict)
    if output:
        _check(Path(output).expanduser())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the scratch folder goes too
    try:
        with progress_bar("Running") as progress:
            model, limit = run_script(command, scenario, progress)
    except ScriptFailed as failure:
        print(*(f"  | {printable(line)}" for line in failure.last_lines), sep="\n", file=sys.stderr)
        raise
    if output:
        model.save(output)
    return answers.of_a_recording(Request(model, scenario, ()), limit, form, strict)


def _check(path: Path) -> None:
    """Before the slow part. Only a recording is replaced."""
    if not path.parent.is_dir() or path.is_dir():
        raise Error(f"{path} can't be written. Give a file in a folder that is there, like run.vramplan.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not is_recording(file.read(_HEAD_BYTES)):
                raise Error(f"{path} is there already, and is no recording. Give another name, or delete it first.")
