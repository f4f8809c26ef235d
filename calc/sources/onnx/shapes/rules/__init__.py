"""The shapes of each operator's outputs.

The common operators have a rule here, since that is several times quicker than a library and checks that the
sizes agree. All others go to `libraries`.

A rule raises `Mismatch` where the node can't run or breaks its operator's definition, as `NodeCall`'s accessors do, and
`Unknown` where the file leaves the size open. Any other exception is a bug, and is not caught.
"""

from calc.sources.onnx.shapes.rules import (
    data_dependent,
    elementwise,
    indexing,
    layout,
    neural,
    runtime_layouts,
    sequences,
)
from calc.sources.onnx.shapes.rules.call import RULES, Mismatch, NodeCall, Unknown, ValueNeeded

__all__ = [
    "RULES", "Mismatch", "NodeCall", "Unknown", "ValueNeeded", "data_dependent", "elementwise", "indexing", "layout",
    "neural", "runtime_layouts", "sequences",
]  # fmt: skip
