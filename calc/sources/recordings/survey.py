"""What a run shows and what it does not: its steps, its evaluation, what leaks, and what lies beyond its end."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from calc.core.notes import Note
from calc.core.text import counted, in_a_row
from calc.core.units import MIB, format_bytes
from calc.sources.recordings.recording import Run

PRODUCTS = frozenset({"convolution", "mm", "addmm", "bmm", "baddbmm", "Attention", "Recurrent"})

_HORIZON = 10_000  # steps that a leak is taken to go on for
_GRANULE = 512  # the least that PyTorch allocates
_ALIKE = 1.02
_UNKNOWN = 1 << 50  # more than any card has, so that the verdict is never better than tight
_MOST_NAMED = 3
_SNAPSHOTS = {
    "cut short": "The history starts after the job did, so an earlier peak and its cached memory may be missing.",
    "no history": "The snapshot has no history, so this is the memory when it was taken, and not the peak. "
    "Call torch.cuda.memory._record_memory_history() before the job.",
    "out of memory": "The job ran out of memory. The request that failed is counted, but not what would have followed.",
}


@dataclass
class Stretch:
    """The events up to a mark."""

    left: int = 0  # batches in its loader
    batches: int = 0
    peak: int = 0
    made: int = 0  # by forward passes with gradients
    inference: int = 0  # products without gradients
    products: int = 0
    backward: bool = False
    held: Counter[int] = field(default_factory=Counter)  # at its end, by line


class Survey:
    def __init__(self, run: Run) -> None:
        self.run = run
        *self.steps, self._rest = _stretches(run, "step")
        self.batches = _stretches(run, "batch")
        self.peak = max(each.peak for each in (*self.steps, self._rest))
        self.usual_inference = min((each.inference for each in self.steps), default=0)  # a teacher's, or a critic's
        self.unseen_bytes, self.assumptions = 0, list[str]()
        self.notes = tuple(self._of_a_snapshot() if run.is_snapshot else self._of_a_script())

    def evaluates(self, step: int) -> bool:
        """Steps count from 1, and one more follows the last."""
        return bool(self.steps) and [*self.steps, self._rest][step - 1].inference > self.usual_inference

    @property
    def usual_step(self) -> int:
        """The last that is like most: with no evaluation, and not cut short by an epoch's end."""
        usual = (step for step in range(1, len(self.steps) + 1) if not self.evaluates(step))
        return max(usual, key=lambda step: (step > 1, self.steps[step - 1].products, step), default=0)

    def _allow_for(self, assumption: str, size: int) -> None:
        if size > 0:
            self.assumptions.append(assumption)
            self.unseen_bytes += size

    def _of_a_snapshot(self) -> Iterator[Note]:
        yield Note("The workspaces are those of the card that it ran on.")
        yield Note("Which part each allocation belongs to is read from its stack.", guess=True)
        if self.run.ending in _SNAPSHOTS:
            yield Note(_SNAPSHOTS[self.run.ending], guess=True)
            self._allow_for("a peak that the snapshot lacks", self.peak if self.run.ending == "cut short" else _UNKNOWN)
        yield from self._leaks()

    def _of_a_script(self) -> Iterator[Note]:
        yield from self._seen()
        yield from self._leaks()
        run = self.run
        if run.guessed_lines:
            lines = in_a_row([run.lines[each].partition(",")[0] for each in run.guessed_lines[:_MOST_NAMED]])
            yield Note(f"Sizes depend on the model's values, which were made up, at {lines}.", guess=True)
        made = [each.made for each in self.steps[1:] if each.batches == self.steps[self.usual_step - 1].batches]
        if made and max(made) > _ALIKE * min(made) and not (run.ending == "ended" and self._read_every_batch):
            yield Note("Batches differ in size, and the largest may not have been seen.", guess=True)
            self._allow_for("a batch twice as large", self.peak - self.steps[-1].held.total())
        if extensions := sorted({call.operator for call in run.calls if is_foreign(call.operator)}):
            text = f"What {in_a_row(extensions[:_MOST_NAMED])} takes inside is not known. Its results are counted."
            yield Note(text, guess=True)
        if run.other_frameworks:
            names = in_a_row(run.other_frameworks)
            yield Note(f"The script uses {names}, whose memory a dry run can't follow or count.", guess=True)
            self._allow_for(f"any amount for {names}", _UNKNOWN)

    @property
    def _read_every_batch(self) -> bool:
        return all(
            later.left < each.left or not each.left for each, later in pairwise([*self.batches, Stretch(_UNKNOWN)])
        )

    def _seen(self) -> Iterator[Note]:
        steps, ending = len(self.steps), self.run.ending
        evaluated = [step for step in range(1, steps + 2) if self.evaluates(step)]
        work = counted(steps, "optimizer step") if steps else "no optimizer step"
        work += " and an evaluation" if evaluated else " and no evaluation" if steps else ""
        how = {"ended": "The script ran to its end", "repeated": "The script was stopped once its peak repeated"}
        loaders = "" if self._read_every_batch else ", on the first batches of each loader"
        text = f"{how.get(ending, 'The script was stopped')}, after {work}{loaders}."
        yield Note(text + " What it does later was not seen." * (ending != "ended"), guess=ending not in how)
        if ending == "too long":
            self._allow_for("a later peak", self.peak)
        if evaluated == [1] and ending != "ended":
            state = sum(each.bytes for each in self.run.storages if each.part == "optimizer")
            self._allow_for("an evaluation beside the optimizer's state", self.steps[0].peak + state - self.peak)

    def _leaks(self) -> Iterator[Note]:
        """Growth that is the same twice in a row. Variables that outlive one step grow only once."""
        found = {line: (size, _HORIZON, "step") for line, size in _growth(self.steps[-3:]).items()}
        for three in zip(self.batches[1:], self.batches[2:], self.batches[3:], strict=False):
            in_one_pass = [each.left for each in three] == [three[0].left - n for n in range(3)]
            if in_one_pass and all(each.products and not each.backward for each in three):
                found = {line: (size, three[-1].left, "batch") for line, size in _growth(three).items()} | found
        for line, (size, _, unit) in sorted(found.items(), key=lambda item: -item[1][0])[:_MOST_NAMED]:
            yield Note(f"Memory leaks: {self.run.lines[line]} keeps {format_bytes(size)} more with each {unit}.")
        in_all = sum(size * times for size, times, _ in found.values())
        self._allow_for(f"the leak, to the loader's end or for {_HORIZON:,} steps", in_all * (in_all > MIB))


def is_foreign(operator: str) -> bool:
    return "::" in operator and not operator.startswith("torchvision::")


def _growth(three: Sequence[Stretch]) -> dict[int, int]:
    if len(three) < 3:
        return {}
    first, second, third = (each.held for each in three)
    pairs = ((line, second[line] - first[line], third[line] - second[line]) for line in third)
    return {line: later for line, earlier, later in pairs if 0 < earlier <= 2 * later <= 4 * earlier and first[line]}


def _stretches(run: Run, mark: str) -> list[Stretch]:
    found, live = [now := Stretch()], 0
    lines: dict[int, int] = {}
    sizes = [each.bytes + -each.bytes % _GRANULE for each in run.storages]
    for event, new in run.allocations():
        if event.mark == mark:
            found.append(now := Stretch(event.left, held=now.held.copy()))
        elif event.free in lines:
            now.held[lines.pop(event.free)] -= sizes[event.free]
            live -= sizes[event.free]
        elif event.call is not None:
            made, is_product = sum(sizes[each] for each in new), run.calls[event.call].operator in PRODUCTS
            lines |= dict.fromkeys(new, event.line)
            now.held[event.line] += made
            live += made
            now.peak = max(now.peak, live)
            now.products += is_product
            now.inference += is_product and event.no_grad
            now.made += made * (event.phase == "forward" and not event.no_grad)
            now.backward |= event.phase == "backward"
        now.batches += event.mark == "batch"
    return found
