"""Profiles and progress, as the terminal shows them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Table

from calc.core.units import format_amount, format_bytes
from calc.devices.kernels.work import KernelKind
from calc.devices.profiles.profile import Profile
from calc.devices.profiles.records import StoredMargin
from calibrate.calibration import Failure, Progress


def console(stderr: bool = False) -> Console:
    """Names come from files and drivers, so nothing in them is markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def outcome_sentence(outcome: Profile | Failure) -> str:
    if isinstance(outcome, Failure):
        return f"{outcome.allocator} was not calibrated: {outcome.reason}. Any earlier profile stays."
    errors = (
        f"{outcome.allocator}: the median error is {outcome.error_before:.1%} before calibration "
        f"and {outcome.error_after:.1%} after, with each model left out of the fit."
    )
    return errors if outcome.used else f"{errors} It is not used, because {outcome.why_unused}."


def show_profile(profile: Profile, out: Console) -> None:
    device = profile.device
    software = ", ".join(f"{name} {version}" for name, version in profile.software.items() if version)
    out.print(f"\n{device.name}, {profile.allocator}, measured on {profile.measured.date()}", style="bold")
    out.print(f"{format_bytes(device.usable_bytes)} usable of {format_bytes(device.total_bytes)}; {software}")
    runs = table("Model", "Mode", "Precision", figures=("Batch", "Measured", "Before", "After"))
    for run in profile.runs:
        errors = (f"{predicted / run.process_bytes - 1:+.1%}" for predicted in (run.before_bytes, run.after_bytes))
        runs.add_row(run.model, run.mode, run.precision, f"{run.batch:,}", format_bytes(run.process_bytes), *errors)
    out.print(runs, soft_wrap=False)
    for mode, terms in profile.modes.items():
        fixed = "base" if device.kind == "cpu" else "context"
        reach = f"range from {_margin(terms.below)} below to {_margin(terms.above)} above"
        reach = "the shipped range" if profile.had_own_rules else reach
        out.print(f"{mode}: {fixed} {format_bytes(terms.context_bytes)}, factor {terms.factor:.3f}, {reach}")
    if sizes := [size for convolution in profile.convolutions for size in convolution.workspace_bytes.values()]:
        out.print(f"workspaces: {len(sizes):,} measured, the largest {format_bytes(max(sizes))}")
    if cells := sorted({recurrence.cell for recurrence in profile.recurrences}):
        out.print(f"recurrent layers: {', '.join(cells)} measured")
    if rates := profile.rates:
        products = ((work.dtype, rate) for work, rate in rates.flops.items() if work.kind == KernelKind.GEMM and rate)
        tflops = ", ".join(f"{format_amount(rate / 1e12)} in {dtype}" for dtype, rate in products if dtype.floating)
        copies, launch = format_amount(rates.bytes / 1e9), format_amount(rates.launch_seconds * 1e6)
        out.print(f"rates: copies {copies} GB/s; a launch {launch} microseconds; TFLOPS of products {tflops}")
    out.print(outcome_sentence(profile))


def show_summary(profiles: Sequence[Profile], out: Console) -> None:
    rows = table("Card", "Allocator", "Measured", figures=("Context", "Before", "After", "Used"))
    for profile in profiles:
        context = max((terms.context_bytes for terms in profile.modes.values()), default=0)
        rows.add_row(
            profile.device.name,
            profile.allocator,
            str(profile.measured.date()),
            format_bytes(context),
            f"{profile.error_before:.1%}",
            f"{profile.error_after:.1%}",
            "yes" if profile.used else "no",
        )
    out.print(rows, soft_wrap=False)
    out.print("Before and after: the median error of the shipped default and of the fit, each model left out of it.")


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar on a terminal, and in a log one line for each stage."""
    errors = console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Bars(*columns, console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False) as bars:

        def show(what: str, done: int, total: int) -> None:
            if not done:
                bars.add_task(what, total=total)
                bars.start()
                if not errors.is_terminal:
                    errors.print(f"{what}: {total} measurements")
            bars.update(bars.task_ids[-1], completed=done)
            if done == total:  # results are printed between stages, on a clean screen
                bars.remove_task(bars.task_ids[-1])
                if errors.is_terminal:
                    bars.stop()

        yield show


def _margin(margin: StoredMargin) -> str:
    share = f"{margin.of_reserved:.0%}"
    return f"{share} and {format_bytes(margin.context_bytes)}" if margin.context_bytes else share


def table(*words: str, figures: Sequence[str]) -> Table:
    rows = Table(box=None, pad_edge=False)
    for heading in (*words, *figures):
        rows.add_column(heading, justify="right" if heading in figures else "left", overflow="fold")
    return rows
