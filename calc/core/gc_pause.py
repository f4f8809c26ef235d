"""Pause Python's garbage collector during work that makes many objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """The collector would scan the same live objects again and again, which is slower than linear.

    The switch is the whole process's, so only a call that found it on touches it, and that call always turns it back
    on. Threads that overlap can shorten each other's pause, but never prolong it.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
