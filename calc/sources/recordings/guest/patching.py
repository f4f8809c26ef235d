"""Replace a library's function, now or when it is imported."""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import update_wrapper
from importlib.util import find_spec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def patch(owner: Any, *names: str) -> Callable[[Function], Function]:
    """A decorator for a replacement, which takes the original first. Names that this release lacks are passed over."""

    def decorate(replacement: Function) -> Function:
        for name in names:
            if (original := getattr(owner, name, None)) is not None:
                setattr(owner, name, _bound(replacement, original))
        return replacement

    return decorate


def _bound(replacement: Function, original: Function) -> Function:
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    return update_wrapper(patched, original, ("__module__", "__name__", "__qualname__", "__doc__"), updated=())


class _AfterImport:
    """A finder that leaves the finding to the others."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)

    def find_spec(self, name: str, *_: object) -> Any:
        if not (hooks := self.waiting.pop(name, None)):
            return None
        spec = find_spec(name)
        self.waiting[name] = hooks  # libraries look for a module long before they import it
        if spec is None or spec.loader is None:
            return spec

        @patch(spec.loader, "exec_module")
        def execute(original: Function, module: ModuleType) -> None:
            original(module)
            for hook in self.waiting.pop(module.__name__, ()):
                hook(sys.modules[module.__name__])

        return spec


_FINDER = _AfterImport()


def after_import(name: str) -> Callable[[Function], Function]:
    def decorate(hook: Function) -> Function:
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        if name in sys.modules:
            hook(sys.modules[name])
        else:
            _FINDER.waiting[name].append(hook)
        return hook

    return decorate
