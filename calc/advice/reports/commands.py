"""The `vramplan` command that asks the same question as a scenario."""

import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from calc.advice.estimator import OF_THE_PROCESS, Beside
from calc.scenario import SETTINGS, Scenario

_POWERSHELL_QUOTES = "['\u2018-\u201b]"  # it takes typographic quotes for plain ones


def command(
    models: Sequence[str], scenario: Scenario, verb: str = "estimate", beside: Beside = (), windows: bool | None = None
) -> str:
    """Quoted for a POSIX shell, or for PowerShell on Windows. `models` names the first, then those in `beside`."""
    words = [f"./{name}" if name.startswith("-") else name for name in models]
    for name, value in scenario.settings().items():
        if not beside or name in OF_THE_PROCESS:
            words += _flags(name, value)
    for place, job in enumerate([scenario, *(its for _, its in beside)] if beside else [], 1):
        for name, value in job.settings().items():
            for text in () if name in OF_THE_PROCESS else _spelt(name, value):
                words += ["--for", f"{place}:{SETTINGS[name].flag}={text}"]
    quote = _for_powershell if (sys.platform == "win32" if windows is None else windows) else _for_posix
    return " ".join(["vramplan", verb, *map(quote, words)])


def _flags(name: str, value: Any) -> Iterator[str]:
    flag = SETTINGS[name].flag
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
        return
    for text in _spelt(name, value):
        yield from [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]


def _spelt(name: str, value: Any) -> list[str]:
    """One word for each time that the flag is given."""
    parts = [{tensor: shape} for tensor, shape in value.items()] if isinstance(value, Mapping) else [value]
    return [SETTINGS[name].write(part) for part in parts]


def _for_posix(word: str) -> str:
    """A control character is written as an escape, since a terminal may act on it as it is pasted."""
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data) + "'"


def _for_powershell(word: str) -> str:
    if re.fullmatch(r"--[a-z-]+|[A-Za-z][\w./\\:=-]*|[1-9]\d*(x\d+)*", word, re.ASCII):
        return word
    if word.isprintable():
        return "'" + re.sub(_POWERSHELL_QUOTES, r"\g<0>\g<0>", word) + "'"
    escaped = (each if each.isalnum() else f"$([char]::ConvertFromUtf32({ord(each)}))" for each in word)
    return f'"{"".join(escaped)}"'
