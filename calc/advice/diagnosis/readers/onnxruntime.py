"""ONNX Runtime's arena, which words a failure the same way on the CPU and on a GPU."""

from collections.abc import Iterator

from calc.advice.diagnosis.failure import Failure, known
from calc.advice.diagnosis.log import Log, size
from calc.advice.diagnosis.readers.common import on_gpu, on_host
from calc.core.notes import Note
from calc.core.units import format_bytes

_NODE = r"running (?P<kind>\w{1,80}?) node\. name:'(?P<name>[^']{0,300})'"
_LONGEST_MESSAGE = 3000
# Only the CPU provider rewrites nodes to the NCHWc layout.
_CPU_NODE = r"_nchwc|running reorder(?:input|output)|cpuallocator|providers/?cpu"
_NO_GPU = (
    r"failed to create cudaexecutionprovider|provider '?cudaexecutionprovider'? is not in available"
    r"|providers:?\['?cpuexecutionprovider'?\]"
)


def read(log: Log) -> Iterator[Failure]:
    for match in log.find(r"failed to allocate memory for requested buffer of size {#size}"):
        start, notes = match.start(), _node(log, match.start())
        node = log.last(_NODE, start - _LONGEST_MESSAGE, start)
        if node and log.first(_CPU_NODE, node.start(), start):
            yield on_host(start, "onnxruntime", size(match), *notes, Note("Only the CPU provider has such a node."))
        elif log.first(_NO_GPU):
            yield on_host(start, "onnxruntime", size(match), *notes, Note("The session had no GPU provider."))
        else:
            doubt = Note("ONNX Runtime words it the same way on the CPU, so check which provider ran the node.", True)
            yield on_gpu(start, "onnxruntime", size(match), *notes, doubt)
    for match in log.find(r"available memory of {#room} is smaller than requested bytes of {#size}"):
        figures = known(requested=size(match), room_under_cap=size(match, "room"))
        headline = f"The arena reached its gpu_mem_limit: {format_bytes(figures['requested'])} was asked for beyond it."
        yield Failure(match.start(), "capped", headline, "onnxruntime", figures, _node(log, match.start()))


def _node(log: Log, position: int) -> tuple[Note, ...]:
    node = log.last(_NODE, position - _LONGEST_MESSAGE, position)
    name = f"{log.as_written(node, 'kind')} {log.as_written(node, 'name')}".strip() if node else None
    return (Note(f"It failed at the node {name}."),) if name else ()
