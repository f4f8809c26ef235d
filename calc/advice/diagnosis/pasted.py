"""Undo what terminals, loggers and editors do to an error message on its way to us."""

import json
import re
from collections.abc import Iterator

LONGEST = 50_000_000  # characters. Of a longer log it is the start that is dropped

_STRETCH, _OVERLAP = 1_000_000, 20_000  # the overlap holds a whole traceback
_SIGNS = ("memory", "alloc", "oom", "kill", "error", "fail", "space", "137", "cache")  # every failure has one
_WIDEST_TERMINAL = 250
_ESCAPE = r"(?:\x1b|␛|\ufffd|\^\[|ESC|#033|\\{1,4}(?:x1b|u001b|033|e))"
_COLOUR = re.compile(rf"{_ESCAPE}\[[0-9;?]{{0,40}}[A-Za-z]|\[[0-9;]{{1,40}}m", re.IGNORECASE)
_ESCAPED_BREAK = re.compile(r"\\{1,4}[nr]|<br ?/?>")
_NOISE = re.compile(r"\\{1,4}t|&nbsp;|&quot;|[\\\"`*\x00\ufeff\u200b\u2500-\u257f]")  # the range: rich's frames
_APOSTROPHE = re.compile(r"[\u2018\u2019]|&#x27;|&#39;|&apos;")
_LINE_PREFIX = re.compile(
    r"""^(?:[ \t]{0,80}(?:
        \[(?![\d,]+\])[\w ,:./-]{1,60}\]:?                      # [rank0]:, [default0]: or a time, but not a shape
        | \(\w{1,40}[ ]pid=[^)]{1,60}\)                         # Ray, vLLM
        | (?:ERROR|WARNING|INFO)[ ]\d\d-\d\d[ ][\d:.]{8,12}       # vLLM
        | [a-z][\w.-]{0,60}[ ]{1,20}\| | [a-z][\w.]{0,40}-?\d{1,4}:[ ]  # Docker Compose, DeepSpeed
        | \d{1,5}:[ ]                                           # srun --label
        | \d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d[\d.,]{0,10}Z?:?
        | \d{1,4}\.\d\d\.\d{3}\.\d{3}[ ]                          # llama.cpp
        | [>\#|] | ,[ ]?$ | E[ ]{3}                              # a quotation, a comment, a notebook's JSON, pytest
    )){1,8}""",
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)
_PROGRESS_BAR = re.compile(r"\d{1,3}%\|[^|\n]{0,200}\| ?\d{1,12}/\d{1,12}")
_RANK = re.compile(r"\[rank ?\d{1,6}\]:?")


def as_text(pasted: str | bytes) -> str:
    if isinstance(pasted, bytes):
        data = pasted.lstrip(b"\0")  # a log that was truncated while open starts with a hole
        pasted = data.decode(json.detect_encoding(data), errors="replace")
    return pasted[-LONGEST:]


def from_the_end(text: str) -> Iterator[str]:
    """Stretches that overlap, the last one first. Of the others, those that are plainly quiet are passed over."""
    for end in range(len(text), 0, -_STRETCH):
        stretch = text[max(0, end - _STRETCH - _OVERLAP) : end + _OVERLAP]
        lowered = stretch.lower()
        if end == len(text) or any(sign in lowered for sign in _SIGNS):
            yield stretch


def plain(text: str) -> str:
    """The text without colour codes, escapes, quotes and each line's prefix."""
    lines = _ESCAPED_BREAK.sub("\n", _PROGRESS_BAR.sub("", _COLOUR.sub("", text))).splitlines()
    text = _APOSTROPHE.sub("'", _NOISE.sub("", "\n".join(_with_numbers_ended(lines))))
    return _RANK.sub("", _LINE_PREFIX.sub("", text))


def unspaced(text: str) -> str:
    """Without white space it no longer matters where lines were wrapped, which may be inside a word or a number."""
    return "".join(re.sub(r"(?<=\d) \s*(?=\d)", ";", text).split())


def _with_numbers_ended(lines: list[str]) -> list[str]:
    """A space keeps a line's last number from running into the next line's first, unless the line was cut there."""
    widths = [len(line) for line in lines]
    widest = max(widths, default=0)
    return [
        line if width == before or width == widest <= _WIDEST_TERMINAL else f"{line} "
        for line, width, before in zip(lines, widths, [None, *widths], strict=False)
    ]
