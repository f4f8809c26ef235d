"""Lend a module's weights to stand-ins for one pass, and leave everything as it was."""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

_NOT_ITS_OWN = (type, ModuleType, FunctionType, logging.Logger, Tensor)
_DEEPEST_HELPER = 3  # objects, such as a criterion and its assigner, that are not modules themselves


class State:
    def __init__(self, module: nn.Module) -> None:
        named = dict(chain(module.named_parameters(), module.named_buffers()))
        self.weights: dict[str, Tensor] = named
        self._containers: list[tuple[Any, Any]] = []  # each with a copy of what it held
        self._places: list[tuple[Any, Any, Tensor]] = []  # container, key, tensor
        self._seen: set[int] = set()
        self._walk(module, _DEEPEST_HELPER)

    def _walk(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, _NOT_ITS_OWN):
            return
        self._seen.add(id(value))
        if isinstance(value, dict | list | set | deque):
            held = dict(value) if isinstance(value, dict) else list(value)
            self._containers.append((value, held))
            for key, child in held.items() if isinstance(held, dict) else enumerate(held):
                if isinstance(child, Tensor) and not isinstance(value, set):
                    self._places.append((value, key, child))
                self._walk(child, depth)
        elif isinstance(value, tuple):
            for child in value:
                self._walk(child, depth)
        elif isinstance(value, nn.Module):
            self._walk(vars(value), _DEEPEST_HELPER)
        elif depth and isinstance(getattr(value, "__dict__", None), dict):
            self._walk(vars(value), depth - 1)

    @contextmanager
    def lent(self, stand_in_for: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
        """Each pass also starts from the same random state, so that all take the same branches."""
        stand_ins = {id(tensor): stand_in_for(name, tensor) for name, tensor in self.weights.items()}
        seeds = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        try:
            for container, key, tensor in self._places:
                if id(tensor) in stand_ins:
                    container[key] = stand_ins[id(tensor)]
            yield
        finally:
            self._restore()
            random.setstate(seeds[0])
            numpy.random.set_state(seeds[1])
            torch.set_rng_state(seeds[2])

    def _restore(self) -> None:
        for container, held in self._containers:
            now, before = (container.values(), held.values()) if isinstance(held, dict) else (container, held)
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(held)
