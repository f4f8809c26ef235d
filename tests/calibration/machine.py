"""A pretend machine with a store of its own, on which the real command and other jobs run."""

import signal
import time
from contextlib import ExitStack, suppress

import psutil

from calc.devices import local_cards
from calc.devices.profiles.profile import parse_profiles
from tests import drycuda

QUICK = ("--quick", "--allocator", "pytorch")


class Machine(ExitStack):
    def __init__(self, folder, cards=("t4",), **plants):
        super().__init__()
        self.home = folder / "home"
        self.options = {"cards": cards, "ledger": folder / "ledger", **plants}

    def start(self, *arguments, module="calibrate", **env):
        command = drycuda.module(module, *arguments)
        process = self.enter_context(drycuda.start(command, env={"VRAMPLAN_HOME": self.home, **env}, **self.options))
        self.callback(process.kill)
        return process

    def calibrate(self, *arguments, **env):
        """The exit status, and what it printed on each stream."""
        process = self.start(*arguments, **env)
        out, errors = process.communicate(timeout=600)
        return process.returncode, out, errors

    def intrude(self, *arguments):
        """Once it has arrived: the other job, and the process id of the child that it froze."""
        job = self.start(*arguments, module="tests.calibration.intruder")
        job.stdout.readline()
        return job, int(job.stdout.readline())

    def ambushed(self, kind):
        """The command, caught in one of its reference jobs, and what `intrude` returns."""
        command = self.start(*QUICK)
        read_until(command.stderr, "pytorch: 14 measurements")
        command.send_signal(signal.SIGSTOP)  # or it might finish before the other job has started
        job = self.start(kind, module="tests.calibration.intruder")
        job.stdout.readline()
        command.send_signal(signal.SIGCONT)
        return command, (job, int(job.stdout.readline()))

    def holders(self):
        """How many processes have a context on the first card."""
        return drycuda.call(count_holders, **self.options)

    def profiles(self):
        found = [parse_profiles(path.read_bytes())[0] for path in self.home.glob("profiles/*.json")]
        return {(profile.device.name, profile.allocator): profile for profile in found}


def count_holders():
    return len(local_cards()[0].holders)


def read_until(stream, text):
    seen = ""
    while text not in seen:
        line = stream.readline()
        assert line, f"{text!r} never came, after:\n{seen}"
        seen += line
    return seen


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def survivors(processes, seconds=0):
    deadline = time.monotonic() + seconds
    while True:
        alive = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.05)
