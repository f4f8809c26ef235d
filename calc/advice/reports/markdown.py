"""A report to keep or to paste into an issue."""

import re
from collections.abc import Iterable, Sequence

from calc.advice.estimator import Beside
from calc.advice.planning import Plan
from calc.advice.reports import layout
from calc.advice.reports.commands import command
from calc.advice.reports.layout import Block, Bullets, Code, Grid, Heading, Paragraph
from calc.core.text import printable
from calc.engine.result import Estimate
from calc.tables import activation_table, weight_table

_HEAVIEST = 10
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$@!]|:(?=\S)|(?<=www)\.")  # the last two would start a link or an emoji


def report(names: Sequence[str], estimate: Estimate, plan: Plan | None = None, beside: Beside = ()) -> str:
    """Markdown: the verdict, the figures, what was assumed, the plan if one is given, and the heaviest layers."""
    blocks = [
        *layout.of_verdict(names, estimate),
        Code(command(names, estimate.scenario, "plan" if plan else "estimate", beside)),
        *layout.of_estimate(estimate),
        *(layout.of_plan(plan) if plan else ()),
        *layout.of_table("Weights", weight_table(estimate), _HEAVIEST),
        *layout.of_table("Activations", activation_table(estimate), _HEAVIEST),
    ]
    return f"# GPU memory for {_text(' and '.join(names))}\n\n{markdown(blocks)}"


def markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks))) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"## {_text(text)}"
        case Paragraph(text, tone):
            return _text(text) if tone in (None, "aside") else f"**{_text(text)}**"
        case Bullets(notes):
            return "\n".join(f"- {'**Guess:** ' * note.guess}{_text(note.text)}" for note in notes)
        case Code(text):
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
            return f"{fence}\n{text}\n{fence}"
        case Grid(headers, rows):
            rule = ["---:" if header.startswith(">") else "---" for header in headers]
            lines = [[header.lstrip(">") for header in headers], rule, *(map(_text, row) for row in rows)]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
