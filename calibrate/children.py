"""Runs tasks in fresh child processes, so that one that fails, hangs or crashes costs only itself."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from calibrate.interpreter import Interpreter, find_interpreter
from calibrate.messages import Exited, Raised, Task, Yielded

_POLL_SECONDS = 0.02
_DYING_SECONDS = 10
# A profile describes an allocator with its default settings, whatever the shell that started us has chosen.
_ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")


class ChildFailed(Exception):
    """The message completes the sentence "The measurement ..."."""


class Children(AbstractContextManager["Children"]):
    """A source of children, one at a time. Leaving the `with` block ends every process that it started."""

    def __init__(self, forking: bool = True, patience_seconds: float = 180, python: Interpreter | None = None) -> None:
        self.python = python or find_interpreter()
        self.forking = forking and sys.platform == "linux"
        self.patience_seconds = patience_seconds
        self._worker: subprocess.Popen[bytes] | None = None
        self._replies: SimpleQueue[object] = SimpleQueue()
        self._purpose: object = None
        self._exited = False

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def running(self, task: Task, meanwhile: Callable[[], object] = lambda: None) -> Iterator[Callable[[], Any]]:
        """Gives a function that runs the task to its next `yield`. `meanwhile` may raise to end the child at once."""
        # Frameworks keep what they read on import, such as the visible cards, so a fork can't change the environment.
        # And each has a worker of its own, so that it doesn't meet another's libraries.
        purpose = task.module, task.environment
        if self._worker is None or self._worker.poll() is not None or self._purpose != purpose:
            self.close()
            self._start(task.environment)
        self._purpose, self._exited = purpose, False
        unsent = [task]

        def advance() -> Any:
            self._send(unsent.pop() if unsent else None)  # a child that is waiting goes on at any message
            return self._await_value(meanwhile)

        try:
            yield advance
        except ChildFailed:
            self._end_child()
            raise
        except BaseException:
            self.close()
            raise
        else:
            self._end_child()

    def call(self, task: Task, meanwhile: Callable[[], object] = lambda: None) -> Any:
        with self.running(task, meanwhile) as advance:
            return advance()

    def call_first(self, task: Task) -> Any:
        """As `call`, and finds out whether forking works: it doesn't where importing the framework starts CUDA."""
        try:
            return self.call(task)
        except ChildFailed:
            if not self.forking:
                raise
        self.close()
        self.forking = False
        try:
            return self.call(task)
        except ChildFailed:
            self.forking = True  # that was not the cause
            raise

    def close(self) -> None:
        if worker := self._worker:
            # The worker outlives its children, to collect them.
            psutil.wait_procs(self._kill_children(), timeout=_DYING_SECONDS)
            worker.kill()
            with suppress(OSError), worker:
                self._worker = None

    def _start(self, settings: Mapping[str, str]) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _ALLOCATOR_SETTINGS}
        environment |= {**self.python.environment, **settings}
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking CUDA itself would make it unusable after a fork
        self._worker = subprocess.Popen(
            self.python.command("calibrate.worker", str(os.getpid()), "fork" if self.forking else "once"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C comes to us alone, and we end the children in order
        )
        self._replies = SimpleQueue()
        threading.Thread(target=_relay, args=(self._worker.stdout, self._replies), daemon=True).start()

    def _send(self, message: object) -> None:
        if self._worker and self._worker.stdin:
            with suppress(OSError):  # a worker that has died shows in the replies
                self._worker.stdin.write(pickle.dumps(message))
                self._worker.stdin.flush()

    def _await_value(self, meanwhile: Callable[[], object]) -> object:
        deadline = time.monotonic() + self.patience_seconds
        while time.monotonic() < deadline:
            meanwhile()
            with suppress(Empty):
                match self._replies.get(timeout=_POLL_SECONDS):
                    case Yielded(value):
                        return value
                    case Raised(reason):
                        raise ChildFailed(f"failed ({_gist(reason)})")
                    case Exited(status):
                        self._exited = True
                        raise ChildFailed(f"crashed (exit status {status})")
                    case _:
                        self.close()
                        raise ChildFailed("crashed")
        self.close()
        raise ChildFailed(f"hung for {self.patience_seconds:g} s")

    def _end_child(self) -> None:
        if self._worker and self.forking:
            self._kill_children()
            with suppress(Empty):
                if self._exited or isinstance(self._replies.get(timeout=_DYING_SECONDS), Exited):
                    return
        self.close()

    def _kill_children(self) -> list[psutil.Process]:
        children: list[psutil.Process] = []
        with suppress(psutil.Error):
            if self._worker and self._worker.poll() is None:
                children = psutil.Process(self._worker.pid).children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        return children


def _gist(reason: str) -> str:
    sentence = " ".join(reason.split()).partition(". ")[0].rstrip(".")
    return sentence if len(sentence) <= 300 else f"{sentence[:50]} ... {sentence[-250:]}"


def _relay(pipe: IO[bytes], replies: SimpleQueue[object]) -> None:
    """A queue can be read with a timeout on every platform, and a pipe can't."""
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(pipe))
    replies.put(None)
