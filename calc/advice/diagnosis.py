"""From an out-of-memory message to its cause, and what to do about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from calc.advice.job import with_sizes
from calc.advice.limits import largest_batch
from calc.advice.messages import Message, read_message
from calc.advice.sizes import adjustable_sizes
from calc.errors import Error
from calc.estimation import estimate
from calc.graph.model import Model
from calc.notes import Note
from calc.scenario import MOST_BYTES, Scenario
from calc.units import MIB, format_bytes, format_shape


@dataclass(frozen=True)
class Diagnosis:
    cause: str  # a key of ADVICE
    headline: str
    figures: Mapping[str, int]  # bytes, by a key of FIGURE_NAMES
    notes: tuple[Note, ...]
    advice: tuple[str, ...]
    accounted_for: bool | None = None  # whether the model that was given needs that much; None where nothing tells


FIGURE_NAMES = {
    "requested": "The request that failed",
    "capacity": "The card's capacity",
    "allowed": "The program's own cap",
    "allocated": "Allocated: live tensors",
    "private_pools": "Of that, CUDA graphs' pools",
    "idle": "Reserved but unallocated",
    "outside": "This process, outside PyTorch",
    "others": "Other processes",
    "free": "Free",
    "room_under_cap": "Left under the cap",
}
_SHRINK = "Lower the batch, and accumulate gradients to keep the effective batch."
_LOOK = "Run nvidia-smi to see what holds the card: often an earlier run, a notebook or a desktop."
ADVICE = {
    "too large": (_SHRINK, "Use mixed precision or activation checkpointing, or a larger card."),
    "fragmentation": (
        "Start the program with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        "Pad inputs to a few fixed sizes, or run the largest batch first.",
    ),
    "another process": (_LOOK, "Stop it, or choose a free card with CUDA_VISIBLE_DEVICES."),
    "another library": (
        "Look for TensorFlow, JAX, ONNX Runtime, CuPy or NCCL in the same process: each has memory of its own.",
        "Set TF_FORCE_GPU_ALLOW_GROWTH=true or XLA_PYTHON_CLIENT_PREALLOCATE=false, or keep that library on the CPU.",
    ),
    "capped": ("Raise or remove the cap: set_per_process_memory_fraction, or ONNX Runtime's gpu_mem_limit.",),
    "driver": (_LOOK, "On Windows and WSL the card's memory is backed by the host's: enlarge the page file."),
    "gpu memory": (_LOOK, _SHRINK),
    "host memory": (
        "Read the data set in batches or map it from disk, instead of loading it whole.",
        "Use fewer DataLoader workers, or raise the container's or the job's memory limit.",
    ),
    "disk": ("Free some space, or save checkpoints to another disk.",),
    "warning": ("Nothing has to change. With more free memory the job might run faster.",),
    "unknown": ("Give the whole message, with the line that says how much was asked for.",),
}
_WITHOUT_FIGURES = {  # source: (cause, headline)
    "host": ("host memory", "The computer's own memory ran out, not the GPU's, so a larger card would not help."),
    "killed": ("host memory", "The system killed the process, most likely for lack of host memory, not GPU memory."),
    "disk": ("disk", "This looks like a full disk, not a lack of memory."),
    "warning": ("warning", "This is a warning, not a failure: TensorFlow chose a way that needs less memory."),
    "cuda": ("gpu memory", "The GPU seems to have run out of memory, but the message doesn't say what held it."),
}
_LARGEST_CONTEXT = 1400 * MIB  # reported contexts reach 1,343 MiB where CUDA loads every kernel at the start
_ROUNDING = 16 * MIB  # the figures are printed to a hundredth of a GiB
_USUAL_CONTEXT = 500 * MIB
_CULPRIT_SHARE = 0.1  # of the card. Less would only put the failure off, since the job had yet to reach its peak
_UNEXPLAINED = 1.3  # times the estimate: beyond its error on real cards


def explain(pasted: str | bytes, model: Model | None = None, scenario: Scenario | None = None) -> Diagnosis:
    """Diagnose an error message, and check it against the model if one is given. Any text gets an answer."""
    message = read_message(pasted)
    if message is None:
        return Diagnosis("unknown", "No out-of-memory message was recognised in this text.", {}, (), ADVICE["unknown"])
    figures = _figures(message)
    cause, headline = _WITHOUT_FIGURES.get(message.source) or _cause(figures)
    diagnosis = Diagnosis(cause, headline, figures, tuple(_notes(message, figures)), ADVICE[cause])
    if model is None or message.source in _WITHOUT_FIGURES or not _need(figures):
        return diagnosis
    try:
        return _checked_against(diagnosis, model, scenario or Scenario())
    except Error as error:
        return replace(diagnosis, notes=(*diagnosis.notes, Note(f"The model was not compared with it. {error}")))


def _figures(message: Message) -> dict[str, int]:
    """The message's own figures, and the shares of the card that follow from them."""
    figures = dict(vars(message))
    held = message.allocated if message.reserved is None else message.reserved
    if message.reserved is not None and message.allocated is not None:
        figures["idle"] = max(0, message.reserved - message.allocated)
    if held is not None and message.capacity and message.free is not None:
        in_use, own = message.capacity - message.free, _own_process(message, held)
        if own is not None:
            figures["outside"] = max(0, own - held)
            figures["others"] = in_use - own if in_use - own > 2 * _ROUNDING else None
        elif in_use - held > _LARGEST_CONTEXT:
            figures["others"] = in_use - held - _USUAL_CONTEXT
    return {name: figures[name] for name in FIGURE_NAMES if figures.get(name) is not None}


def _own_process(message: Message, held: int) -> int | None:
    """In a container PyTorch doesn't recognise its own id: it is then the listed process nearest to its figure."""
    return message.process or min((size for size in message.processes if size + _ROUNDING >= held), default=None)


def _need(figures: Mapping[str, int]) -> int:
    return figures.get("allocated", 0) + figures.get("requested", 0)


def _cause(figures: Mapping[str, int]) -> tuple[str, str]:
    shown = {name: format_bytes(size) for name, size in figures.items()}
    requested, capacity, free = figures.get("requested", 0), figures.get("capacity"), figures.get("free")
    if "room_under_cap" in figures:
        return "capped", f"The arena reached its gpu_mem_limit: {shown['requested']} was asked for beyond it."
    if capacity and requested > capacity:
        return "too large", f"One tensor of {shown['requested']} is larger than the whole card, {shown['capacity']}."
    if not capacity or free is None or "allocated" not in figures or not requested:
        asked = f" when {shown['requested']} more was asked for" if requested else ""
        return "gpu memory", f"The GPU's memory ran out{asked}. The message doesn't say what held the rest."

    room, limit = free, capacity
    under_cap = figures.get("allowed", capacity) - figures["allocated"] - figures.get("idle", 0)
    if "allowed" in figures and under_cap < requested <= free:
        room, limit = max(0, under_cap), figures["allowed"]
    if requested <= room:
        return "driver", f"The driver refused {shown['requested']} although {shown['free']} was free."
    suspects = {
        "others": ("another process", "Other processes hold {} of this {} card, which leaves too little for the job."),
        "outside": ("another library", "This process holds {} of the {} card outside PyTorch."),
        "idle": ("fragmentation", "Memory is fragmented: {} of the {} card is idle, but in pieces too small to use."),
    }
    held = {name: figures.get(name, 0) for name in (suspects if limit == capacity else ["idle"])}
    if held.get("outside", 0) <= _LARGEST_CONTEXT:
        held["outside"] = 0
    culprit = max(held, key=held.__getitem__)
    if held[culprit] >= _CULPRIT_SHARE * limit and requested <= room + sum(held.values()):
        cause, headline = suspects[culprit]
        return cause, headline.format(shown[culprit], shown["capacity"])
    if limit < capacity:
        return "capped", f"The program capped itself at {shown['allowed']}, and {shown['free']} of the card is free."
    need = format_bytes(_need(figures))
    return "too large", f"The job is too large: its tensors alone needed at least {need} of a {shown['capacity']} card."


def _notes(message: Message, figures: Mapping[str, int]) -> Iterator[Note]:
    if message.node:
        yield Note(f"It failed at the node {message.node}.")
    if message.shape:
        yield Note(f"The tensor's shape is {format_shape(message.shape)}. Its first axis is usually the batch.")
    if message.source == "onnxruntime":
        yield Note("ONNX Runtime words it the same way on the CPU, so check which provider ran the node.")
    if message.source == "tensorflow":
        yield Note("TensorFlow takes nearly the whole card at the start, so nvidia-smi doesn't show what it needs.")
    if message.source == "killed":
        yield Note("A GPU that is full raises an error. Exit code 137 is SIGKILL, which a person can send too.", True)
    if "others" in figures and "outside" not in figures:
        context = format_bytes(_USUAL_CONTEXT)
        yield Note(f"Other processes' share is what the figures leave over, less {context} of CUDA context.", True)
    if message.processes and message.process is None and "outside" in figures:
        yield Note("One of the listed processes is taken to be this one, as happens in a container.", guess=True)
    if message.capacity and (message.reserved or message.allocated or 0) > message.capacity:
        yield Note("PyTorch held more than the card has: Windows and WSL spill into host memory before they fail.")
    if message.allocated and message.requested:
        yield Note("Allocated plus requested is only a lower bound: the job may not have reached its peak.")


def _checked_against(diagnosis: Diagnosis, model: Model, scenario: Scenario) -> Diagnosis:
    need = _need(diagnosis.figures)
    result = with_sizes(model, estimate(model, scenario))
    expected, shown = format_bytes(result.allocated_bytes), format_bytes(need)
    if need <= _UNEXPLAINED * result.reserved_bytes:
        note = Note(
            f"{model.name} can account for this: its tensors peak at {expected}, and the message shows {shown}."
        )
        return replace(diagnosis, notes=(note, *diagnosis.notes), accounted_for=True)

    text = f"{model.name} can't account for this: as set, it needs {expected}, and the message shows at least {shown}."
    notes = [Note(text)]
    if "batch" in adjustable_sizes(model):
        gpu = scenario.gpu if result.card and need <= result.card.usable_bytes else None  # or it would cap the budget
        roomy = replace(scenario, gpu=gpu, budget=min(need, MOST_BYTES), occupied=0, calibration="none")
        batch = largest_batch(model, roomy)
        notes.append(Note(f"It would take a batch of about {batch:,}, not {result.scenario.batch:,}, to need so much."))
    advice = (
        "Check the real shapes: a whole data set may be going in as one batch, or padded to its longest sample.",
        "Look for tensors kept from step to step: add up loss.item(), not loss, and store output.detach().cpu().",
        "Evaluate under torch.no_grad(), and check for a second model, or the data set, on the card.",
    )
    usual = () if diagnosis.cause == "too large" else diagnosis.advice
    headline = f"{diagnosis.headline} But this model and these settings don't need that much."
    return Diagnosis(diagnosis.cause, headline, diagnosis.figures, (*notes, *diagnosis.notes), (*advice, *usual), False)
