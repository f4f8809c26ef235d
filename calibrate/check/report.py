"""A check's findings, as tables on the terminal and as a JSON file that is safe to post."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile

from rich.console import Console

from calc.core.errors import Error
from calc.core.units import format_bytes
from calc.devices.profiles.store import write_atomically
from calibrate.check.results import Basis, Figures, Findings, Trial
from calibrate.report import table

FORMAT, VERSION = "vramplan-check", 1
_TITLES = {
    "allocated_bytes": "Allocated",
    "reserved_bytes": "Reserved",
    "process_bytes": "Whole process",
    "step_seconds": "Step time",
}
_MISSING = "-"


def require_writable(path: Path) -> None:
    """So that a wrong path fails now, not after minutes of measuring."""
    try:
        if path.exists():
            with path.open("rb") as file:
                if f'"format": "{FORMAT}"'.encode() not in file.read(100):
                    raise Error(f"{path} exists and is not an earlier report; choose another name with --report.")
        with TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise _unwritable(path, error) from None


def write(path: Path, checked: Sequence[Findings]) -> None:
    devices = [asdict(each) | {"wrongly_fits": sum(trial.wrongly_fits for trial in each.trials)} for each in checked]
    try:
        write_atomically(path, json.dumps({"format": FORMAT, "version": VERSION, "checks": devices}, indent=1) + "\n")
    except OSError as error:
        raise _unwritable(path, error) from None


def show(findings: Findings, out: Console) -> None:
    software = ", ".join(f"{name} {version}" for name, version in findings.software.items() if version)
    profile = f"the profile of {findings.profile_date}" if findings.profile_date else "no profile yet"
    out.print(f"\n{findings.device['name']}, with {profile}", style="bold")
    out.print(software)
    bases: list[Basis] = ["default", "profile"] if findings.profile_date else ["default"]
    for figure in _TITLES:
        if any(_value(job.measured, figure) for job in findings.jobs):
            _show_figure(figure, findings.jobs, bases, out)
    if findings.largest_batches:
        _show_largest_batches(findings, bases, out)
    out.print()
    for trial in (wrong := [trial for trial in findings.trials if trial.wrongly_fits]):
        out.print(f"{_job(trial)} at batch {trial.batch:,} ran out of memory, though vramplan says that it fits.")
    if not wrong:
        out.print("No job that vramplan says fits ran out of memory.")
    if not findings.complete:
        out.print("The check is not complete.")


def _show_figure(figure: str, jobs: Sequence[Trial], bases: Sequence[Basis], out: Console) -> None:
    rows = table(_TITLES[figure], figures=("Batch", "Measured", *map(str.capitalize, bases)))
    errors: dict[Basis, list[float]] = {basis: [] for basis in bases}
    for job in jobs:
        measured, cells = _value(job.measured, figure), []
        for basis in bases:
            predicted = _value(job.predicted[basis], figure)
            cells.append(_against(_amount(predicted, figure), predicted, measured))
            if predicted and measured:
                errors[basis].append(abs(predicted / measured - 1))
        rows.add_row(_job(job), f"{job.batch:,}", _amount(measured, figure) if job.measured else job.outcome, *cells)
    rows.add_row("median error", "", "", *(f"{median(each):.1%}" if each else _MISSING for each in errors.values()))
    out.print()
    out.print(rows, soft_wrap=False)
    if figure == "step_seconds" and not any(errors.values()):
        out.print("No time is predicted, since this device's rates are not known. `calibrate` measures them.")


def _show_largest_batches(findings: Findings, bases: Sequence[Basis], out: Console) -> None:
    title = f"Largest batch in {format_bytes(findings.capacity_bytes)}"
    rows = table(title, figures=("Measured", *map(str.capitalize, bases)))
    for search in findings.largest_batches:
        cells = (_against(f"{batch:,}", batch, search.measured) for batch in search.predicted.values())
        rows.add_row(_job(search.trials[0]), "failed" if search.measured is None else f"{search.measured:,}", *cells)
    out.print()
    out.print(rows, soft_wrap=False)


def _job(trial: Trial) -> str:
    return f"{trial.model} {trial.mode} {trial.precision}"


def _value(figures: Figures | None, figure: str) -> float | None:
    return getattr(figures, figure) if figures else None


def _amount(value: float | None, figure: str) -> str:
    if value is None:
        return _MISSING
    return f"{value * 1000:,.1f} ms" if figure == "step_seconds" else format_bytes(int(value))


def _against(text: str, predicted: float | None, measured: float | None) -> str:
    return f"{text} {predicted / measured - 1:+6.1%}" if predicted and measured else text


def _unwritable(path: Path, error: OSError) -> Error:
    return Error(f"{path} can't be written ({error.strerror}); choose another file with --report.")
