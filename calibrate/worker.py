"""The process that measuring children come from. `calibrate.children` starts it and talks to it.

Importing torch takes seconds, so the worker does that once, never touches CUDA, and forks a child for each task.
Where it can't or mustn't fork, it runs one task itself and exits.
"""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name

from calibrate.messages import Exited, Raised, Task, Yielded

_PR_SET_PDEATHSIG = 1


def serve(parent: int, forking: bool) -> None:
    _end_with(parent)
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print must not mix with the replies

    def send(message: object) -> None:
        replies.write(pickle.dumps(message))
        replies.flush()

    worker = os.getpid()
    while sys.platform == "linux" and forking:
        task: Task = pickle.load(sys.stdin.buffer)
        with suppress(Exception):  # the child meets the same error, and reports it
            _prepare(task)
        if not (child := os.fork()):
            _end_with(worker)
            _run(task, send)
        send(Exited(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    _run(pickle.load(sys.stdin.buffer), send)


def _prepare(task: Task) -> None:
    """Import the task's module, and let it do once whatever else every child would repeat."""
    module = resolve_name(task.module)
    if prepare := getattr(module, "prepare", None):
        prepare()


def _run(task: Task, send: Callable[[object], None]) -> None:
    try:
        for value in resolve_name(task.function)(*task.arguments):
            send(Yielded(value))
            pickle.load(sys.stdin.buffer)
    except Exception as error:
        send(Raised(f"{type(error).__name__}: {error}"))
    finally:
        os._exit(0)


def _end_with(parent: int) -> None:
    """Even a parent that is killed outright leaves no child on the card."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    if sys.platform == "win32":
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    serve(int(sys.argv[1]), forking=sys.argv[2] == "fork")
