"""Results as JSON. docs/command-line.md lists the fields, which are public."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from typing import Any

from calc.advice import CardComparison, CardRow
from calc.devices import Card
from calc.engine.result import Estimate
from calc.scenario import Scenario

_FIGURES = ("allocated_bytes", "reserved_bytes", "process_bytes", "low_bytes", "high_bytes", "fits", "verdict", "parts")
_TIMES = ("step_seconds", "low_seconds", "high_seconds")
_OF_A_CARD = ("id", "name", "total_bytes", "usable_bytes", "compute_capability", "calibrated", "guessed")


def document(value: Any) -> Any:
    """A result's fields and its sentence. An estimate within it is cut down to its figures."""
    match value:
        case Scenario():
            return document(value.settings())
        case Estimate():
            return _attributes(value, _FIGURES + _TIMES)
        case Card():
            return _attributes(value, _OF_A_CARD)
        case date():
            return value.isoformat()
        case Mapping():
            return {str(key): document(each) for key, each in value.items()}
        case tuple() | list():
            return [document(each) for each in value]
    if not is_dataclass(value):
        return value
    names = [field.name for field in fields(value)] + ["sentence"] * hasattr(value, "sentence")
    found = _attributes(value, tuple(names))
    if isinstance(value, CardRow):
        found["card"] = value.card and value.card.id
    if isinstance(value, CardComparison):
        found["smallest"] = value.smallest and value.smallest.id
    return found


def _attributes(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: document(getattr(value, name)) for name in names}
