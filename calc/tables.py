"""An estimate's weights and activations as tables, layer by layer or rolled up by module."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from calc.core.errors import Error
from calc.core.text import printable
from calc.core.units import format_shape
from calc.engine.result import Estimate

Row = Mapping[str, Any]

NO_MODULE = "(top level)"
_WEIGHT_COLUMNS = ("name", "module", "layer", "shape", "dtype", "parameters", "bytes", "trainable")
_ACTIVATION_COLUMNS = (
    "name",
    "module",
    "kind",
    "shape",
    "dtype",
    "output_bytes",
    "saved_bytes",
    "live_bytes",
    "exact",
    "operations",
    "seconds",
)
_ROLLED_UP: Mapping[str, Callable[[Iterable[Any]], Any]] = {
    "parameters": sum,
    "bytes": sum,
    "trainable": any,
    "output_bytes": sum,
    "saved_bytes": sum,
    "live_bytes": max,
    "exact": all,
    "operations": lambda each: _sum_if_known([*each]),
    "seconds": lambda each: _sum_if_known([*each]),
}
_STARTS_A_FORMULA = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Table:
    """A column whose name ends in `bytes` holds integer bytes."""

    columns: tuple[str, ...]
    rows: Sequence[Row]
    weighed_by: str  # the column that `heaviest` sorts by

    def heaviest(self, count: int) -> "Table":
        rows = sorted(self.rows, key=itemgetter(self.weighed_by), reverse=True)
        return Table(self.columns, rows[:count], self.weighed_by)

    def to_json(self) -> list[dict[str, Any]]:
        return [{name: list(row[name]) if name == "shape" else row[name] for name in self.columns} for row in self.rows]

    def to_csv(self) -> str:
        """It starts with a byte-order mark, without which Excel misreads UTF-8."""
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # also safe where the separator is a semicolon
        writer.writerow(self.columns)
        writer.writerows([_cell(row[name]) for name in self.columns] for row in self.rows)
        return "\ufeff" + text.getvalue()


def weight_table(estimate: Estimate, depth: int | None = None, search: str = "") -> Table:
    """One row for each weight, or with `depth` for each module that many levels down. `search` applies first."""
    return _table(_matching(estimate.weights, search), _WEIGHT_COLUMNS, "bytes", depth, "tensors")


def activation_table(estimate: Estimate, depth: int | None = None, search: str = "") -> Table:
    """One row for each layer in the order that they run, or with `depth` for each module that many levels down."""
    weighed_by = "saved_bytes" if any(row.saved_bytes for row in estimate.activations) else "output_bytes"
    return _table(_matching(estimate.activations, search), _ACTIVATION_COLUMNS, weighed_by, depth, "layers")


def deepest(estimate: Estimate) -> int:
    """The largest `depth` that changes anything; 0 where the file names no modules."""
    modules = {row.module for row in estimate.weights} | {row.module for row in estimate.activations}
    return max((module.count(".") + 1 for module in modules if module), default=0)


def worth_showing(table: Table) -> list[str]:
    """A row's name tells its module, so that column is left to the exports, as is one in which no row has a figure."""
    hidden = {"module"} if "name" in table.columns else set()
    hidden |= {"dtype"} if "kind" in table.columns else set()
    hidden |= {name for name in ("saved_bytes", "operations", "seconds") if not any(r.get(name) for r in table.rows)}
    return [name for name in table.columns if name not in hidden]


def label_of(row: Row) -> str:
    """A row's name for a reader. A weight that the exporter renamed, such as val_784, gets its module's too."""
    name: str = row.get("name") or row["module"]
    return f"{row['module']} ({name})" if "layer" in row and row["module"] not in name else name


def _matching(items: Iterable[object], search: str) -> Iterable[object]:
    """Those with every word in their name, module or kind. In a module's path, a model's name has _ for a dot."""
    words = search.casefold().replace(".", "_").split()

    def matches(item: object) -> bool:
        text = " ".join(getattr(item, name, "") for name in ("name", "module", "kind")).casefold().replace(".", "_")
        return all(word in text for word in words)

    return filter(matches, items) if words else items


def _table(items: Iterable[object], columns: tuple[str, ...], weighed_by: str, depth: int | None, count: str) -> Table:
    rows = [{name: getattr(item, name) for name in columns} for item in items]
    if depth is None:
        return Table(columns, rows, weighed_by)
    if depth < 1:
        raise Error(f"depth can't be {depth}. Give 1 for the outermost modules, or more.")
    modules: dict[str, list[Row]] = {}
    for row in rows:
        modules.setdefault(".".join(row["module"].split(".")[:depth]) or NO_MODULE, []).append(row)
    combined = [name for name in columns if name in _ROLLED_UP]
    rolled_up = [
        {"module": module, count: len(members)}
        | {name: _ROLLED_UP[name](member[name] for member in members) for name in combined}
        for module, members in modules.items()
    ]
    return Table(("module", count, *combined), rolled_up, weighed_by)


def _sum_if_known(amounts: Sequence[Any]) -> Any:
    return None if None in amounts else sum(amounts)


def _cell(value: Any) -> object:
    """A spreadsheet runs a cell that looks like a formula, so a name that does gets an apostrophe first."""
    if isinstance(value, tuple):
        return format_shape(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_STARTS_A_FORMULA) else text
