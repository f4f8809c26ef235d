"""One kind of change to a job, with the code that makes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple

from calc.scenario import Scenario

Settings = Mapping[str, Any]  # by Scenario's field


class Harm(IntEnum):
    NONE = 0  # it only leaves out what nobody reads
    SPEED = 1  # at most: the results are the same but for rounding
    RESULTS = 2
    HARDWARE = 3
    JOB = 4  # it is a different job afterwards


class Section(IntEnum):
    """The parts of a program, in the order that they must run."""

    ENVIRONMENT = auto()
    LOADING = auto()
    MODEL = auto()
    ADAPTERS = auto()
    DISTRIBUTION = auto()
    OPTIMIZER = auto()
    LOOP = auto()


class Snippet(NamedTuple):
    """Lines to paste. They import what they use, `torch` aside, and a test runs every one."""

    source: str | Callable[[Scenario], str]  # a text goes through `filled`
    section: Section = Section.MODEL

    def written_for(self, job: Scenario) -> str:
        return filled(self.source, job) if isinstance(self.source, str) else self.source(job)


@dataclass(frozen=True)
class Change:
    title: str  # it goes through `filled`, as the cost does
    harm: Harm
    cost: str | None  # None where the results stay the same
    code: Snippet
    options: Sequence[Settings]  # how far it can be taken, gentlest first; none where it doesn't apply
    timed: bool = True  # whether all that it costs in time is in the simulated step
    fallback: Sequence[Settings] = ()  # the other way to go, where nothing fits with `options`


def when(applies: object, **settings: Any) -> Sequence[Settings]:
    return [settings] if applies else []


def filled(text: str, job: Scenario) -> str:
    """With the changed scenario's fields, and its type as PyTorch names it."""
    return text.format(**vars(job), dtype=job.float_type.name if job.float_type else None)


def combined_code(snippets: Iterable[Snippet], job: Scenario) -> str:
    """Changes that rewrite the same statement share its snippet, which is printed once."""
    in_order = sorted(dict.fromkeys(snippets), key=lambda each: each.section)
    return "\n".join(filter(None, (each.written_for(job) for each in in_order)))
