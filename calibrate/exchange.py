"""Moves profiles between machines."""

import sys
from collections.abc import Sequence
from pathlib import Path

from calc.core.errors import Error
from calc.core.units import MIB
from calc.devices import calibration_command, profile_folder, stored
from calc.devices.names import spelling
from calc.devices.profiles.profile import DamagedProfile, NewerProfile, Profile, parse_profiles
from calc.devices.profiles.store import write_atomically

_LARGEST_FILE_BYTES = 256 * MIB  # about a thousand profiles


def nothing_stored() -> str:
    return f"There are no profiles in {profile_folder()}; run `{calibration_command()}` or `calibrate import FILE`."


def select(card: str | None) -> list[Profile]:
    """The stored profiles, or those of the cards whose name holds `card`."""
    profiles = stored().profiles
    if not profiles:
        raise Error(nothing_stored())
    chosen = [profile for profile in profiles if spelling(card or "") in spelling(profile.device.name)]
    if not chosen:
        names = ", ".join(sorted({profile.device.name for profile in profiles}))
        raise Error(f"No profile is for {card!r}; choose from {names}.")
    return sorted(chosen, key=lambda profile: (profile.device.name, profile.allocator))


def as_text(profiles: Sequence[Profile]) -> str:
    return "[\n" + ",\n".join(profile.to_text().rstrip() for profile in profiles) + "\n]\n"


def export(profiles: Sequence[Profile], path: Path) -> None:
    try:
        if path.exists():
            parse_profiles(_content(path))
        write_atomically(path, as_text(profiles))
    except (DamagedProfile, NewerProfile):
        raise Error(f"{path} exists and is not an earlier export; choose another name.") from None
    except OSError as error:
        raise Error(f"{path} can't be written ({error.strerror}); choose another file.") from None


def read(path: Path) -> list[Profile]:
    source = "Standard input" if str(path) == "-" else path
    try:
        profiles = parse_profiles(sys.stdin.buffer.read(_LARGEST_FILE_BYTES) if str(path) == "-" else _content(path))
    except OSError as error:
        raise Error(f"{source} can't be read ({error.strerror}); give a file from `calibrate export`.") from None
    except NewerProfile as newer:
        raise Error(f"{source} can't be imported, because {newer}; upgrade vramplan.") from None
    except DamagedProfile as damage:
        raise Error(f"{source} can't be imported, because {damage}; write it again with `calibrate export`.") from None
    for profile in profiles:
        if reason := profile.implausibility:
            raise Error(
                f"{source} can't be imported, because its profile of {profile.device.name} is implausible: {reason}; "
                "calibrate that card again, or export the others with --gpu."
            )
    return profiles


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LARGEST_FILE_BYTES)
