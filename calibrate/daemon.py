"""Keeps the profiles of this machine's cards fresh, in the time that nobody else needs them."""

import logging
import platform
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NoReturn

from filelock import FileLock, Timeout

from calc.core.errors import Error
from calc.devices import nvml, profile_folder, stored
from calc.devices.profiles.profile import Profile
from calc.devices.profiles.store import writing
from calibrate.calibration import Calibration, Failure
from calibrate.children import Children
from calibrate.interpreter import Interpreter
from calibrate.report import outcome_sentence
from calibrate.targets import Target, choose_allocators, find_targets
from calibrate.watch import Busy, activity

log = logging.getLogger(__name__)

_RETRY_SECONDS = 6 * 3600  # what has failed once usually fails again


def staleness(profile: Profile | None, versions: Mapping[str, str | None], max_age: timedelta) -> str | None:
    """Why a profile has to be measured, if it has."""
    if profile is None:
        return "has no profile"
    if profile.measured > datetime.now(UTC) and profile.implausibility:  # it would never grow old
        return f"is dated {profile.measured.date()}"
    for name, version in versions.items():
        if profile.software.get(name) != version:
            return f"was measured with {name} {profile.software.get(name)}, which is now {version}"
    age = datetime.now(UTC) - profile.measured
    return f"was measured {age.days} days ago" if age > max_age else None


@dataclass
class Daemon:
    gpus: Sequence[str]
    allocators: Sequence[str]
    quick: bool
    interval_seconds: float
    max_age: timedelta
    python: Interpreter
    _not_before: dict[tuple[str, str], float] = field(default_factory=dict)  # by UUID and allocator
    _last_said: dict[str, str] = field(default_factory=dict)

    def run(self) -> NoReturn:
        """Ends only by an exception, which is how signals arrive too."""
        with _only_instance():
            with Children(python=self.python) as children:
                targets = find_targets(self.gpus, children)
            wanted = [(target, choose_allocators(self.allocators, target)) for target in targets]
            log.info("Watching %s. Profiles go to %s.", ", ".join(map(str, targets)), profile_folder())
            while True:
                for target, allocators in wanted:
                    try:
                        self._tend(target, allocators)
                    except Busy as busy:
                        self._say(target, f"waiting, because {busy}.")
                    except Error as error:  # such as a driver in mid-upgrade, or a full disk
                        self._say(target, str(error), logging.ERROR)
                time.sleep(self.interval_seconds)

    def _tend(self, target: Target, allocators: Sequence[str]) -> None:
        uuid = target.device.uuid
        own = {profile.allocator: profile for profile in reversed(stored().profiles) if profile.device.uuid == uuid}
        reasons = {name: staleness(own.get(name), target.versions(name), self.max_age) for name in allocators}
        due = [name for name in allocators if reasons[name] and self._not_before.get((uuid, name), 0) <= time.time()]
        if not due:
            if not any(reasons.values()):
                self._say(target, "up to date.")
            return
        if not target.on_host:
            card = nvml.read_card(uuid)
            if card.exclusive:
                raise Busy("it admits one process at a time, so measuring would lock jobs out: calibrate it by hand")
            if reason := activity(card):
                raise Busy(reason)
        self._say(target, f"measuring, because {'; '.join(f'{name} {reasons[name]}' for name in due)}.")
        self._measure(target, due)

    def _measure(self, target: Target, allocators: list[str]) -> None:
        try:
            with Children(python=self.python) as children:
                # Surveyed again, since PyTorch and its libraries may have been upgraded.
                fresh, *_ = find_targets([target.label if target.on_host else target.device.uuid], children)
                for outcome in Calibration(fresh, children, self.quick).profiles(allocators):
                    failed = isinstance(outcome, Failure)
                    self._say(target, outcome_sentence(outcome), logging.ERROR if failed else logging.INFO)
                    if failed:
                        self._postpone(target, [outcome.allocator])
        except Error:
            self._postpone(target, allocators)
            raise

    def _postpone(self, target: Target, allocators: list[str]) -> None:
        for allocator in allocators:
            self._not_before[target.device.uuid, allocator] = time.time() + _RETRY_SECONDS

    def _say(self, target: Target, text: str, level: int = logging.INFO) -> None:
        """A card that stays busy for a week takes one line."""
        if self._last_said.get(target.label) != text:
            self._last_said[target.label] = text
            log.log(level, "%s: %s", target, text)


def _only_instance() -> AbstractContextManager[object]:
    """Machines that share a folder have different cards, so each has its own lock."""
    with writing():
        try:
            return FileLock(profile_folder() / f".daemon-{platform.node()}.lock", timeout=0).acquire()
        except Timeout:
            raise Error(f"A daemon is already running for {profile_folder()}; stop that one first.") from None
