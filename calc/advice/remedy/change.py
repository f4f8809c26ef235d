"""One kind of change to a job, and how its texts are filled in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from calc.advice.remedy import snippets
from calc.advice.remedy.options import Settings
from calc.engine.result import Estimate
from calc.scenario import Scenario

NO_COST = "The results stay the same."

_SNIPPETS = (
    *(snippets.training_pass, snippets.inference_pass, snippets.new_optimizer, snippets.from_pretrained),
    *(snippets.causal_lm, snippets.adapters, snippets.training_arguments, snippets.vllm_serve),
)

# What marks each part of a program, in the order that they must run. Whatever has no mark changes the loaded model.
_BEFORE = ("os.environ", "{from_pretrained}", "{causal_lm}")
_AFTER = (
    *("{adapters}", "fully_shard", "DistributedDataParallel", "{new_optimizer}"),
    *("{training_arguments}", "{training_pass}", "{inference_pass}"),
)


class Harm(IntEnum):
    NONE = 0  # it only leaves out what nobody reads
    SPEED = 1  # at most: the results are the same but for rounding
    RESULTS = 2
    HARDWARE = 3
    JOB = 4  # it is a different job afterwards


@dataclass(frozen=True)
class Change:
    """The texts go through `filled`. The code imports what it uses, `torch` aside, and a test runs every line."""

    title: str
    harm: Harm
    cost: str
    code: Mapping[str, str]  # by framework or loop; the change is offered only for those
    options: Callable[[Estimate], Sequence[Settings]]  # how far it can be taken, gentlest first; none if it can't
    timed: bool = True  # whether all that it costs in time is in the simulated step


def filled(text: str, job: Scenario) -> str:
    """With the changed scenario's fields, its type as PyTorch names it, and the snippets that changes share."""
    shared = {each.__name__: each(job) for each in _SNIPPETS if f"{{{each.__name__}}}" in text}
    return text.format(**vars(job), **shared, dtype=job.float_type.name if job.float_type else None)


def combined_code(pieces: Iterable[str], job: Scenario) -> str:
    """Changes that rewrite the same statement share its snippet, which is printed once."""
    return "\n".join(filled(piece, job) for piece in sorted(dict.fromkeys(pieces), key=_place))


def _place(piece: str) -> int:
    marks = (*enumerate(_BEFORE, -len(_BEFORE)), *enumerate(_AFTER, 1))
    return next((place for place, mark in marks if mark in piece), 0)
