"""The folder of profiles: one file for each device and allocator, so that many machines can share it."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from calc.core.errors import Error

if TYPE_CHECKING:
    from calc.devices.profiles.profile import Profile

HOME_VARIABLE = "VRAMPLAN_HOME"
_SET_ASIDE = ".damaged"
_LOCK_SECONDS = 30

_Listing = tuple[tuple[str, int, int, int], ...]  # each file's path, inode, size and time


@dataclass(frozen=True, slots=True)
class Problem:
    """A file in the folder that can't be used."""

    path: Path
    text: str

    def concerns(self, device_name: str) -> bool:
        return self.path.name.startswith(f"{_slug(device_name)}.")


@dataclass(frozen=True, eq=False)
class StoredProfiles:
    """The folder at one moment. The same object comes back until a file changes, so it can key a cache."""

    profiles: tuple[Profile, ...]  # the newest first
    problems: tuple[Problem, ...]


def profile_folder() -> Path:
    return Path(_folder(os.environ.get(HOME_VARIABLE)))


def stored() -> StoredProfiles:
    """Every estimate calls this, so it costs one listing of the folder unless a file has changed."""
    listing = []
    with suppress(OSError), os.scandir(_folder(os.environ.get(HOME_VARIABLE))) as entries:
        for entry in entries:
            if entry.name.endswith((".json", _SET_ASIDE)) and not entry.name.startswith("."):
                with suppress(OSError):
                    status = entry.stat()
                    listing.append((entry.path, status.st_ino, status.st_size, status.st_mtime_ns))
    return _read(tuple(listing))


def save(profile: Profile) -> Path:
    """Replace the profile of that device and allocator, wholly or not at all."""
    path = _path_of(profile)
    with writing():
        _make_way(path)
        write_atomically(path, profile.to_text())
    return path


def save_unless_outdated(profile: Profile) -> bool:
    """False where a later measurement is stored. It compares under the lock, since imports may run side by side."""
    path = _path_of(profile)
    with writing():
        if any(rival.measured > profile.measured and not rival.implausibility for rival in _make_way(path)):
            return False
        write_atomically(path, profile.to_text())
    return True


def _path_of(profile: Profile) -> Path:
    return profile_folder() / ".".join([*map(_slug, profile.identity), "json"])


def _make_way(path: Path) -> list[Profile]:
    """What a write would replace. A damaged file is set aside, and one from a later release stops the write."""
    from calc.devices.profiles.profile import DamagedProfile, NewerProfile, parse_profiles

    try:
        return parse_profiles(path.read_bytes())
    except FileNotFoundError:
        pass
    except DamagedProfile:
        path.replace(_aside(path))
    except NewerProfile as newer:
        raise Error(f"{path} was not replaced, because {newer}; upgrade vramplan, or remove that file.") from None
    return []


@contextmanager
def writing() -> Iterator[None]:
    """Holds the folder's lock, and explains a folder that can't be written."""
    from filelock import FileLock

    folder = profile_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=_LOCK_SECONDS):
            yield
    except OSError as error:
        reason = error.strerror or "another program holds its lock"
        raise Error(
            f"Profiles can't be written to {folder} ({reason}); set {HOME_VARIABLE} to another folder."
        ) from None


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _folder(home: str | None) -> str:
    return os.path.join(os.path.expanduser(home) if home else _user_data(), "profiles")  # noqa: PTH111, PTH118 (speed)


@cache
def _user_data() -> str:
    from platformdirs import user_data_dir

    return user_data_dir("vramplan", appauthor=False)


@lru_cache(4)
def _read(listing: _Listing) -> StoredProfiles:
    found = [each for file in sorted(listing) for each in _read_file(*file)]
    problems = tuple(each for each in found if isinstance(each, Problem))
    profiles = [each for each in found if not isinstance(each, Problem)]
    return StoredProfiles(tuple(sorted(profiles, key=lambda profile: profile.measured, reverse=True)), problems)


@lru_cache(1024)
def _read_file(name: str, *identity: int) -> tuple[Profile | Problem, ...]:
    from calc.devices.profiles.profile import DamagedProfile, NewerProfile, parse_profiles

    path = Path(name)
    if name.endswith(_SET_ASIDE):
        return (Problem(path, f"A damaged profile was set aside as {path}. Calibrate again, then delete it."),)
    try:
        return tuple(parse_profiles(path.read_bytes()))
    except OSError as error:
        text = f"The profile {path} can't be read ({error.strerror}). Check its permissions."
    except NewerProfile as newer:
        text = f"The profile {path} is not used, because {newer}. Upgrade vramplan."
    except DamagedProfile as damage:
        outcome = f"It was set aside as {_aside(path).name}" if _set_aside(path, identity) else "It is not used"
        text = f"The profile {path} is damaged: {damage}. {outcome}; calibrate again."
        logging.getLogger("vramplan").warning(text)
    return (Problem(path, text),)


def _set_aside(path: Path, identity: tuple[int, ...]) -> bool:
    with suppress(Error), writing():
        status = path.stat()
        if (status.st_size, status.st_mtime_ns) == identity[1:]:  # nobody has mended it since
            path.replace(_aside(path))
            return True
    return False


def _aside(path: Path) -> Path:
    return path.with_name(path.name + _SET_ASIDE)


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:64] or "unnamed"
