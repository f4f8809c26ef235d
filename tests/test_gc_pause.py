"""A pause of the garbage collector always ends."""

import gc

import pytest

from calc.core.gc_pause import gc_paused


@pytest.fixture(autouse=True)
def gc_enabled():
    gc.enable()
    yield
    gc.enable()


def test_it_pauses_and_resumes_after_an_error():
    with pytest.raises(KeyError), gc_paused():
        with gc_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_it_leaves_off_what_the_program_turned_off():
    gc.disable()
    with gc_paused():
        pass
    assert not gc.isenabled()


def test_another_threads_pause_may_end_just_after_ours_looks(monkeypatch):
    other, isenabled = gc_paused(), gc.isenabled
    other.__enter__()

    def isenabled_then_switch_threads():
        seen = isenabled()
        other.__exit__(None, None, None)
        return seen

    monkeypatch.setattr(gc, "isenabled", isenabled_then_switch_threads)
    with gc_paused():
        pass
    assert isenabled()


def test_overlapping_pauses_do_not_add_up():
    """On a busy server some thread is always in one."""
    first, second = gc_paused(), gc_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert gc.isenabled()
    assert gc.isenabled()
