"""The real command on the test double, beside other jobs and under signals."""

import os
import signal
from datetime import UTC, datetime, timedelta

import pytest

from calc.core.units import MIB
from calibrate.daemon import staleness
from tests.calibration.machine import QUICK, Machine, family, read_until, survivors
from tests.devices.profiles import profile

pytestmark = pytest.mark.frameworks

DAEMON = ("--daemon", "--interval", "0.2", *QUICK)


def test_a_busy_card_is_left_alone_unless_forced(tmp_path):
    with Machine(tmp_path, context_mib=777, busy_percent=80) as machine:
        status, _, errors = machine.calibrate(*QUICK)
        assert (status, machine.profiles()) == (1, {})
        assert "80% busy" in errors and "--force" in errors

        machine.intrude()
        assert machine.calibrate(*QUICK, "--force")[0] == 0
        assert machine.profiles()["drycuda T4", "pytorch"].modes["train"].context_bytes == 777 * MIB


def test_a_crashed_child_costs_one_measurement_and_later_interruptions_leave_that_profile(tmp_path):
    with Machine(tmp_path) as machine:
        command, (_, frozen) = machine.ambushed("--watch")
        os.kill(frozen, signal.SIGKILL)
        assert "crashed" in command.communicate()[1]
        good = machine.profiles()
        assert (command.returncode, len(good["drycuda T4", "pytorch"].runs)) == (0, 13)

        for number, status, seconds in (signal.SIGTERM, 143, 0), (signal.SIGKILL, -9, 10):
            command = machine.start(*QUICK)
            machine.intrude("--watch")
            children = family(command)
            command.send_signal(number)
            assert (command.wait(30), len(children), survivors(children, seconds)) == (status, 2, [])
            assert machine.profiles() == good


def test_a_job_that_passes_through_costs_the_command_no_measurement(tmp_path):
    with Machine(tmp_path, context_mib=777, hide_process_memory=1) as machine:
        command, (job, _) = machine.ambushed("--ambush")
        read_until(command.stderr, "Another job arrived")
        assert family(command) == []
        job.kill()
        command.communicate()
        runs = machine.profiles()["drycuda T4", "pytorch"].runs
        assert [run.process_bytes - run.reserved_bytes for run in runs] == [777 * MIB] * 14


def test_the_daemon_waits_gives_way_and_comes_back(tmp_path):
    with Machine(tmp_path, context_mib=777, hide_process_memory=1, pid_shift=100_000) as machine:
        job, _ = machine.intrude()
        daemon = machine.start(*DAEMON)
        read_until(daemon.stderr, "is using it")
        assert family(daemon) == []

        status, _, errors = machine.calibrate(*DAEMON)
        assert status == 2
        assert "already running" in errors

        job.kill()
        read_until(daemon.stderr, "pytorch has no profile")
        job, _ = machine.intrude("--ambush")
        read_until(daemon.stderr, "another job arrived")
        assert (family(daemon), machine.profiles()) == ([], {})

        job.kill()
        assert "after, with each model left out" in read_until(daemon.stderr, "up to date")
        assert family(daemon) == []
        assert machine.profiles()["drycuda T4", "pytorch"].modes["infer"].context_bytes == 777 * MIB
        assert machine.holders() == 0
        daemon.terminate()
        assert daemon.wait(30) == 0


def test_the_daemon_refreshes_after_a_new_driver_and_stops_cleanly_in_mid_measurement(tmp_path):
    card = {"name": "drycuda T4", "uuid": "GPU-d7d7d7d7-d7d7-d7d7-d7d7-d7d7d7d7d700"}
    with Machine(tmp_path) as machine:
        (machine.home / "profiles").mkdir(parents=True)
        (machine.home / "profiles/old.json").write_text(profile(card).to_text())
        daemon = machine.start(*DAEMON)
        read_until(daemon.stderr, "measured with driver 580.65, which is now 580.0-drycuda")
        machine.intrude("--watch")
        children = family(daemon)
        daemon.terminate()
        assert (daemon.wait(30), len(children), survivors(children)) == (0, 2, [])
        assert "Stopped by SIGTERM" in daemon.stderr.read()


@pytest.mark.parametrize(
    ("days", "torch", "reason"), [(29, "2.14.1", None), (31, "2.14.1", "31 days ago"), (1, "2.15.0", "now 2.15.0")]
)
def test_a_profile_is_stale_when_old_or_from_another_torch(days, torch, reason):
    stored = profile(measured=(datetime.now(UTC) - timedelta(days)).isoformat())
    found = staleness(stored, {"driver": "580.65", "torch": torch}, timedelta(30))
    assert reason in found if reason else found is None
