"""Profiles of an invented card. profile-v1.json stands for the files that users have, so it must never change."""

import json
from pathlib import Path

from calc.devices.profile import parse_profiles

VERSION_1 = Path(__file__).with_name("profile-v1.json")


def document(device=None, **changes):
    original = json.loads(VERSION_1.read_text())
    return original | {"device": original["device"] | (device or {})} | changes


def profile(device=None, **changes):
    return parse_profiles(json.dumps(document(device, **changes)).encode())[0]
