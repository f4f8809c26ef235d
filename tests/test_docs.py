"""Every command and snippet in the manual runs as printed, beside stand-ins for the user's own files."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import calibrate.cli
from calc.cli import main
from calc.graph import gallery
from tests.advice import messages
from tests.devices import profiles

pytestmark = pytest.mark.frameworks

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
    monkeypatch.setattr(
        "calc.sources.hub.Repository.file", lambda _, name: {"config.json": gallery()["Qwen3 0.6B"]}.get(name)
    )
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


@pytest.mark.parametrize(("page", "place"), [(page, n) for page, each in SNIPPETS.items() for n in range(len(each))])
def test_each_snippet(page, place):
    env = os.environ | {"KERAS_BACKEND": "torch", "KERAS_HOME": "keras", "PYTHONPATH": str(ROOT)}
    words = [sys.executable, "-m", "tests.snippets", SNIPPETS[page][place]]
    finished = subprocess.run(words, env=env, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_each_link_leads_to_a_file_and_a_heading():
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT if name == "README.md" else ROOT / "docs") / (file or name)
            assert target.exists(), (name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in slugs, (name, file, anchor)
