"""Draw blocks in the terminal. Nothing is read as markup, and control characters are shown, not obeyed."""

import json
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from math import inf

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from calc.advice.reports.layout import Block, Bullets, Code, Grid, Heading, Paragraph
from calc.core.text import printable
from calc.engine.result import Verdict
from calc.scenario import SETTINGS

_GAP = "  "
_USUAL_WIDTH, _WIDEST_PROSE = 80, 100
_COLOURS: dict[str, str] = {Verdict.FITS: "green", Verdict.TIGHT: "yellow", Verdict.DOES_NOT_FIT: "red"}
_TONES = {"strong": "bold", "sequel": "bold", "aside": "dim"} | {
    verdict: f"bold {colour}" for verdict, colour in _COLOURS.items()
}


def draw(blocks: Iterable[Block], most_lines: float = inf) -> list[Block]:
    """Each is written as soon as it comes. Gives back those for which there was no room."""
    console, previous, left_out = Console(highlight=False), None, []
    room = most_lines * max(1, _USUAL_WIDTH / console.width)  # a narrow window gets no less of the answer
    for block in filter(_has_content, blocks):
        with console.capture() as captured:
            if previous and _apart(previous, block):
                console.print()
            whole = isinstance(block, Grid | Code)  # left unbroken, so that it can be searched and copied
            console.print(_drawn(block, console), width=min(console.width, _WIDEST_PROSE), soft_wrap=whole)
        lines = captured.get().splitlines()
        if previous and len(lines) > room:
            left_out.append(block)
            continue
        text = "".join(f"{line.rstrip()}\n" for line in lines)
        write(text.replace("×", "x") if console.options.ascii_only else text)
        previous, room = block, room - len(lines)
    return left_out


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


def _has_content(block: Block) -> bool:
    return bool(block.rows if isinstance(block, Grid) else block.notes if isinstance(block, Bullets) else block.text)


def _apart(previous: Block, block: Block) -> bool:
    if isinstance(previous, Heading) or isinstance(block, Code):
        return False
    if isinstance(block, Bullets):
        return not isinstance(previous, Bullets)
    return not (isinstance(previous, Paragraph) and isinstance(block, Paragraph) and block.tone in ("aside", "sequel"))


def _drawn(block: Block, console: Console) -> RenderableType:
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
                flag = f" (--{SETTINGS[note.setting].flag})" if note.setting else ""
                bullets.add_row("-", Text.assemble(("Guess: " * note.guess, "yellow"), _text(note.text), (flag, "dim")))
            return bullets
        case Grid():
            return Text("\n").join(_lines(block, console))


def _lines(grid: Grid, console: Console) -> Iterator[Text]:
    """The widest column of text gives way. A name that is too long for it gets a line of its own, as in `df`.

    Rich's own tables would cut such a name in pieces, and take seconds for a model with thousands of layers.
    """
    to_right = [header.startswith(">") for header in grid.headers]
    rows = [[header.lstrip(">") for header in grid.headers], *([*map(printable, row)] for row in grid.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    loose = max(range(len(widths)), key=lambda column: 0 if to_right[column] else widths[column])
    excess = sum(widths) + len(_GAP) * (len(widths) - 1) - console.width
    widths[loose] = max(widths[loose] - max(0, excess), min(widths[loose], cell_len(rows[0][loose])), 1)

    def line(cells: Sequence[str]) -> Text:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=False))
        return Text(_GAP).join(
            Text(gap + cell if right else cell + gap, _COLOURS.get(cell, ""))
            for cell, gap, right in zip(cells, gaps, to_right, strict=False)
        )

    for row in rows:
        before = row[:loose]
        *whole_lines, last = _wrapped(row[loose], widths[loose])
        for part in whole_lines:
            yield line([*before, part])
            before = [""] * loose
        yield line([*before, last, *row[loose + 1 :]])
        if row is rows[0]:
            yield Text(
                ("-" if console.options.ascii_only else "─") * (sum(widths) + len(_GAP) * (len(widths) - 1)), "dim"
            )


def _wrapped(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]
    return lines if cell_len(lines[-1]) <= width else [*lines, ""]


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
