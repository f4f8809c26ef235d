"""Captures of earlier versions, as JSON of the current one."""

from typing import Any

_STEP = ("name", "kind", "scope", "inputs", "outputs", "attributes", "in_place", "site")


def from_version_1(document: Any) -> Any:
    """It stored each record as a list of its fields, and a type as `[name, bits, floating]`."""

    def named(names: tuple[str, ...], row: Any) -> dict[str, Any]:
        fields = dict(zip(names, row, strict=False))
        if "dtype" in fields:
            fields["dtype"] = fields["dtype"][0]
        if "outputs" in fields:
            fields["outputs"] = results(fields["outputs"])
        return fields

    def results(rows: Any) -> list[dict[str, Any]]:
        return [named(("name", "shape", "dtype", "dropped_after"), row) for row in rows]

    for program in document["programs"]:
        program["inputs"] = results(program["inputs"])
        program["steps"] = [named(_STEP, row) for row in program["steps"]]
        program["formulas"] = {it: named(("terms", "divisor", "exact"), row) for it, row in program["formulas"].items()}
        program["repetitions"] = [named(("axis", "start", "stop"), row) for row in program["repetitions"]]
    weights = {it: named(("shape", "dtype", "parameter", "frozen"), row) for it, row in document["weights"].items()}
    return document | {"weights": weights, "float_type": document["float_type"][0]}
