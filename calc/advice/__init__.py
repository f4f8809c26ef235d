"""Searches over estimates, and answers to the questions that people ask about them. See docs/planning.md."""

from calc.advice.cards import CardComparison, CardRow, compare_cards
from calc.advice.commands import command
from calc.advice.dataset import DatasetMemory, dataset_memory
from calc.advice.diagnosis import FIGURE_NAMES, Diagnosis, explain
from calc.advice.diagnosis.anchoring import Curve, Extrapolation, Reading, anchor
from calc.advice.diagnosis.carrying import CarriedReading, carry_over
from calc.advice.job import Beside, Progress, estimate_beside
from calc.advice.limits import Limit, largest_batch, limit
from calc.advice.markdown import report
from calc.advice.planning import Plan, plan
from calc.advice.remedy import Remedies, Remedy, remedies
from calc.advice.sizes import Size, adjustable_sizes, amount_of, format_size
from calc.advice.sweeping import Point, Sweep, difference, sweep
from calc.advice.wording import PART_NAMES, describe, headroom_bytes, peak_sentence, verdict_sentence

__all__ = [
    "FIGURE_NAMES", "PART_NAMES", "Beside", "CardComparison", "CardRow", "CarriedReading", "Curve", "DatasetMemory",
    "Diagnosis", "Extrapolation", "Limit", "Plan", "Point", "Progress", "Reading", "Remedies", "Remedy", "Size",
    "Sweep", "adjustable_sizes", "amount_of", "anchor", "carry_over", "command", "compare_cards", "dataset_memory",
    "describe", "difference", "estimate_beside", "explain", "format_size", "headroom_bytes", "largest_batch", "limit",
    "peak_sentence", "plan", "remedies", "report", "sweep", "verdict_sentence",
]  # fmt: skip
