"""Find the layer that a user names."""

from collections.abc import Sequence

from calc.core.errors import Error, did_you_mean

Named = tuple[str, Sequence[str], Sequence[str]]  # a layer's name, scope and outputs


def last_named(layers: Sequence[Named], name: str, setting: str) -> int:
    """The position of the last layer that has this name, is in this module, or computes this tensor."""
    for index, (own, scope, outputs) in reversed(list(enumerate(layers))):
        if name == own or name in outputs or any(f"{path}.".startswith(f"{name}.") for path in scope[-1:]):
            return index
    known = {each for own, scope, _ in layers for each in (own, *scope)}
    raise Error(
        f"There is no layer or module {name!r} to {setting} at.{did_you_mean(name, known)} The layer table lists them."
    )
