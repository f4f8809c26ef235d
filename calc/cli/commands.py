"""What each command takes. What it does is in `answers`, which is slow to import and so waits until it is needed."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from calc.cli.flags import Settings, with_scenario_flags
from calc.scenario import SETTINGS

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Try: vramplan plan resnet50 --mode train --batch 256 --gpu t4",
)

_MODEL_HELP = (
    "An ONNX file, a GGUF, a recording, a config.json or its folder, a Hub id like Qwen/Qwen3-8B, a gallery name "
    "like resnet50, or layer widths like 784,100,10. For a script, see 'vramplan run'."
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)]
_MODELS = typer.Argument(metavar="MODEL", help=f"{_MODEL_HELP} Several share one process.", show_default=False)
Json = Annotated[bool, typer.Option("--json", metavar="", help="Print JSON, with sizes in bytes.")]
Markdown = Annotated[bool, typer.Option("--markdown", metavar="", help="Print a report in Markdown.")]
Strict = Annotated[bool, typer.Option("--strict", metavar="", help="Exit 1 for a tight fit too.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", metavar="", help="Print every figure and note.")]
Gpu = Annotated[str | None, typer.Option(metavar="CARD", help=SETTINGS["gpu"].help)]
Budget = Annotated[str | None, typer.Option(metavar="SIZE", help=SETTINGS["budget"].help)]
Occupied = Annotated[str | None, typer.Option(metavar="SIZE", help=SETTINGS["occupied"].help)]
OptionalModel = Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vramplan {metadata.version('vramplan')}")
        raise typer.Exit


@app.callback()
def vramplan(
    version: Annotated[
        bool, typer.Option("--version", metavar="", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """How much GPU memory a model needs, whether it fits, and what to change. It needs no GPU."""


@app.command()
@with_scenario_flags
def estimate(
    models: Annotated[list[str], _MODELS],
    settings: Settings,
    samples: Annotated[
        str | None, typer.Option(metavar="N", help="Add an epoch's time and host memory, like 3M.")
    ] = None,
    price: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Add the cost, from one GPU's hourly price.")
    ] = None,
    as_json: Json = False,
    markdown: Markdown = False,
    strict: Strict = False,
    verbose: Verbose = False,
) -> int:
    """Whether a job fits, the batch to use, and the best remedy. Exits 1 if it does not fit."""
    from calc.cli import answers

    form = answers.form(json=as_json, markdown=markdown, verbose=verbose)
    return answers.estimate(models, settings, samples, price, form, strict)


@app.command()
@with_scenario_flags
def plan(
    models: Annotated[list[str], _MODELS],
    settings: Settings,
    quick: Annotated[bool, typer.Option("--quick", metavar="", help="Skip each card's largest batch.")] = False,
    as_json: Json = False,
    markdown: Markdown = False,
    strict: Strict = False,
    verbose: Verbose = False,
) -> int:
    """What to change: ranked remedies, the largest sizes that fit, and other cards."""
    from calc.cli import answers

    return answers.plan(models, settings, quick, answers.form(json=as_json, markdown=markdown, verbose=verbose), strict)


@app.command()
@with_scenario_flags
def layers(
    model: Model,
    settings: Settings,
    depth: Annotated[int | None, typer.Option(metavar="N", help="Roll up by module, this many levels down.")] = None,
    top: Annotated[int | None, typer.Option(metavar="N", help="Only the heaviest rows of each table.")] = None,
    csv: Annotated[str | None, typer.Option(metavar="TABLE", help="Print weights or activations as CSV.")] = None,
    as_json: Json = False,
) -> int:
    """The weights and the activations, layer by layer."""
    from calc.cli import answers

    return answers.layers(model, settings, depth, top, csv, answers.form(json=as_json, csv=csv is not None))


@app.command()
@with_scenario_flags
def gpus(
    settings: Settings,
    models: Annotated[list[str] | None, _MODELS] = None,
    allocated: Annotated[
        str | None, typer.Option(metavar="SIZE", help="In place of a model: the peak that PyTorch reported on --gpu.")
    ] = None,
    reserved: Annotated[str | None, typer.Option(metavar="SIZE", help="And its reserved, or cached, peak.")] = None,
    fastest: Annotated[bool, typer.Option("--fastest", metavar="", help="Sort by the time of a step.")] = False,
    as_json: Json = False,
) -> int:
    """The known cards; with a model, the verdict, the largest batch and the time on each."""
    from calc.cli import answers

    return answers.gpus(models or [], settings, allocated, reserved, fastest, answers.form(json=as_json))


@app.command()
def fits(gpu: Gpu = None, budget: Budget = None, occupied: Occupied = None, as_json: Json = False) -> int:
    """What a card can run: the mildest way to serve and to fine-tune each language model of the gallery."""
    from calc.cli import answers

    return answers.fits(gpu, budget, occupied, answers.form(json=as_json))


@app.command()
@with_scenario_flags
def sweep(
    model: Model,
    settings: Settings,
    setting: Annotated[str, typer.Argument(metavar="SETTING", help="Any flag's name, like image.")] = "batch",
    values: Annotated[
        list[str] | None,
        typer.Argument(metavar="VALUE", help="Like 8 16 32, 8..256 (doubling) or 8..64+8. Default: usual ones."),
    ] = None,
    as_json: Json = False,
) -> int:
    """A table of memory over one setting."""
    from calc.cli import answers

    return answers.sweep(model, settings, setting, values or [], answers.form(json=as_json))


@app.command()
@with_scenario_flags
def explain(
    settings: Settings,
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="A log with the error. Default: standard input.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="MODEL", help=f"{_MODEL_HELP} Repeat it for each in the process."),
    ] = None,
    as_json: Json = False,
) -> int:
    """What an out-of-memory error means, and whether a model accounts for it."""
    from calc.cli import answers

    return answers.explain(file, models or [], settings, answers.form(json=as_json))


@app.command()
@with_scenario_flags
def extrapolate(
    setting: Annotated[str, typer.Argument(metavar="SETTING", help="batch, image, sequence or context.")],
    size: Annotated[str, typer.Argument(metavar="SIZE", help="The size to ask about, like 2160x3840.")],
    readings: Annotated[
        list[str],
        typer.Argument(metavar="READING", help="SIZE=PEAK, or SIZE=PEAK-BEFORE, like 540x960=7.8GB-1.8GB."),
    ],
    settings: Settings,
    model: OptionalModel = None,
    as_json: Json = False,
) -> int:
    """Memory at another size, from your own readings in any framework."""
    from calc.cli import answers

    return answers.extrapolate(setting, size, readings, model, settings, answers.form(json=as_json))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="As you would type it.", show_default=False)
    ],
    gpu: Gpu = None,
    budget: Budget = None,
    occupied: Occupied = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Save the recording, for the other commands.")
    ] = None,
    as_json: Json = False,
    strict: Strict = False,
) -> int:
    """Dry-run your own PyTorch script, unchanged and without a GPU. With {batch} in it, find the largest that fits.

    This runs your code, and is no sandbox. The files that it writes are thrown away, and trackers are switched off.
    """
    from calc.cli import answers, running

    place = {"gpu": gpu, "budget": budget, "occupied": occupied}
    return running.run(command, place, output, answers.form(json=as_json), strict)


@app.command()
def capture(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET", help="package.module:build or file.py:build, which gives a module; or a Hub id."
        ),
    ],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")],
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="SHAPE", help="Once for each input: 2x3x224x224, 2x128:int64 or input_ids=2x128."
        ),
    ] = None,
    meta: Annotated[
        bool, typer.Option("--meta", metavar="", help="Build it on the meta device, without weights.")
    ] = False,
) -> int:
    """Record your own PyTorch module in a file without weights. This runs the code that TARGET names.

    For a Hub id it fetches config.json alone, and runs no remote code.
    """
    from calc.cli.capturing import capture_to_file

    return capture_to_file(target, shapes or [], meta, output)


@app.command("app", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def page(context: typer.Context) -> int:
    """Open the page in a browser. Other options go to Streamlit, like --server.port 8600."""
    script = Path(__file__).resolve().parents[1] / "app.py"
    # -P keeps the current folder's modules from standing in for installed ones.
    words = [sys.executable, "-P", "-m", "streamlit", "run", str(script), "--server.address=127.0.0.1", *context.args]
    if os.name == "posix":
        os.execv(sys.executable, words)  # so that stopping this process stops the server
    return subprocess.call(words)
