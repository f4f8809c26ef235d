"""Sentences and tables on the page. A name from a user's file stays text in all of them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import pandas as pd
import streamlit as st

from calc.core.notes import Note
from calc.core.text import printable
from calc.core.units import GIB, KIB, MIB
from calc.engine.result import Verdict

VERDICT_COLOURS = {
    Verdict.FITS: "#22a35a",
    Verdict.TIGHT: "#d98207",
    Verdict.DOES_NOT_FIT: "#e5484d",
}  # legible on light and on dark

_LONGEST_SENTENCE = 2000
_ROW_PIXELS = 30
_STEP = "Data loading is not counted."
_MARKED = "rgba(63, 115, 207, 0.18)"
_HARMLESS = re.compile(r"""(?!.*(www\.|--))(?![-+]$)[\w.,;()'"%×–’…/+?=-]+:?""", re.IGNORECASE)


class Tone(NamedTuple):
    alert: str  # the Streamlit command that draws it
    colour: str
    icon: str


TONES: Mapping[str | None, Tone] = {
    Verdict.FITS: Tone("success", "green", ":material/check_circle:"),
    Verdict.TIGHT: Tone("warning", "orange", ":material/warning:"),
    Verdict.DOES_NOT_FIT: Tone("error", "red", ":material/cancel:"),
    None: Tone("info", "gray", ":material/info:"),
}


class Unit(NamedTuple):
    name: str
    size: int

    @classmethod
    def suiting(cls, largest: int) -> "Unit":
        return cls("GiB", GIB) if largest >= GIB else cls("MiB", MIB) if largest >= MIB else cls("KiB", KIB)

    def of(self, size: int | None) -> float | None:
        return None if size is None else size / self.size


def plain(text: str) -> str:
    """Markdown that shows as this text.

    Streamlit finds links, emoji and arrows even behind backslashes, so a word that might be one is set as code.
    """
    text = printable(text[:_LONGEST_SENTENCE]) + "…" * (len(text) > _LONGEST_SENTENCE)
    words = " ".join(word.replace("_", r"\_") if _HARMLESS.fullmatch(word) else _code(word) for word in text.split())
    return re.sub(r"^(\d+)([.)])(?=\s|$)", r"\1\\\2", words)  # or it would start a list


def _code(word: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", word)), default=0))
    return f"{fence} {word} {fence}"


def alert(sentence: str, verdict: Verdict | None = None) -> None:
    tone = TONES[verdict]
    getattr(st, tone.alert)(plain(sentence), icon=tone.icon)


def subject(described: Iterable[tuple[str, str]]) -> str:
    return "  \n".join(f"**{plain(name) or '?'}** · {plain(settings)}" for name, settings in described)


def badge(verdict: Verdict | None) -> str:
    return f":{TONES[verdict].colour}-badge[{TONES[verdict].icon} {verdict}]" if verdict else ""


def marked(note: Note) -> str:
    return ":orange-badge[guess] " * note.guess + plain(note.text)


def notes(every_note: Iterable[Note]) -> None:
    if bullets := "\n".join(f"- {marked(note)}" for note in every_note):
        st.markdown(bullets)


def heading(title: str, explanation: str | None = None) -> None:
    with st.container(gap=None):
        st.subheader(title, anchor=False)
        if explanation:
            st.caption(explanation)


def table(
    columns: Mapping[str, Sequence[Any]],
    looks: Mapping[str, Any],
    alt: str,
    most_rows: int = 12,
    least_rows: int = 1,
    marked_row: int | None = None,
    **more: Any,
) -> None:
    """A grid that sorts on a click. Its cells are never read as Markdown."""
    frame: Any = pd.DataFrame(columns)
    height = table_height(min(max(len(frame), least_rows), most_rows))
    if "Step" in columns:  # in milliseconds. The grid sorts an empty cell first, as if it were the fastest
        frame["Step"] = frame["Step"].fillna(inf)
        looks = {**looks, "Step": st.column_config.NumberColumn(help=_STEP, alignment="right")}
    if "Verdict" in columns:
        frame = frame.style.map(_verdict_colour, subset="Verdict")
        frame = frame.format({"Step": lambda time: "" if time == inf else f"{time:,.1f} ms"})
        if marked_row is not None:
            frame = frame.set_properties(subset=([marked_row], slice(None)), **{"background-color": _MARKED})
        looks = {**looks, "Verdict": st.column_config.Column(width=90)}  # left alone, it may be cut to "does not"
    st.dataframe(
        frame, height=height, hide_index=True, column_config=looks, row_height=_ROW_PIXELS, placeholder="", alt=alt,
        **more,
    )  # fmt: skip


def table_height(rows: int) -> int:
    return _ROW_PIXELS * rows + 36


def amounts(unit: Unit, help: str | None = None, decimals: int = 2) -> Any:
    """The looks of a column of sizes. They are numbers in one unit, so that they sort."""
    return st.column_config.NumberColumn(format=f"%,.{decimals}f {unit.name}", help=help, alignment="right")


def counts(help: str | None = None) -> Any:
    return st.column_config.NumberColumn(format="%,d", help=help, alignment="right")


def _verdict_colour(verdict: Verdict) -> str:
    return f"color: {VERDICT_COLOURS[verdict]}" if verdict in VERDICT_COLOURS else ""
