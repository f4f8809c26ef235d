import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date

import pytest

from calc import advice, estimate
from calc.core.errors import Error
from calc.core.units import GIB, MIB
from calc.devices import Convolution, card_of, cards, correction_for, find_card, profile_folder, stored
from calc.devices.kernels.workspace import shipped_rules
from calc.devices.profiles.store import save
from calc.graph import mlp
from calc.scenario import Scenario
from tests.devices.profiles import IMPLAUSIBLE, VERSION_1, document, profile

T4 = {
    "name": "Tesla T4",
    "total_bytes": 15 * GIB,
    "usable_bytes": 14900 * MIB,
    "multiprocessors": 40,
    "threads_per_multiprocessor": 1024,
}
CALL = Convolution("forward", (2, 32, 8, 8), (16, 32, 5, 5), (2, 16, 8, 8), 1, (1, 1), (1, 1), 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path / "home of é"))
    profile_folder().mkdir(parents=True)
    return profile_folder()


def correction(gpu, **settings):
    return correction_for(Scenario(**{"mode": "train", "allocator": "pytorch", **settings}), find_card(gpu))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_profile_opens_however_windows_saved_it(folder, encoding):
    (folder / "copied.json").write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")

    card, found = find_card("invented x1"), correction("Invented X1")

    assert card == cards()[-1]
    assert (card.id, card.calibrated, card.multiprocessors) == ("Invented X1", date(2026, 3, 14), 48)
    assert (found.capacity_bytes, found.context_bytes, found.factor) == (16000 * MIB, 500 * MIB, 1.02)
    assert (found.below.context_bytes, found.above.context_bytes) == (10 * MIB, 20 * MIB)
    assert found.workspace(CALL) == shipped_rules((8, 6))(CALL)  # one probe is no evidence against those
    assert "2026-03-14" in found.description
    assert correction("Invented X1", mode="infer").context_bytes == 450 * MIB
    assert (stored().profiles[0].error_before, stored().profiles[0].error_after) == pytest.approx((0.1, 0.01))


def test_a_profile_is_written_with_all_that_version_1_had_and_keeps_fields_from_later_releases():
    def as_far_as(old, new):
        if isinstance(old, dict):
            return {name: as_far_as(value, new[name]) for name, value in old.items()}
        return [as_far_as(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new

    old = json.loads(VERSION_1.read_text())
    assert as_far_as(old, json.loads(save(profile()).read_text())) == old
    assert json.loads(save(profile(later={"a": 1})).read_text())["later"] == {"a": 1}


def test_a_profile_that_is_far_worse_on_one_model_is_not_used_whatever_its_median():
    runs = json.loads(VERSION_1.read_text())["runs"]
    runs[0]["after_bytes"] = 2 * runs[0]["process_bytes"]
    assert "its worst error is 100%" in profile(runs=runs).why_unused


def test_a_catalogue_card_takes_its_own_profile_under_every_name():
    before = correction("t4")
    save(profile(T4))

    assert find_card("t4") == find_card("Tesla T4")
    assert [card.usable_bytes for card in cards() if card.calibrated] == [14900 * MIB]
    assert correction("t4").context_bytes == 500 * MIB != before.context_bytes
    assert correction("t4", calibration="default").context_bytes == before.context_bytes
    assert "calibrated" not in correction("l4").description


def test_no_calibration_adds_nothing():
    save(profile(T4))
    none = correction("t4", calibration="none")
    assert (none.context_bytes, none.factor, none.workspace(CALL), none.notes) == (0, 1.0, 0, ())
    assert none.range(GIB, [CALL]) == (GIB, GIB)


def test_a_changed_home_is_noticed(tmp_path, monkeypatch):
    save(profile(T4))
    assert find_card("t4").calibrated
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path / "absent"))
    assert not find_card("t4").calibrated


def test_cards_of_one_name_share_the_newest_profile_unless_their_memory_differs():
    terms = {"train": {"context_bytes": 123 * MIB, "factor": 1}}
    save(profile({"uuid": "GPU-2"}, measured="2026-05-01T00:00:00Z", modes=terms))
    save(profile())
    save(profile({"uuid": "GPU-3", "total_bytes": 8 * GIB, "usable_bytes": 8 * GIB}))

    assert len(stored().profiles) == 3
    assert correction("Invented X1 16GB").context_bytes == 123 * MIB
    assert correction("Invented X1 8GB").capacity_bytes == 8 * GIB
    with pytest.raises(Error, match="several cards"):
        find_card("Invented X1")


def rtx_3060(gib, usable_mib):
    name = "NVIDIA GeForce RTX 3060"
    return profile({"name": name, "uuid": f"GPU-{gib}", "total_bytes": gib * GIB, "usable_bytes": usable_mib * MIB})


def test_a_smaller_namesake_leaves_the_catalogues_card_alone_and_each_can_be_chosen():
    listed = find_card("rtx-3060")
    save(small := rtx_3060(8, 7900))
    assert find_card("rtx-3060") == find_card("RTX 3060") == listed
    assert find_card("NVIDIA GeForce RTX 3060") == find_card("rtx-3060-8gb") == card_of(small)

    save(rtx_3060(12, 11800))
    assert correction("rtx-3060").capacity_bytes == correction("RTX 3060 12GB").capacity_bytes == 11800 * MIB
    assert correction("RTX 3060 8GB").capacity_bytes == 7900 * MIB
    assert all(find_card(card.id) == card for card in cards())
    with pytest.raises(Error, match="Choose from rtx-3060, NVIDIA GeForce RTX 3060 8GB"):
        find_card("NVIDIA GeForce RTX 3060")


@pytest.mark.parametrize("calibration", ["default", "none"])
def test_without_calibration_no_answer_depends_on_the_profiles(calibration):
    def answers():
        model, job = mlp("784,4096,10"), Scenario(mode="train", batch=64, gpu="t4", calibration=calibration)
        others = [estimate(model, replace(job, gpu=name)).to_json() for name in ("t4", "Tesla T4", "3060", "cpu")]
        return others, advice.compare_cards(model, job, batches=False), advice.limit(model, job, "batch").largest

    before, host = answers(), profile({"kind": "cpu", "name": "cpu"})
    for each in (profile(T4 | {"usable_bytes": 13 * GIB}), rtx_3060(8, 7900), profile(), host):
        save(each)
    assert answers() == before
    assert find_card("Invented X1", calibration).usable_bytes == 16000 * MIB


@pytest.mark.parametrize("reason", IMPLAUSIBLE)
def test_a_stored_implausible_profile_opens_flagged_and_unused(reason):
    before = find_card("t4"), correction("t4")
    device, changes = IMPLAUSIBLE[reason]
    path = save(original := profile(T4 | device, **changes))

    assert stored().profiles == (original,)
    assert not original.used
    assert (find_card("t4"), replace(correction("t4"), notes=before[1].notes)) == before
    assert reason in correction("t4").notes[-1].text
    assert path.read_text() == original.to_text()


def test_asking_for_a_card_whose_profile_is_implausible_says_so():
    save(profile(measured="2062-03-14T00:00:00Z"))
    with pytest.raises(Error, match="in the future"):
        find_card("Invented X1")


def test_another_allocator_gets_the_default_and_is_told_so():
    save(profile())
    found = correction("Invented X1", allocator="pytorch-expandable")
    assert "default" in found.description
    assert "calibrated for pytorch," in found.notes[-1].text


def test_a_fit_that_is_no_better_than_the_default_is_not_used():
    runs = [run | {"after_bytes": run["before_bytes"]} for run in document()["runs"]]
    save(profile(T4, runs=runs))

    assert not find_card("t4").calibrated
    assert "default" in correction("t4").description
    assert "no better" in correction("t4").notes[-1].text


def test_a_host_profile_is_never_applied_to_a_gpu():
    assert correction("cpu").notes[0].guess
    save(profile(T4 | {"kind": "cpu"}))

    assert correction("cpu").on_host
    assert correction("cpu").context_bytes == 500 * MIB
    assert correction("cpu").capacity_bytes == find_card("cpu").usable_bytes != T4["usable_bytes"]
    assert not any(card.calibrated for card in cards())
    assert "default" in correction("t4").description


@pytest.mark.parametrize(
    "content",
    [
        "",
        VERSION_1.read_text()[:500],
        "[]",
        "[" * 100_000,
        json.dumps(document(runs=[])),
        json.dumps(document(version="one")),
        json.dumps(document({"usable_bytes": 0})),
        json.dumps(document({"name": "\x1b[2J"})),
        VERSION_1.read_text().replace('"factor": 1.02', '"factor": NaN'),
        VERSION_1.read_text().replace('"of_reserved": 0.02', '"of_reserved": -0.5'),
    ],
    ids=range(10),
)
def test_a_damaged_profile_is_reported_and_set_aside(content, caplog):
    path = save(profile(T4))
    assert find_card("t4").calibrated
    path.write_text(content)

    assert "default" in correction("t4").description
    assert "damaged" in caplog.text
    assert "damaged" in correction("t4").notes[-1].text
    assert not any("damaged" in note.text for note in correction("l4").notes)
    assert not path.exists()
    assert path.with_suffix(".json.damaged").read_text() == content


def test_asking_for_a_card_whose_profile_is_damaged_says_so():
    save(profile()).write_text("{")
    with pytest.raises(Error, match="damaged"):
        find_card("Invented X1")


def test_a_newer_format_is_refused_but_neither_set_aside_nor_replaced():
    path = save(profile(T4))
    path.write_text(newer := json.dumps({"format": "vramplan-profile", "version": 2}))

    assert "Upgrade vramplan" in correction("t4").notes[-1].text
    with pytest.raises(Error, match="upgrade vramplan"):
        save(profile(T4))
    assert path.read_text() == newer


def test_a_failed_write_leaves_the_last_profile(folder, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = save(profile())
    before = path.read_text()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Error, match="No space left"):
        save(profile(measured="2026-05-01T00:00:00Z"))
    assert path.read_text() == before
    assert not list(folder.glob("*.tmp"))


def test_readers_never_see_half_a_profile():
    def write_then_read(day):
        save(profile(measured=f"2026-05-{day:02}T00:00:00Z"))
        return len(stored().profiles), stored().problems

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, range(1, 25))) == {(1, ())}


def test_without_profiles_an_estimate_imports_nothing_to_read_them():
    script = (
        "import sys, calc.devices as d, calc.scenario as s; d.correction_for(s.Scenario(), d.find_card('t4'));"
        "print(sorted({'pydantic', 'pynvml', 'filelock'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
