"""One spelling for a module, which checkpoints, transformers and vLLM each name in their own way."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import translate

from calc.core.errors import Error

_ROOT = "~"
_ROOTS = re.compile(r"^((model|language_model|backbone|thinker)\.)+")
_SPELT_ROOTS = ("", "model.", "model.language_model.", "language_model.model.", "language_model.", "backbone.")
_OLDER_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ONE_EXPERT = re.compile(r"(?<=\.experts)\.(\d+|\*)(?=\.|$)")


def canonical(module: str) -> str:
    """`language_model.model.layers.3.block_sparse_moe.experts.7.w2` becomes `~.layers.3.mlp.experts.down_proj`."""
    return f"{_ROOT}.{_renamed(_ROOTS.sub('', module))}"


def _renamed(path: str) -> str:
    path = _ONE_EXPERT.sub("", path.replace("vision_tower.vision_model.", "vision_tower."))
    return ".".join(_OLDER_NAMES.get(part, part) for part in path.split("."))


class Modules:
    """Those that a list names: by any run of their path's parts, with `*` for any text, or by `re:` and a pattern."""

    def __init__(self, names: Iterable[str]) -> None:
        names = [*names]
        plain = [each.strip(".") for each in names if not each.startswith("re:")]
        plain = [(canonical if _ROOTS.match(each) else _renamed)(each) for each in plain]
        self._exact = {each.removesuffix(".weight") for each in plain if "*" not in each}
        globs = [translate(f"*.{each}.*") for each in plain if "*" in each]
        self._glob = re.compile("|".join(globs)) if globs else None
        try:
            self._patterns = [re.compile(each.removeprefix("re:")) for each in names if each.startswith("re:")]
        except re.error as error:
            raise Error(f"The quantisation config's {error.pattern!r:.60} is no valid pattern. Correct it.") from None

    def __contains__(self, module: str) -> bool:
        """`module` is canonical."""
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        if (self._exact and not self._exact.isdisjoint(runs)) or (self._glob and self._glob.match(f".{module}.")):
            return True
        return any(pattern.match(name) for pattern in self._patterns for name in _spellings(module))


def _spellings(module: str) -> Iterator[str]:
    """A regular expression can't be renamed, so it is tried on each name that the module may have had."""
    path = module.removeprefix(f"{_ROOT}.")
    paths = [path]
    if ".experts." in path:
        paths.append(path.replace(".experts.", ".experts.0."))
        older = {new: old for old, new in _OLDER_NAMES.items()}
        paths.append(".".join(older.get(part, part) for part in paths[-1].split(".")))
    in_the_decoder = path.startswith(("layers.", "lm_head"))
    return (root + each for root in (_SPELT_ROOTS if in_the_decoder else _SPELT_ROOTS[:2]) for each in paths)
