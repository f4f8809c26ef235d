"""Imports point one way, and the heavy libraries stay where they belong."""

import ast
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import from itself and from those above it. docs/architecture.md has the same list.
LEVELS = [
    ("calc.core",),
    ("calc.scenario",),
    ("calc.devices",),
    ("calc.traces",),
    ("calc.allocators",),
    ("calc.network",),
    ("calc.sources",),
    ("calc.graph",),
    ("calc.engine",),
    ("calc.runtimes",),
    ("calc.estimation",),
    ("calc.tables",),
    ("calc.advice",),
    ("calc",),  # the public names
    ("calc.cli", "calc.ui", "calc.app"),
    ("calibrate",),
]
GUEST = "calc.sources.recordings.guest"  # it is imported under another name, in the user's Python
ONLY_IN = {
    "torch": ("calc.sources.capture.observing", GUEST, "calibrate"),
    "streamlit": ("calc.ui", "calc.app"),
    "pandas": ("calc.ui",),
    "altair": ("calc.ui",),
    "pynvml": ("calc.devices.nvml",),
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("calc", "calibrate")
    for path in sorted((ROOT / package).rglob("*.py"))
}


def is_within(module, places):
    return any(module == place or (place != "calc" and module.startswith(f"{place}.")) for place in places)


def level_of(module):
    (level,) = (level for level, places in enumerate(LEVELS) if is_within(module, places))
    return level


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level or module.startswith(GUEST), f"{module} has a relative import"
            source = ".".join(filter(None, [GUEST * node.level, node.module]))
            names = (f"{source}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else source for name in names)


def test_imports_point_up():
    downward = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in imports_of(module)
        if imported in MODULES and level_of(imported) > level_of(module)
    ]
    assert not downward


def circle_in(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    assert circle_in({module: set(imports_of(module)) for module in MODULES}) is None


def test_the_stages_of_a_graph_import_only_earlier_ones():
    stages = [
        "calc.sources.onnx.reading",
        "calc.sources.onnx.shapes",
        "calc.sources.onnx.resizing",
        "calc.sources.onnx.recovery",
    ]
    assert not [
        f"{module} imports {imported}"
        for at, stage in enumerate(stages)
        for module in MODULES
        if is_within(module, [stage])
        for imported in imports_of(module)
        if is_within(imported, stages[at + 1 :])
    ]


@pytest.mark.parametrize("library", ONLY_IN)
def test_a_library_is_imported_only_where_it_belongs(library):
    users = {module for module in MODULES for imported in imports_of(module) if is_within(imported, [library])}
    assert not [module for module in users if not is_within(module, ONLY_IN[library])]


def test_no_module_hides_another_from_the_page():
    """Streamlit puts calc/ first on the path."""
    beside_the_app = {module.split(".")[1] for module in MODULES if module.startswith("calc.")}
    assert not beside_the_app & {*sys.stdlib_module_names, *packages_distributions()}
