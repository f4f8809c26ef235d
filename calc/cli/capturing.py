"""`vramplan capture`: the only command that imports torch, or runs the user's code."""

import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from calc import load
from calc.cli.waiting import progress_bar
from calc.core.errors import Error
from calc.core.text import printable
from calc.network.shapes import described
from calc.sources.capture.model import CapturedModel


def capture_to_file(target: str, shapes: Sequence[str], on_meta: bool, output: str) -> int:
    _check(Path(output).expanduser())
    with progress_bar("Capturing"), warnings.catch_warnings(record=True) as caught:
        from calc.sources.capture.observing import capture, targets

        module, arguments, keywords = targets.build(target, shapes, on_meta)
        model = capture(module, *arguments, **keywords)
    model.save(output)
    for each in caught:
        print(f"vramplan: {printable(str(each.message))}", file=sys.stderr)
    print(printable(f"Wrote {output}: {model.name}, with the inputs {described(model.inputs)}."))
    trains = isinstance(model, CapturedModel) and model.trains
    print(printable(f"Next: vramplan estimate {shlex.quote(output)}{' --mode train' * trains} --gpu t4"))
    return int(not trains)


def _check(path: Path) -> None:
    """Before the slow part. An export may hold the only copy of the weights, so only a capture is replaced."""
    if path.suffix.lower() != ".onnx":
        raise Error(f"A capture is an .onnx file, and {path} is named otherwise. Give a name like mine.onnx.")
    if not path.parent.is_dir():
        raise Error(f"There is no folder {path.parent}. Make it, or write somewhere else.")
    if path.is_file() and path.stat().st_size and not isinstance(load(path), CapturedModel):
        raise Error(f"{path} is an exported model, and may hold weights. Give another name, or delete it first.")
