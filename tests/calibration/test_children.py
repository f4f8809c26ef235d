import time

import psutil
import pytest

from calibrate.children import ChildFailed, Children
from calibrate.messages import Task


def task(name, **environment):
    return Task(f"tests.calibration.tasks:{name}", (), environment)


@pytest.fixture(params=[True, False], ids=["forked", "started afresh"])
def forking(request):
    before = set(psutil.Process().children(recursive=True))
    yield request.param
    assert set(psutil.Process().children(recursive=True)) <= before


def test_each_task_has_a_fresh_process_that_waits_at_each_yield(forking):
    with Children(forking) as children:
        with children.running(task("pids", GREETING="hello")) as advance:
            first = advance()
            assert psutil.pid_exists(first)
            assert advance() == "hello"
        assert not psutil.pid_exists(first)
        with children.running(task("pids")) as advance:
            assert advance() != first
            assert advance() is None


def test_a_task_has_its_environment_from_before_the_import(forking):
    with Children(forking) as children:
        assert [children.call(task("greeting_on_import", GREETING=each)) for each in "aab"] == list("aab")


@pytest.mark.parametrize(
    ("name", "reason"),
    [("run_out_of_memory", r"failed \(MemoryError: CUDA out of memory\)"), ("crash", "crashed"), ("absent", "failed")],
)
def test_a_child_that_fails_costs_only_its_own_task(forking, name, reason):
    with Children(forking) as children:
        with pytest.raises(ChildFailed, match=reason):
            children.call(task(name))
        assert children.call(task("pids")) > 0


def test_a_child_that_hangs_is_ended(forking):
    with Children(forking, patience_seconds=0.5) as children:
        with pytest.raises(ChildFailed, match="hung"):
            children.call(task("hang"))
        children.patience_seconds = 60
        assert children.call(task("pids")) > 0


def test_the_watcher_can_end_a_child_at_once(forking):
    start = time.monotonic()

    def impatient():
        if time.monotonic() > start + 0.5:
            raise KeyboardInterrupt

    with Children(forking) as children, pytest.raises(KeyboardInterrupt):
        children.call(task("hang"), impatient)
    assert time.monotonic() < start + 30
