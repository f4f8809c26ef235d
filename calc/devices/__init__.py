"""The cards, and what each adds to a simulated job."""

from calc.devices.card import HOST, Card, has_bf16
from calc.devices.correction import Correction
from calc.devices.kernels.convolution import Convolution
from calc.devices.lookup import calibration_command, card_of, cards, correction_for, find_card
from calc.devices.nvml import LocalCard, local_cards
from calc.devices.profiles.store import profile_folder, stored

__all__ = [
    "HOST",
    "Card",
    "Convolution",
    "Correction",
    "LocalCard",
    "calibration_command",
    "card_of",
    "cards",
    "correction_for",
    "find_card",
    "has_bf16",
    "local_cards",
    "profile_folder",
    "stored",
]
