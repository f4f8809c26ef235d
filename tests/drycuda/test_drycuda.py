import pytest

from tests import drycuda
from tests.drycuda import launcher

pytestmark = pytest.mark.frameworks


def cards_and_used_mib():
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return [(pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetMemoryInfo(card).used >> 20) for card in handles]


def test_a_call_sees_the_cards_and_what_is_planted():
    seen = drycuda.call(cards_and_used_mib, cards=["t4", "tiny"], others_mib=100)
    assert seen == [("drycuda T4", 448 + 100), ("drycuda 2GB", 64 + 100)]


def test_a_failure_shows_the_output():
    with pytest.raises(RuntimeError, match="No module named absent"):
        drycuda.run(drycuda.module("absent"))


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_where_the_double_cannot_run_tests_skip_but_fail_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setattr(launcher, "obstacle", lambda: "no g++")
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="no g") as raised:
        drycuda.run(["true"])
    assert raised.type is outcome
