"""A draft that was lowered from an ONNX graph, with what the passes read from that."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from calc.network.calls import Running
from calc.network.draft import Draft, Hold
from calc.sources.onnx.graph import SizedGraph


@dataclass(eq=False, kw_only=True)
class Export(Draft):
    graph: SizedGraph
    recast: set[str]  # tensors that the code cast to the type that they had at export
    # Each reads from the finished layers what Python's variables hold.
    variable_readers: list[Callable[["Export", Running], Iterable[Hold]]] = field(default_factory=list)

    def variables(self, running: Running) -> Iterable[Hold]:
        return (hold for read in self.variable_readers for hold in read(self, running))
