"""One reader for each program's wordings. Each yields every failure that it finds, wherever it is in the log."""

from calc.advice.diagnosis.failure import Failure
from calc.advice.diagnosis.log import Log
from calc.advice.diagnosis.readers import (
    cuda,
    host,
    launchers,
    llama_cpp,
    lookalikes,
    mps,
    onnxruntime,
    paddle,
    pytorch,
    tensorrt,
    vllm,
    xla,
)

_READERS = (cuda, host, launchers, llama_cpp, lookalikes, mps, onnxruntime, paddle, pytorch, tensorrt, vllm, xla)


def failures_in(log: Log) -> list[Failure]:
    return [failure for reader in _READERS for failure in reader.read(log)] or list(cuda.read_loosely(log))
