"""Have Linux refuse a process's writes outside some folders, whatever library or program makes them (landlock(7))."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 38
_WRITES, _REFER, _TRUNCATE = 0b1_1111_1111_0010, 1 << 13, 1 << 14  # the last two came with versions 2 and 3


@contextmanager
def writes_only_in(folders: Iterable[str]) -> Iterator[Callable[[], None] | None]:
    """What a child calls between fork and exec. None where the system has no Landlock."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or (version := libc.syscall(_CREATE_RULESET, None, 0, 1)) < 2:  # version 1 breaks renaming
        yield None
        return
    access = _WRITES | _REFER | _TRUNCATE * (version >= 3)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("Q", access), 8, 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)

    def restrict() -> None:
        if libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or libc.syscall(_RESTRICT_SELF, rules, 0):
            raise OSError("Landlock refused its rules")

    try:
        yield restrict
    finally:
        os.close(rules)
