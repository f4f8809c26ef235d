"""The cards, and what each adds to a simulated job."""

from calc.devices.card import HOST, Card
from calc.devices.convolution import Convolution
from calc.devices.correction import Correction
from calc.devices.lookup import cards, correction_for, find_card

__all__ = ["HOST", "Card", "Convolution", "Correction", "cards", "correction_for", "find_card"]
