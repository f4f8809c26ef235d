"""Progress, on standard error, for someone who is watching and has had to wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Timer

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_QUIET_SECONDS = 0.5


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """It pulses until it is told the steps that are done, and the steps in all."""
    console = Console(stderr=True)
    bar = Progress(TextColumn(title), BarColumn(), console=console, transient=True, redirect_stdout=False)
    task, appearing = bar.add_task(title, total=None), Timer(_QUIET_SECONDS, bar.start)
    if console.is_interactive:
        appearing.start()
    try:
        yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        appearing.cancel()
        if console.is_interactive:
            appearing.join()
        if bar.live.is_started:
            bar.stop()
