"""The rules, grouped by family. Importing a family registers its rules."""

from calc.runtimes.pytorch.rules import (  # noqa: F401
    attention,
    chunked_loss,
    convolution,
    decoder,
    delta_rule,
    elementwise,
    experts,
    indexing,
    linear,
    mamba,
    multimodal,
    normalisation,
    observed,
    pooling,
    recurrent,
    reductions,
    rotary,
    views,
)
from calc.runtimes.pytorch.rules.dispatch import run
from calc.runtimes.pytorch.rules.registry import Call

__all__ = ["Call", "run"]
