"""A dry run changes nothing of the user's. These scripts need no torch, so each ends as one that used no card."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from calc import Error, Scenario, advice
from calc.cli import main
from calc.sources.recordings import dry_run
from calc.sources.recordings.landlock import writes_only_in

MINE = {"notes.txt": "mine", "runs/old/log.txt": "old", "data/a.txt": "a", "link.txt": "mine"}
EVERY_KIND_OF_WRITE = """
import glob, gzip, os, shutil, sqlite3, subprocess, sys, tarfile, tempfile
from pathlib import Path

with open("notes.txt", "a") as file:
    file.write(" too")
assert Path("notes.txt").read_text() == Path("link.txt").read_text() == "mine too"
Path("link.txt").write_text("through a link")
shutil.rmtree("runs")
assert not os.path.exists("runs/old/log.txt") and "runs" not in os.listdir()
Path("runs/new").mkdir(parents=True)
assert os.listdir("runs") == ["new"]
Path(os.path.abspath("data/b.txt")).write_text("b")
assert sorted(glob.glob("data/*")) == ["data/a.txt", "data/b.txt"] == sorted(map(str, Path("data").rglob("*.txt")))
os.replace("data/a.txt", "data/c.txt")
assert sorted(os.listdir("data")) == ["b.txt", "c.txt"] and Path("data/c.txt").read_text() == "a"
shutil.move("data", "moved")
shutil.copytree("moved", "../beside")
with tarfile.open("all.tar", "w") as archive:
    archive.add("moved")
sqlite3.connect("study.db").execute("create table trials (loss)")
with tempfile.NamedTemporaryFile(dir=".") as file:
    assert os.path.exists(file.name)
home = os.getcwd()
os.chdir("runs/new")
assert os.getcwd() == os.path.join(home, "runs/new") and Path("../../moved/c.txt").read_text() == "a"
subprocess.run([sys.executable, "-c", "open('by_a_child', 'w')"], check=True)
assert os.listdir() == ["by_a_child"] and os.environ["WANDB_MODE"] == "disabled"
print("all as expected")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Whatever the test does in it, it must end as it was."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    for name, text in MINE.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).symlink_to("notes.txt") if name == "link.txt" else Path(name).write_text(text)
    before = sorted(tmp_path.rglob("*"))
    yield folder
    assert sorted(tmp_path.rglob("*")) == before
    assert {name: (folder / name).read_text() for name in MINE} == MINE


def last_lines(code):
    with pytest.raises(dry_run.ScriptFailed) as failure:
        advice.run_script([sys.executable, "-c", code], Scenario(gpu="t4"))
    return failure.value.last_lines


@pytest.mark.parametrize("with_landlock", [True, False])
def test_the_script_sees_its_own_writes_and_nobody_else_does(folder, with_landlock, monkeypatch):
    if not with_landlock:
        monkeypatch.setattr(dry_run, "writes_only_in", lambda _: nullcontext())
    assert last_lines(EVERY_KIND_OF_WRITE) == ["all as expected"]


def test_of_the_cache_only_downloads_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCH_HOME", raising=False)
    (tmp_path / "best.pt").write_text("mine")
    code = "open('best.pt', 'w'); os.mkdir('torch'); open('torch/resnet.pth', 'w')"
    assert not last_lines(f"import os; os.chdir(os.environ['XDG_CACHE_HOME']); {code}")
    assert (tmp_path / "best.pt").read_text() == "mine" and (tmp_path / "torch/resnet.pth").exists()


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="This system has no such RAM disk.")
def test_a_file_on_the_ram_disk_is_kept_too():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        Path(name, "data").touch()
        shared = "multiprocessing.Array('i', 4)[0] = 1"
        assert not last_lines(f"import multiprocessing, shutil; shutil.rmtree({name!r}); {shared}")
        assert Path(name, "data").exists()


def test_linux_stops_a_write_that_goes_around_python(folder):
    with writes_only_in([]) as restrict:
        if not restrict:
            pytest.skip("This system has no Landlock.")
    assert "denied" in last_lines("import os; os.system('rm -r runs; echo lost > notes.txt')")[-1]


def test_without_landlock_the_scripts_own_shell_commands_are_refused(folder, monkeypatch):
    monkeypatch.setattr(dry_run, "writes_only_in", lambda _: nullcontext())
    assert "could change your files" in last_lines("import os; os.system('rm -r runs')")[-1]


def test_a_script_that_fails_shows_its_last_lines_and_exits_2(folder, capsys):
    assert main(["run", "--gpu", "t4", "--", sys.executable, "-c", "open('x', 'w'); raise KeyError('no data')"]) == 2
    *_, theirs, ours = capsys.readouterr().err.splitlines()
    assert theirs == "  | KeyError: 'no data'" and "failed with status 1" in ours


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_process_and_no_file(folder, sign, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    words = ["run", "--", sys.executable, "-c", "import time; open('half.pt', 'w'); time.sleep(600)"]
    process = subprocess.Popen(
        [sys.executable, "-m", "calc.cli", *words],
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    while not [*scratch.rglob("half.pt")]:
        assert process.poll() is None
        time.sleep(0.05)
    (child,) = psutil.Process(process.pid).children()
    process.send_signal(sign)
    assert process.wait(30) == 128 + sign
    assert not child.is_running() and not [*scratch.iterdir()]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("torchrun --nproc-per-node 2 train.py", "one process"),
        ("python -m torch.distributed.run train.py", "one process"),
        ("accelerate launch train.py", "one process"),
        ("train.py", "python train.py"),
        ("SEED=1 python train.py", "Set SEED before"),
        ("no-such-program", "no program"),
        (f"{sys.executable} -I train.py", "Leave them out"),
    ],
)
def test_a_command_that_cant_be_followed_gets_a_sentence(command, said):
    with pytest.raises(Error, match=said):
        advice.run_script(command.split(), Scenario(gpu="t4"))


def test_only_a_recording_is_replaced(folder, capsys):
    assert main(["run", "-o", "notes.txt", "--", sys.executable, "-c", "pass"]) == 2
    assert "no recording" in capsys.readouterr().err
