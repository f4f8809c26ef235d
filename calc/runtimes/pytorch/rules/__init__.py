"""The rules, grouped by family. Importing a family registers its rules, so every module here is imported."""

from importlib import import_module
from pkgutil import iter_modules

from calc.runtimes.pytorch.rules.dispatch import run
from calc.runtimes.pytorch.rules.registry import Call

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

__all__ = ["Call", "run"]
