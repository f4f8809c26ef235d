from dataclasses import replace

import pytest

from calc.core.units import GIB, MIB
from calc.devices.nvml import Holder, LocalCard
from calibrate import watch
from calibrate.watch import Busy, Reading, Watch

IDLE = LocalCard("GPU-1", "Invented X1", 16 * GIB, 15 * GIB, GIB, 0, False, ())


class Scene:
    def __init__(self, sharing=False, **start):
        self.card = replace(IDLE, **start)
        self.watch = Watch("GPU-1", sharing, lambda uuid: self.card)
        self.watch.before_child()

    def becomes(self, used_mib, *holders):
        self.card = replace(IDLE, used_bytes=GIB + used_mib * MIB, holders=holders)
        return self.watch


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(watch, "_SETTLING_SECONDS", 0)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"holders": (Holder(7, None),)}, "process 7"),
        ({"utilisation": 60}, "60% busy"),
        ({"used_bytes": 9 * GIB}, "9.00"),
    ],
)
def test_a_card_in_use_is_busy(state, reason):
    with pytest.raises(Busy, match=reason):
        Scene(**state)


def test_a_desktop_may_take_more_than_an_unknown_program_but_not_everything():
    Scene(has_desktop=True, used_bytes=9 * GIB, utilisation=25)
    for state in {"used_bytes": 13 * GIB}, {"utilisation": 60}, {"holders": (Holder(7, None),)}:
        with pytest.raises(Busy):
            Scene(has_desktop=True, **state)


def test_the_childs_own_figure_stands_whatever_the_desktop_does():
    scene = Scene()
    reading = scene.becomes(900, Holder(4242, 700 * MIB)).reading()
    assert reading == Reading(700 * MIB, "process")
    assert scene.becomes(200).after_child(reading)


@pytest.mark.parametrize("holders", [(), (Holder(4242, None),)], ids=["unlisted", "listed without bytes"])
@pytest.mark.parametrize(("left_mib", "trusted"), [(0, True), (200, False), (-200, False)])
def test_a_difference_is_trusted_only_if_the_card_returns_to_where_it_was(holders, left_mib, trusted):
    scene = Scene()
    reading = scene.becomes(900, *holders).reading()
    assert reading == Reading(900 * MIB, "device difference")
    assert scene.becomes(left_mib).after_child(reading) == trusted


def test_a_second_process_is_another_job_even_under_the_same_id():
    scene = Scene()
    scene.becomes(900, Holder(0, None)).during_child()
    with pytest.raises(Busy, match="arrived"):
        scene.becomes(1300, Holder(0, None), Holder(0, None)).during_child()


def test_a_job_that_is_not_listed_shows_by_its_memory():
    with pytest.raises(Busy, match="arrived"):
        Scene().becomes(3000).after_child(None)


def test_sharing_measures_beside_a_job_but_distrusts_a_run_during_which_one_came():
    job, child, late = Holder(7, GIB), Holder(8, 700 * MIB), Holder(9, GIB)
    scene = Scene(sharing=True, holders=(job,), utilisation=99)
    assert scene.becomes(700, job, child).reading() == Reading(700 * MIB, "process")
    disturbed = scene.becomes(1724, job, child, late).reading()
    assert not scene.becomes(1024, job, late).after_child(disturbed)
