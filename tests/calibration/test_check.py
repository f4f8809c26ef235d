"""`calibrate check`, on the test double and for real on this machine's memory."""

import getpass
import json
import platform
import re

import pytest

from calc.core.errors import Error
from calc.core.units import GIB, MIB
from calibrate.check import checker
from calibrate.check.checker import largest_that_runs
from calibrate.cli import app
from calibrate.references import HELD_OUT, REFERENCES
from tests.calibration.machine import QUICK, Machine

pytestmark = pytest.mark.frameworks


def findings_in(file):
    text = file.read_text()
    assert not re.search(r"[/\\]|GPU-|d7d7|uuid", text)
    assert not {platform.node(), getpass.getuser()} & set(re.findall(r"[\w.-]+", text))
    (findings,) = json.loads(text)["checks"]
    return findings


def test_a_card_that_the_default_misjudges_fails_the_check_until_it_is_calibrated(tmp_path):
    check = "check", "--quick", "--report", (file := tmp_path / "report.json")
    with Machine(
        tmp_path, cards=["3070"], context_mib=2000, conv_workspace=1, rnn_space=7, desktop=1, others_mib=900
    ) as machine:
        status, out, _ = machine.calibrate(*check)
        assert status == 1 and "ran out of memory, though vramplan says that it fits" in out
        assert findings_in(file)["wrongly_fits"]

        assert machine.calibrate(*QUICK)[0] == 0
        status, out, _ = machine.calibrate(*check)

    findings = findings_in(file)
    assert (status, findings["complete"], findings["wrongly_fits"]) == (0, True, 0)
    assert all(title in out for title in ("Allocated", "Reserved", "Whole process", "Step time", "Default", "Profile"))
    assert len({(job["model"], job["mode"]) for job in findings["jobs"]}) == 12
    for job in findings["jobs"]:
        measured, predicted = job["measured"], job["predicted"]
        assert measured["step_seconds"] > 0 and measured["process_bytes"] - measured["reserved_bytes"] == 2000 * MIB
        within = 0.2 if job["model"] == "lstm" else 0.05  # its plant doesn't follow a real card's formulas
        assert predicted["profile"]["process_bytes"] == pytest.approx(measured["process_bytes"], rel=within)
        assert predicted["default"]["process_bytes"] < 0.85 * measured["process_bytes"]
    assert len(findings["largest_batches"]) == 2
    for search in findings["largest_batches"]:
        assert search["predicted"]["profile"] == pytest.approx(search["measured"], rel=0.05, abs=1)
        assert search["predicted"]["default"] > 1.2 * search["measured"]


def test_a_busy_card_is_checked_only_by_force_and_then_never_filled(tmp_path):
    check = "check", "--quick", "--report", (file := tmp_path / "report.json")
    with Machine(tmp_path, busy_percent=80, rnn_space=7) as machine:
        status, _, errors = machine.calibrate(*check)
        assert (status, "--force" in errors, file.exists()) == (3, True, False)
        assert machine.calibrate(*check, "--force")[0] == 0
    assert (len(findings_in(file)["jobs"]), findings_in(file)["largest_batches"]) == (12, [])


def test_this_machines_memory_is_checked_for_real(tmp_path, monkeypatch):
    """Cut down to the model that is quickest on a CPU, in a budget that holds only a few images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checker, "HELD_OUT", ["vgg11"])
    monkeypatch.setattr(checker, "_SEARCHED", ["vgg11"])
    monkeypatch.setattr(checker, "_HOST_BUDGET_BYTES", GIB)

    app(["check", "--gpu", "cpu", "--quick"], standalone_mode=False)

    findings = findings_in(tmp_path / "vramplan-check.json")
    assert findings["complete"]
    assert all(150 * MIB < job["measured"]["process_bytes"] < 2 * GIB for job in findings["jobs"])
    assert all(job["predicted"]["default"]["step_seconds"] is None for job in findings["jobs"])  # no rates yet
    (search,) = findings["largest_batches"]
    peaks = {trial["batch"]: trial["measured"]["process_bytes"] for trial in search["trials"]}
    assert peaks.get(search["measured"], 0) <= GIB < peaks[search["measured"] + 1]


def test_no_fit_sees_the_checks_models():
    assert not HELD_OUT.keys() & REFERENCES.keys()


def test_a_report_that_cannot_be_written_fails_first_and_replaces_nothing_else(tmp_path):
    (model := tmp_path / "model.onnx").write_text("precious")
    for file, message in (model, "another name"), (tmp_path / "absent/report.json", "can't be"), (tmp_path, "can't be"):
        with pytest.raises(Error, match=message):
            app(["check", "--report", str(file)], standalone_mode=False)
    assert model.read_text() == "precious"


@pytest.mark.parametrize("limit", [0, 1, 7, 100, 1900])
@pytest.mark.parametrize("guess", [0, 1, 100, 2000])
def test_the_largest_batch_is_found_to_a_hundredth_from_any_guess(limit, guess):
    assert 0.99 * limit <= largest_that_runs(lambda batch: "ran" if batch <= limit else "out of memory", guess) <= limit


def test_a_trial_that_fails_for_another_reason_gives_no_largest_batch():
    assert largest_that_runs(lambda batch: "ran" if batch < 120 else "failed", 100) is None
