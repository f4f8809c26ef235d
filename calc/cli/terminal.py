"""Draw blocks in the terminal. Nothing is read as markup, and control characters are shown, not obeyed."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from calc import advice
from calc.advice.commands import flag_name
from calc.advice.layout import Block, Bullets, Code, Grid, Heading, Paragraph
from calc.text import printable

_WIDEST_PROSE = 100
_QUIET_SECONDS = 0.5
_COLOURS = {"fits": "green", "tight": "yellow", "does not fit": "red"}
_TONES = {"strong": "bold", "aside": "dim"} | {verdict: f"bold {colour}" for verdict, colour in _COLOURS.items()}


def draw(blocks: Iterable[Block]) -> None:
    console = Console(highlight=False)
    with console.capture() as captured:
        previous = None
        for block in filter(_has_content, blocks):
            if previous and _apart(previous, block):
                console.print()
            width = None if isinstance(block, Grid | Code) else min(console.width, _WIDEST_PROSE)
            console.print(_drawn(block), width=width, soft_wrap=isinstance(block, Code))  # code stays fit to copy
            previous = block
    write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def write_json(document: object) -> None:
    write(json.dumps(document, indent=2) + "\n")


def write(output: str | bytes) -> None:
    """Bytes are for a file's contents, whose encoding must not depend on the terminal's."""
    try:
        if isinstance(output, bytes):
            sys.stdout.buffer.write(output)
        else:
            sys.stdout.write(output)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`: the exit code is still the verdict's
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def progress_bar(title: str) -> Iterator[advice.Progress]:
    """On standard error, and only for someone who is watching and has had to wait."""
    console, began = Console(stderr=True), time.monotonic()
    bar = Progress(TextColumn(title), BarColumn(), console=console, transient=True)
    task = bar.add_task(title)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if console.is_interactive and time.monotonic() - began > _QUIET_SECONDS:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def _has_content(block: Block) -> bool:
    return bool(block.rows if isinstance(block, Grid) else block.notes if isinstance(block, Bullets) else block.text)


def _apart(previous: Block, block: Block) -> bool:
    if isinstance(previous, Heading) or isinstance(block, Code):
        return False
    return not (isinstance(previous, Paragraph) and isinstance(block, Paragraph) and block.tone == "aside")


def _drawn(block: Block) -> RenderableType:
    match block:
        case Heading(text):
            return _text(text, "bold")
        case Paragraph(text, tone):
            return _text(text, _TONES.get(tone or "", ""))
        case Code(text):
            return Text("\n".join(f"    {printable(line)}" for line in text.splitlines()), "cyan")
        case Bullets(notes):
            bullets = Table.grid(padding=(0, 1))
            bullets.add_column()
            bullets.add_column(overflow="fold")
            for note in notes:
                flag = f" (--{flag_name(note.setting)})" if note.setting else ""
                bullets.add_row("-", Text.assemble(("Guess: " * note.guess, "yellow"), _text(note.text), (flag, "dim")))
            return bullets
        case Grid(headers, rows):
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for header in headers:
                numbers = header.startswith(">")
                whole = numbers or header in ("Verdict", "Type")
                table.add_column(
                    header.lstrip(">"), justify="right" if numbers else "left", no_wrap=whole, overflow="fold"
                )
            for row in rows:
                table.add_row(*(_text(cell, _COLOURS.get(cell, "")) for cell in row))
            return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
