"""The correction that a profile gives: the shipped one, changed wherever the profile has evidence."""

import platform
from dataclasses import replace

from calc.core.notes import Note
from calc.devices.card import HOST, Card
from calc.devices.correction import Correction, Handles, Margin
from calc.devices.defaults import default_correction
from calc.devices.hardware import Hardware
from calc.devices.profiles.measured_spaces import MeasuredRecurrences, MeasuredWorkspaces
from calc.devices.profiles.profile import Profile
from calc.devices.profiles.records import StoredMargin


def calibrated(profile: Profile, card: Card, mode: str) -> Correction:
    terms, on_host = profile.modes[mode], card.id == HOST
    correction = Correction(
        f"calibrated on {profile.measured.date()} ({profile.device.name}, {profile.allocator})",
        card.usable_bytes,
        terms.context_bytes,
        terms.factor,
        below=terms.below.margin(),
        above=terms.above.margin(),
        torch_version=profile.software.get("torch"),
        on_host=on_host,
    )
    if on_host:
        borrowed = Note(f"Host memory was calibrated on another machine, {profile.device.uuid}.", guess=True)
        return replace(correction, notes=(borrowed,) * (profile.device.uuid != platform.node()))
    default = default_correction(card, profile.allocator, mode)

    def margin(stored: StoredMargin, shipped: Margin) -> Margin:
        of_reserved = shipped.of_reserved if profile.had_own_rules else stored.of_reserved
        return Margin(stored.context_bytes, of_reserved, shipped.of_scratch)

    above = margin(terms.above, default.above)
    return replace(
        correction,
        factor=max(terms.factor, 1.0) if profile.had_own_rules else terms.factor,  # less made up for those rules
        workspace=MeasuredWorkspaces(profile.convolutions, default.workspace),
        recurrent_space=MeasuredRecurrences(profile.recurrences, Hardware.of(card)),
        below=margin(terms.below, default.below),
        above=above,
        bandwidth=default.bandwidth,
        handles=_seen(default.handles, profile, mode),
        when_full=default.when_full and replace(default.when_full, context_bytes=above.context_bytes),
    )


def _seen(handles: Handles, profile: Profile, mode: str) -> Handles:
    """A job is spared no more of the context than some reference job was."""
    runs = (run for run in profile.runs if run.mode == mode)
    contexts = [run.process_bytes - run.reserved_bytes for run in runs if run.reserved_bytes]
    most = max(profile.modes[mode].context_bytes - min(contexts), 0) if contexts else 0
    return Handles(*(min(each, most) for each in handles))
