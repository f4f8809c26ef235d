"""Another job on card 0 of the test double. It prints a line once it has started and another once it holds memory.

With `--ambush` it first waits for a measuring child to take the card, and freezes that child there, so that what
follows happens in mid-measurement. With `--watch` it does only that.
"""

import ctypes
import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from calc.devices import local_cards


def freeze_a_child():
    with Path(os.environ["DRYCUDA_LEDGER"]).open("r+b") as ledger:
        while True:
            for holder in local_cards()[0].holders:
                pid = holder.pid - int(os.environ.get("DRYCUDA_PID_SHIFT", 0))
                with suppress(ProcessLookupError):
                    fcntl.lockf(ledger, fcntl.LOCK_EX)  # frozen with the double's lock, it would stop everybody
                    os.kill(pid, signal.SIGSTOP)
                time.sleep(0.5)
                fcntl.lockf(ledger, fcntl.LOCK_UN)
                if holder.pid in [each.pid for each in local_cards()[0].holders]:  # it had not just finished
                    return pid
            time.sleep(0.005)


if __name__ == "__main__":
    print("ready", flush=True)
    frozen = freeze_a_child() if sys.argv[1:] else 0
    if "--watch" not in sys.argv:
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 20)) == 0
    print(frozen, flush=True)
    time.sleep(600)
