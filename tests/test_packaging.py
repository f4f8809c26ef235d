"""The wheel, used away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SHIPPED = {"calc": "calc", "calibrate": "calibrate", "data": "calc/data"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for folder in SHIPPED:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(target)
    return target


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_everything_ships_and_data_is_inside_calc(installed):
    for folder, place in SHIPPED.items():
        shipped = {path for path in files_under(ROOT / folder) if path.parts[0] not in ("scripts", "measured")}
        assert shipped == {path for path in files_under(installed / place) if path.parts[0] != "data"}
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"calc", "calibrate"}


def test_it_runs_without_torch_beside_a_data_module_of_the_users_own(installed, tmp_path):
    (tmp_path / "data.py").write_text("raise SystemExit('the wrong data')")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    program = "import calc.cli, sys; print(calc.__file__, file=sys.stderr); calc.cli.main()"
    command = [sys.executable, "-c", program, "estimate", "resnet18", "--gpu", "t4", "--json"]
    environment = os.environ | {"PYTHONPATH": str(installed)}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert finished.stderr.startswith(str(installed))
    assert json.loads(finished.stdout)["verdict"] == "fits"
