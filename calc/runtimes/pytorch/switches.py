"""What is said of torch.compile, TF32 and cudnn.benchmark, and the lines that switch them on."""

from collections.abc import Iterator

from calc.core.notes import Note
from calc.devices import HOST, Card
from calc.engine.result import Estimate
from calc.runtimes.change import Change, Harm, Section, Snippet, when
from calc.scenario import Scenario

_TRITON = (7, 0)  # the oldest compute capability that it compiles for
_COMPILE = Snippet(lambda job: f"model.compile(mode={job.compile or 'default'!r})", Section.DISTRIBUTION)
_TRIAL_RUNS = (
    "These figures are for the steps after cudnn.benchmark's trial runs. On an empty card those took up to 3.5 times"
    " as much, and nvidia-smi can go on showing that. On a full one, cuDNN tries only the kernels that fit."
)


def notes_on_switches(job: Scenario) -> Iterator[Note]:
    if job.compile:
        text = "torch.compile is estimated from the eager kernels, for a model without graph breaks."
        pool = " CUDA graphs keep a pool of their own." * (job.compile == "reduce-overhead")
        yield Note(f"{text}{pool} The range allows for its trial runs.", guess=True, setting="compile")
    if job.cudnn_benchmark:
        yield Note(_TRIAL_RUNS, setting="cudnn_benchmark")


def refusal(job: Scenario, card: Card) -> str | None:
    if job.compile and card.id != HOST and not _has_triton(card):
        return f"torch.compile needs compute capability 7.0, which the {card.name} lacks. Run the job uncompiled."
    return None


def _has_triton(card: Card | None) -> bool:
    return card is None or card.compute_capability >= _TRITON


def statements(job: Scenario) -> Iterator[Snippet]:
    if job.tf32:
        yield Snippet('torch.set_float32_matmul_precision("high")', Section.LOADING)
    if job.cudnn_benchmark:
        yield Snippet("torch.backends.cudnn.benchmark = True", Section.LOADING)
    if job.compile:
        yield _COMPILE


def compiling(now: Estimate) -> Change:
    """Only where it was measured to save memory: in training on one card. bitsandbytes' layers break the graph."""
    job = now.scenario
    applies = _has_triton(now.card) and job.training and not (job.compile or job.quantize or job.strategy)
    cost = "Compiling takes up to minutes at the start, and again for new shapes. The saving is a guess."
    return Change("Compile the model", Harm.SPEED, cost, _COMPILE, when(applies, compile="default"))
