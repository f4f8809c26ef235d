"""The `calibrate` command."""

import logging
import signal
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from calc.core.errors import Error
from calc.core.text import counted, tolerate_any_locale
from calc.devices import card_of, profile_folder, stored
from calc.devices.profiles.store import save_unless_outdated
from calibrate import exchange, report
from calibrate.calibration import Calibration, Failure
from calibrate.check import report as check_report
from calibrate.check.checker import Checker
from calibrate.check.results import Findings
from calibrate.children import Children
from calibrate.daemon import Daemon
from calibrate.frameworks import FRAMEWORKS
from calibrate.instruments import Unusable, instrument_for
from calibrate.interpreter import Interpreter, find_interpreter
from calibrate.targets import ALL, Target, choose_allocators, find_targets, parse_allocators
from calibrate.watch import Busy

NOT_CALIBRATED, BAD_INPUT, OUR_FAULT = 1, 2, 70
WRONGLY_FITS, NOT_CHECKED = 1, 3
_PATIENCE_SECONDS = 30  # for a job that only passes through the card
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Devices = Annotated[
    list[str] | None, typer.Option(metavar="DEVICE", help="cuda:0, a name or a UUID; all (the default); or cpu.")
]
Python = Annotated[
    str | None, typer.Option(metavar="PATH", help="Measure the PyTorch of this Python, or of this environment.")
]
Quick = Annotated[bool, typer.Option("--quick", help="Take half the measurements.")]
Force = Annotated[bool, typer.Option("--force", help="Measure beside other jobs, and don't give way.")]
CardFilter = Annotated[str | None, typer.Option("--gpu", metavar="NAME", help="Only the cards whose name holds this.")]


class Stopped(BaseException):
    """A signal, as an exception, so that every `with` block on the way out ends its children."""

    def __init__(self, number: int) -> None:
        self.number = number


@app.callback(invoke_without_command=True)
def calibrate(
    context: typer.Context,
    gpu: Devices = None,
    allocator: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{', '.join(FRAMEWORKS)}. Default: all that are installed."),
    ] = None,
    python: Python = None,
    quick: Quick = False,
    force: Force = False,
    daemon: Annotated[bool, typer.Option("--daemon", help="Stay, and refresh stale profiles on idle cards.")] = False,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.05, max=86400, help="How often the daemon looks.")
    ] = 30,
    max_age: Annotated[
        float, typer.Option(metavar="DAYS", min=0, max=36500, help="The age at which the daemon refreshes a profile.")
    ] = 30,
) -> None:
    """Measure reference models on a GPU, and store a correction that vramplan uses for it from then on.

    Exits 0 when done, 1 where a card was busy or too many measurements failed, and 2 on bad input or a missing
    PyTorch, driver or GPU.
    """
    if context.invoked_subcommand:
        if gpu or allocator or python or quick or force or daemon:
            raise Error(f"Options for `calibrate {context.invoked_subcommand}` go after it; see its --help.")
        return
    if daemon and force:
        raise Error("The daemon always gives way to other jobs; leave --force out.")
    interpreter = find_interpreter(python)
    gpus, allocators = gpu or [ALL], parse_allocators(allocator or [], interpreter)
    if daemon:
        _serve(Daemon(gpus, allocators, quick, interval, timedelta(days=max_age), interpreter))
    elif not _measure(gpus, allocators, interpreter, quick, force):
        raise typer.Exit(NOT_CALIBRATED)


@app.command()
def check(
    gpu: Devices = None,
    python: Python = None,
    quick: Quick = False,
    force: Force = False,
    file: Annotated[Path, typer.Option("--report", metavar="FILE", help="For the JSON report.")] = Path(
        "vramplan-check.json"
    ),
) -> None:
    """Run jobs that no calibration has seen, and compare them with vramplan's predictions.

    Exits 1 where a job ran out of memory that vramplan says fits, 2 on bad input or a missing PyTorch, driver or GPU,
    and 3 where a card was busy or a job failed.
    """
    file = file.expanduser()
    check_report.require_writable(file)
    out, errors = report.console(), report.console(stderr=True)
    checked: list[Findings] = []
    with Children(python=find_interpreter(python)) as children, report.progress_display() as progress:
        targets = find_targets(gpu or [ALL], children)
        for target in targets:
            findings = None
            try:
                with instrument_for(target, children, force, _PATIENCE_SECONDS) as instrument:
                    checker = Checker(target, instrument, quick, force, progress)
                    checker.carry_out(findings := checker.start())
            except Busy as busy:
                errors.print(_busy_sentence(target, busy))
            except Unusable as unusable:
                errors.print(f"{target} was not checked: {unusable}.")
            finally:
                if findings and findings.jobs:
                    checked.append(findings)
                    check_report.write(file, checked)
                    check_report.show(findings, out)
    if checked:
        out.print(f"Wrote {file}. It holds no host or user name, path or UUID, so it is safe to post.")
    if any(trial.wrongly_fits for findings in checked for trial in findings.trials):
        raise typer.Exit(WRONGLY_FITS)
    if sum(findings.complete for findings in checked) < len(targets):
        raise typer.Exit(NOT_CHECKED)


@app.command()
def show(
    gpu: CardFilter = None,
    runs: Annotated[bool, typer.Option("--runs", help="Each measurement, against its predictions.")] = False,
) -> None:
    """List the stored profiles."""
    logging.getLogger("vramplan").addHandler(logging.NullHandler())  # its warnings are among the problems below
    out, store = report.console(), stored()
    for problem in store.problems:
        out.print(problem.text)
    for profile in store.profiles:
        if profile.implausibility:
            out.print(f"{profile.device.name}, {profile.allocator}: not used, because {profile.why_unused}.")
    if not store.profiles:
        out.print(exchange.nothing_stored())
    elif runs or gpu:
        for profile in exchange.select(gpu):
            report.show_profile(profile, out)
    else:
        out.print(f"Profiles in {profile_folder()}")
        report.show_summary(exchange.select(None), out)


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="Default: standard output.")] = None,
    gpu: CardFilter = None,
) -> None:
    """Write the stored profiles to one file, for `calibrate import` on another machine."""
    profiles = exchange.select(gpu)
    if file is None or str(file) == "-":
        sys.stdout.write(exchange.as_text(profiles))
    else:
        exchange.export(profiles, file)
        report.console().print(f"Wrote {counted(len(profiles), 'profile')} to {file}.")


@app.command("import")
def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Exports or profiles; - is standard input.")],
) -> None:
    """Store profiles from another machine. Nothing is stored unless every file is sound."""
    for profile in [profile for file in files for profile in exchange.read(file)]:
        outcome = "imported" if save_unless_outdated(profile) else "skipped, because a later measurement is stored"
        report.console().print(f"{profile.device.name}, {profile.allocator}, {profile.measured.date()}: {outcome}.")


def _measure(gpus: list[str], allocators: list[str], python: Interpreter, quick: bool, force: bool) -> bool:
    """Whether every device was calibrated, for each allocator that was asked for by name or else for any."""
    out, errors = report.console(), report.console(stderr=True)
    complete = True
    with Children(python=python) as children, report.progress_display() as progress:
        wanted = [(target, choose_allocators(allocators, target)) for target in find_targets(gpus, children)]
        for target, chosen in wanted:
            calibration = Calibration(target, children, quick, force, _PATIENCE_SECONDS, progress)
            succeeded, card = [], None
            try:
                for outcome in calibration.profiles(chosen):
                    succeeded.append(not isinstance(outcome, Failure))
                    if isinstance(outcome, Failure):
                        errors.print(f"{target}: {report.outcome_sentence(outcome)}")
                    else:
                        report.show_profile(outcome, out)
                        card = card_of(outcome) or card
            except Busy as busy:
                errors.print(f"{_busy_sentence(target, busy)} With --daemon it waits until the card is idle.")
                complete = False
            complete &= all(succeeded) if allocators else any(succeeded)
            if card:
                usage = f'vramplan estimate MODEL --gpu "{card.id}"'
                out.print(f"\nStored in {profile_folder()}. Use it with: {usage}")
    return complete


def _busy_sentence(target: Target, busy: Busy) -> str:
    return f"{target} is busy: {busy}. Try when it is idle, or add --force to measure in the memory that is left."


def _serve(daemon: Daemon) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True)
    try:
        daemon.run()
    except Stopped as stop:
        logging.getLogger(__name__).info("Stopped by %s.", signal.Signals(stop.number).name)


def _stop(number: int, frame: object) -> NoReturn:
    for each in _STOP_SIGNALS:  # a second signal must not interrupt the clearing up
        signal.signal(each, signal.SIG_IGN)
    raise Stopped(number)


def main() -> None:
    tolerate_any_locale()
    for each in _STOP_SIGNALS:
        signal.signal(each, _stop)
    try:
        app(prog_name="calibrate")
    except Error as error:
        report.console(stderr=True).print(str(error))
        sys.exit(BAD_INPUT)
    except Stopped as stop:
        report.console(stderr=True).print("Stopped. Profiles that were not finished are as they were.")
        sys.exit(128 + stop.number)
    except Exception:
        traceback.print_exc()
        report.console(stderr=True).print("This is a fault in vramplan. Please report it with the text above.")
        sys.exit(OUR_FAULT)
