"""Another job on card 0 of the test double. It prints a line once it holds memory, and then waits.

With `--ambush` it first waits for a measuring child to take the card, and freezes that child there, so that what
follows happens in mid-measurement. With `--watch` it does only that.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

from calc.devices import local_cards


def freeze_a_child():
    while True:
        for holder in local_cards()[0].holders:
            with suppress(ProcessLookupError):
                os.kill(pid := holder.pid - int(os.environ.get("DRYCUDA_PID_SHIFT", 0)), signal.SIGSTOP)
                time.sleep(0.3)
                if holder.pid in [each.pid for each in local_cards()[0].holders]:  # it had not just finished
                    return pid
        time.sleep(0.005)


if __name__ == "__main__":
    frozen = freeze_a_child() if sys.argv[1:] else 0
    if "--watch" not in sys.argv:
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 20)) == 0
    print(frozen, flush=True)
    time.sleep(600)
