"""From PyTorch's figures to whatever would have let its request through."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from calc.advice.diagnosis.failure import ON_GPU, Cause, Failure, known, need
from calc.core.notes import Note
from calc.core.units import MIB, format_bytes

LARGEST_CONTEXT = 1400 * MIB  # reported contexts reach 1,343 MiB where CUDA loads every kernel at the start

_USUAL_CONTEXT = 500 * MIB
_ROUNDING = 16 * MIB  # the figures are printed to a hundredth of a GiB
_SEGMENT = 20 * MIB  # what the allocator asks the driver for, to serve a request of under 10 MiB
_NEVER_FREE = 32 * MIB  # the driver refuses the last few MiB of a full card
_THIN = 0.05  # of the card. To free less may only put the failure off, since the job had yet to reach its peak


@dataclass(frozen=True)
class Report:
    """What PyTorch's message states: bytes, each None where it doesn't."""

    requested: int | None
    capacity: int | None
    free: int | None
    allocated: int | None
    reserved: int | None  # includes `allocated`, however the message counts
    private_pools: int | None
    process: int | None  # all that the failing process holds
    processes: tuple[int, ...]  # listed by id; in a container the failing process is among them
    allowed: int | None  # a cap that the program set on itself

    @property
    def held(self) -> int | None:
        return self.allocated if self.reserved is None else self.reserved

    @property
    def own(self) -> int | None:
        """In a container PyTorch doesn't recognise its own id: it is then the listed process nearest to its figure."""
        large_enough = (size for size in self.processes if size + _ROUNDING >= (self.held or 0))
        return self.process or min(large_enough, default=None)


@dataclass(frozen=True)
class _Holder:
    cause: Cause
    relief: int  # what the job would gain without it
    sentence: str
    guess: bool = False


def blame(report: Report, position: int) -> Failure:
    figures = _figures(report)
    failure = Failure(position, "too large", "", "pytorch", figures, tuple(_notes(report, figures)))
    requested, capacity, free = report.requested, report.capacity, report.free
    if requested and capacity and requested > capacity:
        headline = f"One tensor of {format_bytes(requested)} is larger than the whole card, {format_bytes(capacity)}."
        return replace(failure, headline=headline)
    if not requested or not capacity or free is None or report.allocated is None:
        asked = f" when {format_bytes(requested)} more was asked for" if requested else ""
        headline = f"The GPU's memory ran out{asked}. The message doesn't say what held the rest."
        return replace(failure, cause="gpu memory", headline=headline, follows=ON_GPU)

    under_cap = (report.allowed or capacity) - (report.held or 0)
    capped = report.allowed is not None and under_cap - _SEGMENT - _ROUNDING < requested <= free
    if not capped and requested + _NEVER_FREE <= free:
        headline = f"The driver refused {format_bytes(requested)} although {format_bytes(free)} was free."
        return replace(failure, cause="driver", headline=headline)
    if capped:
        room = max(0, min(under_cap, requested - MIB))
    else:
        room = free if free < requested else max(0, free - _NEVER_FREE)
    holders = [_cap(report, free - room), *_idle(figures)] if capped else [*_idle(figures), *_rivals(report, figures)]
    blamed = _enough(holders, requested - room) if need(figures) <= capacity else []
    if not blamed:
        return replace(failure, headline=_too_large(figures))
    return _laid_on(blamed, failure, requested - room, capacity)


def _too_large(figures: Mapping[str, int]) -> str:
    needed = f"{format_bytes(need(figures))} of a {format_bytes(figures['capacity'])} card"
    return f"The job is too large: its tensors alone needed at least {needed}."


def _enough(holders: list[_Holder], shortfall: int) -> list[_Holder]:
    """Each that alone stood in the request's way; failing that, the fewest that did so together."""
    largest_first = sorted(holders, key=lambda holder: holder.relief, reverse=True)
    if alone := [holder for holder in largest_first if holder.relief >= shortfall]:
        return alone
    together = (largest_first[:count] for count in range(2, len(holders) + 1))
    return next((some for some in together if sum(holder.relief for holder in some) >= shortfall), [])


def _laid_on(blamed: list[_Holder], failure: Failure, shortfall: int, capacity: int) -> Failure:
    causes = [holder.cause for holder in blamed]
    which = "that" if len(blamed) == 1 else "any one of these" if blamed[0].relief >= shortfall else "these together"
    guess = any(holder.guess for holder in blamed)
    notes = [Note(f"The request was {format_bytes(shortfall)} short, and {which} would have covered it.", guess)]
    headline = " ".join(holder.sentence for holder in blamed)
    if sum(holder.relief for holder in blamed) - shortfall < _THIN * capacity:
        if any(holder.relief >= _THIN * capacity and holder.cause != "fragmentation" for holder in blamed):
            notes.append(Note("That leaves little to spare, so the job may still have to shrink."))
            causes.append("too large")
        else:
            notes = [Note(f"{headline} Freeing that would let this request through, but leave little for the next.")]
            headline, causes = _too_large(failure.figures), ["too large", *causes]
    return replace(failure, cause=causes[0], also=tuple(causes[1:]), headline=headline, notes=(*notes, *failure.notes))


def _cap(report: Report, relief: int) -> _Holder:
    allowed, free = format_bytes(report.allowed or 0), format_bytes(report.free or 0)
    return _Holder("capped", relief, f"The program capped itself at {allowed}, and {free} of the card is free.")


def _idle(figures: Mapping[str, int]) -> Iterator[_Holder]:
    if idle := figures.get("idle"):
        sentence = f"Memory is fragmented: {format_bytes(idle)} is idle, but in pieces too small to use."
        yield _Holder("fragmentation", idle, sentence)


def _rivals(report: Report, figures: Mapping[str, int]) -> Iterator[_Holder]:
    card = f"this {format_bytes(figures['capacity'])} card"
    if others := figures.get("others"):
        listed = sum(report.processes) - (0 if report.process else report.own or 0)
        if listed + 2 * _ROUNDING >= others:
            yield _Holder("another process", others, f"Other processes hold {format_bytes(others)} of {card}.")
        else:
            sentence = f"{format_bytes(others)} of {card} is in use outside this process, probably by another."
            yield _Holder("another process", others, sentence, guess=True)
    if (outside := figures.get("outside", 0)) > LARGEST_CONTEXT:
        holds = "holds" if report.process else "seems to hold"
        sentence = f"This process {holds} {format_bytes(outside)} of {card} outside PyTorch."
        yield _Holder("another library", outside - _USUAL_CONTEXT, sentence, guess=not report.process)
    if (gap := figures.get("unaccounted", 0)) > LARGEST_CONTEXT:  # only what no context could explain is blamed
        sentence = f"{format_bytes(gap)} of {card} is in use outside PyTorch, probably by another process or library."
        yield _Holder("another process", gap - LARGEST_CONTEXT, sentence, guess=True)


def _figures(report: Report) -> dict[str, int]:
    """The message's own figures, and the shares of the card that follow from them."""
    shares: dict[str, int | None] = {}
    if report.reserved is not None and report.allocated is not None:
        shares["idle"] = max(0, report.reserved - report.allocated)
    if report.held is not None and report.capacity and report.free is not None:
        in_use = report.capacity - report.free
        if report.own is None:
            shares["others"] = sum(report.processes) or None
            gap = in_use - report.held - sum(report.processes)
            shares["unaccounted"] = gap if gap > 0 else None
        else:
            shares["outside"] = max(0, report.own - report.held)
            shares["others"] = in_use - report.own if in_use - report.own > 2 * _ROUNDING else None
    return known(**vars(report), **shares)


def _notes(report: Report, figures: Mapping[str, int]) -> Iterator[Note]:
    if figures.get("unaccounted", 0) > LARGEST_CONTEXT:
        yield Note("The message doesn't say what holds the unlisted memory. The context is part of it.", guess=True)
    if report.process is None and "outside" in figures:
        yield Note("One of the listed processes is taken to be this one, as happens in a container.", guess=True)
    if report.capacity and (report.held or 0) > report.capacity:
        yield Note("PyTorch held more than the card has: Windows and WSL spill into host memory before they fail.")
    if report.allocated and report.requested:
        yield Note("Allocated plus requested is only a lower bound: the job may not have reached its peak.")
