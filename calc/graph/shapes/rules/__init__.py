"""The shapes of each operator's outputs.

The common operators have a rule here, since that is several times quicker than a library and checks that the
sizes agree. All others go to `libraries`.
"""

from calc.graph.shapes.rules import data_dependent, elementwise, indexing, layout, neural, runtime_layouts, sequences
from calc.graph.shapes.rules.call import RULES, Call, Mismatch, Unknown, ValueNeeded

__all__ = [
    "RULES", "Call", "Mismatch", "Unknown", "ValueNeeded",
    "data_dependent", "elementwise", "indexing", "layout", "neural", "runtime_layouts", "sequences",
]  # fmt: skip
