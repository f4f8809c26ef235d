"""Searches over estimates, and answers to the questions that people ask about them. See docs/planning.md."""

from calc.advice.diagnosis.dataset import DatasetMemory, dataset_memory
from calc.advice.diagnosis.explanation import explain
from calc.advice.diagnosis.extrapolation import Curve, Extrapolation, Reading, anchor
from calc.advice.diagnosis.failure import FIGURE_NAMES, Diagnosis
from calc.advice.diagnosis.reported_peaks import CarriedReading, carry_over
from calc.advice.epochs import Epoch, epoch
from calc.advice.estimator import Beside, Progress, estimate_beside
from calc.advice.fits import Fits, ModelRow, Way, fits
from calc.advice.planning import Plan, plan
from calc.advice.ranking import Remedies, Remedy, remedies
from calc.advice.reports.commands import command
from calc.advice.reports.markdown import report
from calc.advice.reports.wording import (
    PART_NAMES,
    describe,
    headroom_bytes,
    largest_tensor_sentence,
    peak_sentence,
    time_sentence,
    verdict_sentence,
)
from calc.advice.scripts import DryRun, run_script
from calc.advice.searches.cards import CardComparison, CardRow, compare_cards
from calc.advice.searches.frontier import Edge, frontier
from calc.advice.searches.limits import Limit, largest_batch, limit, recommended_batch
from calc.advice.searches.sizes import adjustable_sizes, amount_of, format_size
from calc.advice.searches.sweeps import Sweep, SweepPoint, difference, sweep
from calc.network.grid import Size

__all__ = [
    "FIGURE_NAMES", "PART_NAMES", "Beside", "CardComparison", "CardRow", "CarriedReading", "Curve", "DatasetMemory",
    "Diagnosis", "DryRun", "Edge", "Epoch", "Extrapolation", "Fits", "Limit", "ModelRow", "Plan", "Progress", "Reading",
    "Remedies", "Remedy", "Size", "Sweep", "SweepPoint", "Way", "adjustable_sizes", "amount_of", "anchor",
    "carry_over", "command", "compare_cards", "dataset_memory", "describe", "difference", "epoch", "estimate_beside",
    "explain", "fits", "format_size", "frontier", "headroom_bytes", "largest_batch", "largest_tensor_sentence",
    "limit", "peak_sentence", "plan", "recommended_batch", "remedies", "report", "run_script", "sweep", "time_sentence",
    "verdict_sentence",
]  # fmt: skip
