"""What dry runs and captures both need to stand in PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class QuietMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first call imports torch._dynamo, which takes seconds


def operands(values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results."""
    if not isinstance(values, list | tuple):
        return [values] if isinstance(values, Tensor) else []
    return [tensor for each in values for tensor in operands(each)]


def with_operands(values: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(values, list | tuple):
        return (list if isinstance(values, list) else tuple)([with_operands(each, change) for each in values])
    return change(values) if isinstance(values, Tensor) else values
