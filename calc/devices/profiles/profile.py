"""The stored result of calibrating one device with one allocator. docs/calibration.md describes the format.

Files of every released version must open for ever: add only optional fields, or raise VERSION and convert.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from statistics import median
from typing import Annotated, Any

from pydantic import AwareDatetime, Field, ValidationError

from calc.core.errors import Error
from calc.devices.kernels.rates import Rates
from calc.devices.profiles.measured_rates import impossibilities, measured_rates
from calc.devices.profiles.plausibility import implausibilities
from calc.devices.profiles.records import (
    Device,
    JudgedRun,
    MeasuredConvolution,
    MeasuredRecurrence,
    Name,
    Record,
    Terms,
    TimedKernel,
)

FORMAT = "vramplan-profile"
VERSION = 1

_FAR_WORSE = 0.15  # of the process: more than fragmentation makes of two equally good fits


class DamagedProfile(Error):
    """The message says what is wrong with the file, as a clause."""


class NewerProfile(Error):
    """The file is sound, but a later release wrote it."""


class Profile(Record):
    format: str = FORMAT
    version: int = VERSION
    measured: AwareDatetime
    device: Device
    allocator: Name
    software: Mapping[Name, Name | None]  # versions: driver, cuda, cudnn, torch, ...
    modes: Mapping[str, Terms]
    runs: Annotated[tuple[JudgedRun, ...], Field(min_length=1)]
    convolutions: tuple[MeasuredConvolution, ...] = ()
    recurrences: tuple[MeasuredRecurrence, ...] = ()
    timings: tuple[TimedKernel, ...] = ()

    @property
    def identity(self) -> tuple[str, str, str]:
        """A store holds one profile for each."""
        return self.device.name, self.device.uuid, self.allocator

    @cached_property
    def error_before(self) -> float:
        """The shipped default's median error on the whole process, as a fraction."""
        return median(abs(run.before_bytes / run.process_bytes - 1) for run in self.runs)

    @cached_property
    def error_after(self) -> float:
        """The same for the fit, each model left out of it in turn."""
        return median(abs(run.after_bytes / run.process_bytes - 1) for run in self.runs)

    @property
    def implausibility(self) -> str | None:
        """Why this can't be a real measurement, as a clause. Such a profile opens, but nothing is taken from it."""
        reasons = implausibilities(self.measured, self.device, self.modes.values())
        return next(reasons, None) or self._impossible_rate

    @cached_property
    def _impossible_rate(self) -> str | None:
        return next(impossibilities(self.timings, self.device), None) if self.timings else None

    @property
    def why_unused(self) -> str | None:
        """As a clause."""
        if reason := self.implausibility:
            return f"it is implausible: {reason}"
        if self.error_after >= self.error_before:
            return "it is no better than the shipped default"
        before = max(abs(run.before_bytes / run.process_bytes - 1) for run in self.runs)
        after = max(abs(run.after_bytes / run.process_bytes - 1) for run in self.runs)
        if after > before + _FAR_WORSE:  # a median hides one kind of job
            return f"its worst error is {after:.0%}, where the shipped default's is {before:.0%}"
        return None

    @property
    def used(self) -> bool:
        return self.why_unused is None

    @property
    def had_own_rules(self) -> bool:
        """Whether its misses are those of workspace rules that an earlier release fitted, and that nothing uses now."""
        return bool((self.model_extra or {}).get("workspace_rules"))

    @cached_property
    def rates(self) -> Rates | None:
        return measured_rates(self.timings, self.device, self.measured.date())

    def to_text(self) -> str:
        """JSON with one measurement to a line."""

        def lines(value: object) -> str:
            if isinstance(value, list) and value:
                return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
            return json.dumps(value)

        fields = self.model_dump(mode="json").items()
        return "{\n" + ",\n".join(f" {json.dumps(name)}: {lines(value)}" for name, value in fields) + "\n}\n"


def parse_profiles(content: bytes) -> list[Profile]:
    """One profile, or an export's list of them, in UTF-8 or UTF-16 with or without a byte-order mark."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedProfile("it is not complete JSON") from None
    return [_parse(each) for each in (document if isinstance(document, list) and document else [document])]


def _parse(document: Any) -> Profile:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DamagedProfile("it is not a vramplan profile")
    version = document.get("version")
    if not isinstance(version, int) or version < 1:
        raise DamagedProfile("it has no version")
    if version > VERSION:
        raise NewerProfile(f"its format is version {version}, and this vramplan reads up to {VERSION}")
    try:
        return Profile.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise DamagedProfile(f"{'.'.join(map(str, first['loc']))} is wrong ({first['msg']})") from None
