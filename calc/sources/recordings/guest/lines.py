"""Which line of source an operator comes from, without the folders that it is in."""

import os
import re
import sys
from functools import cache
from types import FrameType

import torch

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_PLUMBING = tuple(os.path.join(os.path.dirname(each), "") for each in (torch.__file__, __file__))
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")


class Lines:
    """A line reads `torchvision/models/resnet.py:146, from train.py:31`: the innermost, and the script's own."""

    def __init__(self, folder: str) -> None:
        self.numbers: dict[str, int] = {}
        self._folder = os.path.join(folder, "")
        self._of_node: dict[int, int] = {}  # by autograd's sequence number
        self.file_name = cache(self._file_name)

    def now(self) -> int:
        """In the backward pass, the line that made the result whose gradient this is."""
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled() and node._sequence_nr() in self._of_node:
            return self._of_node[node._sequence_nr()]
        frame: FrameType | None = sys._getframe()
        places: list[str] = []
        while frame:
            name, is_own = self.file_name(frame.f_code.co_filename)
            if name and (is_own or not places):
                places.append(f"{name}:{frame.f_lineno}")
                if is_own:
                    break
            frame = frame.f_back
        number = self.numbers.setdefault(", from ".join(places) or "PyTorch", len(self.numbers))
        self._of_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, number)
        return number

    def _file_name(self, path: str) -> tuple[str, bool]:
        """Empty for what no user would change; and whether it is their own code."""
        if path.startswith((*_PLUMBING, "<frozen")):
            return "", False
        if installed := _INSTALLED.match(path):
            return path[installed.end() :].replace(os.sep, "/"), False
        if path.startswith(_STANDARD):
            return "", False
        path = os.path.join(self._folder, path)
        return os.path.relpath(path, self._folder) if path.startswith(
            self._folder
        ) and ".." not in path else os.path.basename(path), True
