"""`--python`: measuring an environment that has PyTorch and nothing of ours."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

from calc.core.errors import Error
from calibrate.children import Children
from calibrate.interpreter import find_interpreter
from calibrate.targets import find_targets
from tests.calibration.machine import Machine

pytestmark = pytest.mark.frameworks

OF_PYTORCH = ("filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy", "typing_extensions")


@pytest.fixture
def environment(tmp_path):
    venv.create(folder := tmp_path / "my env", symlinks=True)
    return folder


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", vars={"base": environment}))


def claim_torch(environment, version):
    (record := site_packages(environment) / f"torch-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")


def test_another_environments_pytorch_is_measured_and_nothing_there_changes(environment, tmp_path, monkeypatch):
    packages = site_packages(environment)
    for distribution in map(metadata.distribution, ("torch", "nvidia-cudnn-cu13", *OF_PYTORCH)):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not name.endswith(".dist-info"):
                (packages / name).symlink_to(distribution.locate_file(name))
    claim_torch(environment, "2.14.0+theirs")
    (packages / "sitecustomize.py").touch()  # importing it would leave a __pycache__
    assert subprocess.run([environment / "bin/python", "-B", "-c", "import psutil"], capture_output=True).returncode
    before = sorted(environment.rglob("*"))
    monkeypatch.chdir(tmp_path)

    with Machine(tmp_path, context_mib=777) as machine:
        status, _, errors = machine.calibrate("--python", "my env", "--quick")

    assert status == 0, errors
    assert {allocator for _, allocator in machine.profiles()} == {"pytorch", "pytorch-expandable"}  # it has no ORT
    assert all(each.used and each.software["torch"] == "2.14.0+theirs" for each in machine.profiles().values())
    assert sorted(environment.rglob("*")) == before


def test_a_python_is_found_as_people_type_it(environment, monkeypatch):
    monkeypatch.setenv("HOME", str(environment.parent))
    monkeypatch.setenv("PATH", str(environment / "bin"))
    monkeypatch.chdir(environment)
    for typed in ("~/my env", "~/my env/bin/python", "python", ".", "./bin/python", f"{environment}/"):
        assert str(site_packages(environment)) in find_interpreter(typed).path


@pytest.mark.parametrize(("typed", "message"), [("absent", "no Python at"), ("", "no Python at"), ("true", "not run")])
def test_what_is_no_python_gets_one_sentence(typed, message):
    with pytest.raises(Error, match=f"{message}.*--python"):
        find_interpreter(typed)


def test_too_old_a_python_is_named(monkeypatch):
    monkeypatch.setattr("calibrate.interpreter.OLDEST_PYTHON", (3, 99))
    with pytest.raises(Error, match=r"needs 3\.99 or later"):
        find_interpreter(sys.executable)


def test_a_missing_or_too_old_pytorch_is_named(environment):
    with pytest.raises(Error, match=r"my env/bin/python has none.*--python"):
        find_targets(["cpu"], Children(python=find_interpreter(str(environment))))
    (site_packages(environment) / "torch.py").touch()
    claim_torch(environment, "1.13.1")
    with pytest.raises(Error, match=r"or later, and this is 1\.13\.1"):
        find_targets(["cpu"], Children(python=find_interpreter(str(environment))))
