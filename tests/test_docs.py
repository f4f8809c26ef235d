"""Every command and snippet in the manual runs as printed, beside stand-ins for the user's own files."""

import io
import json
import re
import shlex
import shutil
from pathlib import Path
from textwrap import dedent

import pytest
import torch

import calc
import calibrate.cli
from calc.cli import main
from calc.graph import gallery
from tests.advice import messages
from tests.devices import profiles

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
_COMMAND = re.compile(r"^(?: {4})?(?:.* \| )?((?:vramplan|calibrate) (?:--|[a-z]+(?: .*)?$).*)", re.MULTILINE)
COMMANDS = {
    re.split(" +[#>] ", line)[0]
    for text in PAGES.values()
    for block in re.findall(r"```sh\n[^`]*```|^ {4}.*", text, re.MULTILINE)
    for line in _COMMAND.findall(block)
}
SNIPPETS = {name: [*map(dedent, re.findall(r"```python\n(.*?) *```", text, re.DOTALL))] for name, text in PAGES.items()}

USERS_CODE = """
import torch

def build():
    return torch.nn.Conv2d(3, 4, 3)
"""
USERS_TRANSFORMER = """
import transformers

def build():
    return transformers.BertModel(transformers.BertConfig(hidden_size=24, intermediate_size=8, num_hidden_layers=1))
"""
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "num_layers": 1, "decoder_start_token_id": 0}


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(messages.CURRENT.encode())))
    monkeypatch.setattr("calc.graph.loading.fetch_config", lambda _: gallery()["Qwen3 0.6B"])
    for name in ("model", "resnet50", "det", "rec", "detector", "reader"):
        shutil.copy(gallery()["ResNet-18"], f"{name}.onnx")
    files = dict.fromkeys(("error.log", "error.txt"), messages.CURRENT) | {"train.py": USERS_TRANSFORMER}
    files |= dict.fromkeys(("models.py", "my_project/models.py"), USERS_CODE)
    files["google/flan-t5-base/config.json"] = json.dumps(T5)
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("command", sorted(each for each in COMMANDS if each.startswith("vramplan")))
def test_each_command_of_vramplan(command, capsys, monkeypatch):
    monkeypatch.setattr("os.execv", print)  # `app` would never end
    monkeypatch.setattr("subprocess.call", lambda _: 0)
    assert main(shlex.split(command)[1:]) in (0, 1), capsys.readouterr().err
    assert any(capsys.readouterr())


def calibrate_with(words, monkeypatch):
    monkeypatch.setattr("sys.argv", ["calibrate", *words])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit) as ended:
        calibrate.cli.main()
    return ended.value.code or 0


@pytest.mark.parametrize("command", sorted(each for each in COMMANDS if each.startswith("calibrate")))
def test_each_command_of_calibrate(command, monkeypatch):
    """Those that measure take minutes, and tests/calibration runs them. Here their flags are only read."""
    stored = json.dumps(profiles.document())
    Path("cards.json").write_text(stored)
    assert calibrate_with(["import", "cards.json"], monkeypatch) == 0
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stored.encode())))
    words = shlex.split(command)[1:]
    assert calibrate_with(words if words[0] in ("show", "export", "import") else [*words, "--help"], monkeypatch) == 0


class WithItsLoss(torch.nn.Conv2d):
    def forward(self, images, targets):
        return (super().forward(images).mean((2, 3)) - targets).square().mean()


def users_variables(snippet):
    """What a snippet takes from the program that it is pasted into, or from the file of ours that it goes in."""
    if "torch.onnx.export" in snippet:
        return {"model": torch.nn.Conv2d(3, 4, 3)}
    if "input_ids" in snippet:
        return {"model": calc.load(gallery()["BERT base"])}
    if "model.export" in snippet:
        import keras

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        model(torch.ones(2, 4))
        return {"model": model}
    if "Mismatch" in snippet:
        from calc.sources.onnx.shapes.rules import neural

        return vars(neural) | {"rule": lambda _: lambda function: function}
    if "@rule" in snippet:
        from calc.runtimes.pytorch.rules import elementwise

        return vars(elementwise) | {"rule": lambda _: lambda function: function}
    if "setting(" in snippet:
        return vars(calc.scenario.fields).copy()
    module, images, targets = WithItsLoss(3, 4, 3), torch.ones(2, 3, 16, 16), torch.ones(2, 4)
    return {"model": calc.load("model.onnx"), "module": module, "images": images, "targets": targets}


@pytest.mark.parametrize(("page", "place"), [(page, n) for page, each in SNIPPETS.items() for n in range(len(each))])
def test_each_snippet(page, place, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", "keras")
    exec(SNIPPETS[page][place], {"calc": calc, "torch": torch} | users_variables(SNIPPETS[page][place]))


def test_each_link_leads_to_a_file_and_a_heading():
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT if name == "README.md" else ROOT / "docs") / (file or name)
            assert target.exists(), (name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in slugs, (name, file, anchor)
