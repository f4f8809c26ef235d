"""Tasks that misbehave, for the children to run."""

import os
import signal
import time

ON_IMPORT = os.environ.get("GREETING")


def greeting_on_import():
    yield ON_IMPORT


def pids():
    print("noise on standard output", flush=True)
    yield os.getpid()
    yield os.environ.get("GREETING")


def run_out_of_memory():
    raise MemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    yield


def crash():
    os.kill(os.getpid(), signal.SIGTERM)
    yield time.sleep(60)


def hang():
    yield time.sleep(60)
