"""Which of a log's failures is the one to explain."""

from collections.abc import Iterable

from calc.advice.diagnosis.failure import Failure
from calc.advice.diagnosis.log import Log

# A traceback names `loss` and `step` too, but with no number after them. Slurm's "STEP 12.0 ON node" is a job's end.
_CARRIED_ON = (
    r"(?:epoch|step|iter|iteration|loss|(?:using|trying|with|to)batch(?:_?size)?)[:=(\[]?\d(?!\d*\.\d+on)"
    r"|retrying|resuming|restarting|falling back|skipping (?:this)? batch|\d(?:it/s|s/it)"
)


def decisive(failures: Iterable[Failure], log: Log) -> Failure | None:
    """The last, since the program survived the others, unless it is only the echo of one just before it."""
    found = sorted(failures, key=lambda failure: failure.position)
    found = [failure for failure in found if failure.cause != "warning"] or found
    if not found:
        return None
    chosen = later = found.pop()
    for earlier in reversed(found):
        if log.first(_CARRIED_ON, earlier.position, later.position):
            break
        if _explains(earlier, chosen):
            chosen = earlier
        later = earlier
    return chosen


def _explains(earlier: Failure, later: Failure) -> bool:
    """One failure is often reported several times, by each layer and each rank, and not always in full."""
    fuller = len(earlier.figures) > len(later.figures)
    if earlier.cause == later.cause:
        return (fuller and _same_request(earlier, later)) or (later.cause in later.follows and not later.figures)
    return earlier.cause in later.follows and (fuller or not later.figures)


def _same_request(earlier: Failure, later: Failure) -> bool:
    one, other = earlier.figures.get("requested", 0), later.figures.get("requested", 0)
    return not other or later.cause in later.follows or abs(one - other) <= other / 100  # one of them may be rounded
