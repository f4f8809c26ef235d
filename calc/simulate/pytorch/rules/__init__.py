"""The rules, grouped by family. Importing a family registers its rules."""

from calc.simulate.pytorch.rules import (  # noqa: F401
    attention,
    convolution,
    decoder,
    delta_rule,
    elementwise,
    experts,
    indexing,
    linear,
    normalisation,
    observed,
    pooling,
    recurrent,
    reductions,
    rotary,
    views,
)
from calc.simulate.pytorch.rules.dispatch import run
from calc.simulate.pytorch.rules.registry import Call

__all__ = ["Call", "run"]
