"""Profiles of an invented card. profile-v1.json stands for the files that users have, so it must never change."""

import json
from pathlib import Path

from calc.core.units import GIB, MIB
from calc.devices.profiles.profile import parse_profiles

VERSION_1 = Path(__file__).with_name("profile-v1.json")


def _terms(**changes):
    return {"modes": {"train": {"context_bytes": 500 * MIB, "factor": 1} | changes}}


# A part of the reason: (changes to the device, other changes)
IMPLAUSIBLE = {
    "500 MiB usable": ({"usable_bytes": 500 * MIB}, {}),
    "80.0 GiB usable": ({"usable_bytes": 80 * GIB}, {}),
    "no card has 15.0 KiB": ({"total_bytes": 15360, "usable_bytes": 15095}, {}),
    "compute capability 75.0": ({"compute_capability": [75, 0]}, {}),
    "40,000 multiprocessors": ({"multiprocessors": 40_000}, {}),
    "factor is 0.001": ({}, _terms(factor=0.001)),
    "factor is 102": ({}, _terms(factor=102)),
    "context is 500 B": ({}, _terms(context_bytes=500)),
    "context is 14.0 GiB": ({}, _terms(context_bytes=14 * GIB)),
    "range is wider": ({}, _terms(above={"of_reserved": 500})),
    "in the future": ({}, {"measured": "2062-03-14T09:30:00Z"}),
    "before calibrate existed": ({}, {"measured": "1970-01-01T00:00:00Z"}),
}


def document(device=None, **changes):
    original = json.loads(VERSION_1.read_text())
    return original | {"device": original["device"] | (device or {})} | changes


def profile(device=None, **changes):
    return parse_profiles(json.dumps(document(device, **changes)).encode())[0]
