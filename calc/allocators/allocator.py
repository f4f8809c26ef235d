"""What `replay` needs of an allocator."""

from abc import ABC, abstractmethod
from math import inf
from typing import Any, Generic, TypeVar

Handle = TypeVar("Handle", bound=tuple[Any, ...])  # it starts with the bytes handed out, with whatever rounding adds


class Allocator(ABC, Generic[Handle]):
    def __init__(self, capacity: int | None) -> None:
        self.capacity = inf if capacity is None else capacity
        self.reserved = 0  # taken from the device

    @abstractmethod
    def allocate(self, size: int, stream: int) -> Handle | None:
        """None where it is out of memory."""

    @abstractmethod
    def free(self, block: Handle) -> None: ...


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
