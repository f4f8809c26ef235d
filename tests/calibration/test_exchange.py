import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier

import pytest
from typer.testing import CliRunner

import calc
from calc.core.errors import Error
from calc.devices import find_card, stored
from calc.devices.profiles.store import save, save_unless_outdated
from calc.graph import example
from calibrate.cli import app
from calibrate.daemon import staleness
from tests.devices.profiles import IMPLAUSIBLE, VERSION_1, document, profile


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path / "server"))


def calibrate(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options).stdout


def test_show_lists_profiles_with_their_errors_and_keeps_names_as_text():
    assert "no profiles" in calibrate("show")
    save(profile({"name": "[bold]X2"}))
    save(profile()).write_text("{")

    summary = calibrate("show")

    assert "damaged" in summary
    assert "[bold]X2 pytorch 2026-03-14 500 MiB 10.0% 1.0% yes" in " ".join(summary.split())
    assert "plain-cnn train amp-fp16 200 4.66 GiB -20.0% -2.0%" in " ".join(calibrate("show", "--gpu", "x2").split())
    with pytest.raises(Error, match=r"choose from \[bold\]X2"):
        calibrate("show", "--gpu", "t4")


def test_a_laptop_plans_for_a_servers_cards(tmp_path, monkeypatch):
    originals = {each.identity: each for each in (profile(), profile({"name": "Invented X2"}))}
    for each in originals.values():
        save(each)
    calibrate("export", file := tmp_path / "my cards é.json")
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    piped = calibrate("export", "--gpu", "x2")

    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path / "laptop"))
    calibrate("import", "-", input=piped)
    assert len(stored().profiles) == 1
    calibrate("import", file)

    assert {each.identity: each for each in stored().profiles} == originals
    assert find_card("Invented X2").calibrated


def with_later_keys(value):
    """A new key in every object, but for `modes` and `software`, which are tables."""
    if isinstance(value, list):
        return [*map(with_later_keys, value)]
    if not isinstance(value, dict):
        return value
    return {name: with_later_keys(each) for name, each in value.items()} | (
        {} if "train" in value or "torch" in value else {"later": 7}
    )


def test_unknown_keys_anywhere_are_kept_and_change_no_figure(tmp_path):
    lstm = {"cell": "LSTM", "steps": 2, "batch": 2, "inputs": 2, "hidden": 2, "element_bytes": 4}
    plain = document(recurrences=[lstm | {"space_bytes": {"reserve": 192}}])
    figures = []
    later = with_later_keys(plain)
    for each in plain, later:
        calibrate("import", "-", input=json.dumps(each))
        result = calc.estimate(example("resnet18"), calc.Scenario(mode="train", gpu="Invented X1"))
        figures.append((result.process_bytes, result.low_bytes, result.high_bytes))

    assert figures[0] == figures[1]
    assert calibrate("export").count('"later": 7') == json.dumps(later).count('"later": 7') > 20


def test_accented_names_travel_whole_in_an_ascii_locale(tmp_path):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    (file := tmp_path / "é.json").write_bytes(json.dumps(document({"name": "Café X1"}), ensure_ascii=False).encode())
    for arguments in ["import", file], ["show", "--runs"], ["export", file]:
        subprocess.run([sys.executable, "-m", "calibrate", *arguments], env=ascii_only, check=True)
    assert json.loads(file.read_bytes())[0]["device"]["name"] == "Café X1"


def test_an_import_never_replaces_a_later_measurement():
    save(profile(measured="2026-06-01T00:00:00Z"))
    assert "skipped" in calibrate("import", VERSION_1)
    assert stored().profiles[0].measured.month == 6


def test_twelve_imports_at_once_keep_the_newest():
    start = Barrier(12)

    def adopt(month):
        measurement = profile(measured=f"2025-{month:02}-01T00:00:00Z")
        start.wait()
        save_unless_outdated(measurement)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(adopt, range(12, 0, -1)))
    assert [each.measured.month for each in stored().profiles] == [12]


@pytest.mark.parametrize("reason", IMPLAUSIBLE)
def test_an_implausible_profile_is_refused(tmp_path, reason):
    device, changes = IMPLAUSIBLE[reason]
    (tmp_path / "odd.json").write_text(json.dumps([document({"name": "Invented X2"}), document(device, **changes)]))
    with pytest.raises(Error, match=f"Invented X1 is implausible: .*{reason}"):
        calibrate("import", tmp_path / "odd.json")
    assert not stored().profiles


def test_a_stored_profile_from_the_future_is_flagged_and_gives_way():
    save(odd := profile(measured="2062-03-14T09:30:00Z"))
    assert "not used, because it is implausible" in calibrate("show")
    assert json.loads(calibrate("export"))[0]["measured"].startswith("2062")
    assert staleness(odd, {}, timedelta(days=30))
    assert "imported" in calibrate("import", VERSION_1)
    assert find_card("Invented X1").calibrated.year == 2026


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "can't be read"),
        ("<html>", "not complete JSON"),
        ("{}", "not a vramplan profile"),
        (json.dumps(document(version=2)), "version 2.*upgrade vramplan"),
        (json.dumps([document(), document(allocator=None)]), "allocator is wrong"),
    ],
    ids=range(5),
)
def test_nothing_is_imported_beside_a_bad_file(tmp_path, content, message):
    if content:
        (tmp_path / "bad.json").write_text(content)
    with pytest.raises(Error, match=message):
        calibrate("import", VERSION_1, tmp_path / "bad.json")
    assert not stored().profiles


def test_an_export_replaces_only_an_earlier_export(tmp_path):
    save(profile())
    for _ in range(2):
        calibrate("export", tmp_path / "cards.json")
    (model := tmp_path / "model.onnx").write_text("precious")
    with pytest.raises(Error, match="another name"):
        calibrate("export", model)
    assert model.read_text() == "precious"
    with pytest.raises(Error, match="can't be written"):
        calibrate("export", tmp_path / "absent" / "cards.json")
