"""The cards that ship with the package, and the machine's own memory as one more."""

import csv
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from calc.core.bundled import DATA
from calc.core.units import MIB
from calc.devices.card import HOST, Card

Row = dict[str, str]

# Resident threads per multiprocessor: CUDA C++ Programming Guide, technical specifications per compute capability.
_THREADS = {(7, 5): 1024, (8, 6): 1536, (8, 7): 1536, (8, 9): 1536, (12, 0): 1536, (12, 1): 1536}
_MOST_DRIVER_SHARE = 0.1  # a card that lacks more of its total shares its memory with the system
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def catalogue() -> tuple[Card, ...]:
    with (DATA / "gpus.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return tuple(_card(row, rows) for row in rows)


@cache
def host() -> Card:
    """The machine's memory, or the container's share of it."""
    import psutil

    total = usable = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            usable = min(usable, int(Path(limit).read_text()))
    return Card(HOST, "This machine's memory", total, usable, (0, 0), os.cpu_count() or 1, 1)


def usual_threads(compute_capability: tuple[int, int]) -> int:
    return _THREADS.get(compute_capability, 2048)


def _card(row: Row, rows: list[Row]) -> Card:
    major, minor = map(int, row["compute_capability"].split("."))
    total = int(row["total_mib"])
    optional = {"usable_bytes": row["usable_mib"], "multiprocessors": row["multiprocessors"]}
    return Card(
        id=row["id"],
        name=row["name"],
        total_bytes=total * MIB,
        usable_bytes=int(row["usable_mib"] or total - _likely_driver_share(row, rows)) * MIB,
        compute_capability=(major, minor),
        multiprocessors=int(row["multiprocessors"] or _most_alike(row, rows, "multiprocessors")[0]["multiprocessors"]),
        threads_per_multiprocessor=usual_threads((major, minor)),
        guessed=tuple(name for name, value in optional.items() if not value),
    )


def _likely_driver_share(row: Row, rows: list[Row]) -> int:
    """The largest among three similar cards, because a capacity that is too high gives a wrong "fits"."""
    sizes = ((int(other["total_mib"]), int(other["usable_mib"])) for other in _most_alike(row, rows, "usable_mib"))
    return max([total - usable for total, usable in sizes if total - usable < _MOST_DRIVER_SHARE * total][:3])


def _most_alike(row: Row, rows: list[Row], column: str) -> list[Row]:
    """The rows that fill `column`, nearest first in generation and size."""

    def distance(other: Row) -> float:
        generations = abs(float(other["compute_capability"]) - float(row["compute_capability"]))
        return generations + abs(int(other["total_mib"]) / int(row["total_mib"]) - 1)

    return sorted((other for other in rows if other[column]), key=distance)
