"""The `vramplan` command. See docs/command-line.md."""

import os
import sys
import traceback
from collections.abc import Sequence

import typer

from calc.cli.commands import app
from calc.core.errors import Error
from calc.core.text import printable, tolerate_any_locale

BAD_INPUT, OUR_FAULT = 2, 70


def main(arguments: Sequence[str] | None = None) -> int:
    tolerate_any_locale()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return int(app(list(arguments) or ["--help"], prog_name="vramplan", standalone_mode=False) or 0)
    except Error as error:
        _complain(str(error))
    except typer.TyperException as error:
        _complain(f"{error.format_message().rstrip('.')}. See --help.".replace("?.", "?"))
    except Exception as error:
        if os.environ.get("VRAMPLAN_TRACEBACK"):
            traceback.print_exc()
        _complain(
            f"This is a fault in vramplan, not in your input ({type(error).__name__}: {error}). "
            "Please report it, with the output of the same command under VRAMPLAN_TRACEBACK=1."
        )
        return OUR_FAULT
    return BAD_INPUT


def _complain(sentence: str) -> None:
    print(f"vramplan: {printable(sentence)}", file=sys.stderr)
