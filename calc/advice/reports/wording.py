"""An estimate in plain words, the same in every front end."""

from collections.abc import Sequence

from calc.advice.searches.sizes import format_size
from calc.core.units import format_amount, format_apart, format_bytes, format_seconds
from calc.devices import HOST, Card
from calc.engine.result import Estimate, Verdict
from calc.runtimes.registry import RUNTIMES
from calc.scenario import SETTINGS, Scenario

PART_NAMES = {
    "weights": "Weights",
    "gradients": "Gradients",
    "optimizer": "Optimizer state",
    "activations": "Activations",
    "kv_cache": "KV cache",
    "temporaries": "Temporaries",
    "slack": "Allocator slack",
    "context": "CUDA context",
}
_LARGE_SHARE = 0.2  # of the live tensors
_OPENINGS = {Verdict.FITS: "It fits", Verdict.TIGHT: "It is tight", Verdict.DOES_NOT_FIT: "It does not fit"}
_MOMENTS = {
    "load": "while the model loads",
    "forward": "in the forward pass",
    "loss": "in the loss",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "validation": "in the validation pass",
}


def verdict_sentence(estimate: Estimate) -> str:
    if estimate.server and estimate.verdict:
        return _server_sentence(estimate, estimate.verdict)
    sizes = estimate.process_bytes, max(0, estimate.capacity_bytes or 0)
    need, capacity, *high = format_apart(*sizes, *[estimate.high_bytes] * (estimate.verdict == Verdict.TIGHT))
    need += " on the fullest GPU" if estimate.scenario.gpus > 1 else ""
    if estimate.verdict is None:
        return f"It needs about {need}." if estimate.scenario.gpus > 1 else f"It needs about {need} of GPU memory."
    need += f", perhaps up to {high[0]}" if high else ""
    return f"{_OPENINGS[estimate.verdict]}: it needs about {need}, and {_room(estimate, capacity)}."


def _server_sentence(estimate: Estimate, verdict: Verdict) -> str:
    reason, more = estimate._account
    if verdict == Verdict.TIGHT and estimate.high_bytes > (capacity := estimate.capacity_bytes or 0):
        high, room = format_apart(estimate.high_bytes, capacity)
        more = f"But it may take up to {high} in all, and {_room(estimate, room)}."
    return f"{_OPENINGS[verdict]}: {reason}. {more}".strip()


def time_sentence(estimate: Estimate) -> str:
    if (server := estimate.server) and server.tokens_per_second and server.prompt_tokens_per_second:
        writes, reads = map(format_amount, (server.tokens_per_second, server.prompt_tokens_per_second))
        guess = " (a guess)" * any(note.guess and note.setting == "host_bandwidth" for note in estimate.notes)
        return f"For one request it writes about {writes} tokens a second{guess}, and reads a prompt at {reads}."
    if not (timing := estimate.timing):
        return estimate.time_notes[0].text
    what = "a step" if estimate.scenario.training else "generating" if estimate.scenario.generate else "a pass"
    takes = f"With room for it, {what} would take" if estimate.fits is False else f"{what.capitalize()} takes"
    likely = f"{format_seconds(timing.low_seconds)} to {format_seconds(timing.high_seconds)}"
    rate, unit = (timing.tokens_per_second, "tokens") if timing.tokens else (timing.samples_per_second, "samples")
    speed = f"{format_amount(rate)} {unit} a second, " if rate else ""
    guess = "a guess: " * any(note.guess for note in timing.notes)
    time = f"{takes} about {format_seconds(timing.seconds)} ({guess}likely {likely})"
    return f"{time}: {speed}bound by {timing.bound}. Data loading is not counted."


def headroom_bytes(estimate: Estimate) -> int | None:
    """What is left of the card or the budget; negative where the job would take more."""
    return None if estimate.capacity_bytes is None else estimate.capacity_bytes - estimate.process_bytes


def peak_sentence(estimate: Estimate) -> str:
    return f"{moment_sentence(estimate)} {largest_tensor_sentence(estimate)}".strip()


def moment_sentence(estimate: Estimate) -> str:
    layer = f", at {estimate.peak.layer}" if estimate.peak.layer else ""
    return f"The peak comes {_MOMENTS[estimate.peak.phase]}{layer}."


def largest_tensor_sentence(estimate: Estimate) -> str:
    """Empty unless one layer's output is a large share of the peak, as logits for every position often are."""
    row = max(estimate.activations, key=lambda each: each.output_bytes, default=None)
    if row is None or not estimate.allocated_bytes >= row.output_bytes > _LARGE_SHARE * estimate.allocated_bytes:
        return ""
    size = f"{format_bytes(row.output_bytes)}, at {format_size(row.shape)} in {row.dtype}"
    return f"The largest tensor is the output of {row.module or row.name}: {'' if row.exact else 'a guess of '}{size}."


def part_names(estimate: Estimate) -> dict[str, str]:
    return PART_NAMES | ({"context": "Python and libraries"} if estimate.scenario.gpu == HOST else {})


def job_sentence(names: Sequence[str], scenario: Scenario) -> str:
    return " and ".join(names) + (f": {describe(scenario)}." if len(names) == 1 else ", in one process.")


def describe(scenario: Scenario) -> str:
    """Such as `training, batch 32, image 224×224, optimizer adamw`. The card is left to the verdict."""
    words = [RUNTIMES[scenario.runtime].activity(scenario)]
    for name, value in scenario.settings().items():
        label = name.replace("_", " ")
        is_of_the_card = SETTINGS[name].stage == "card" and name != "memory_fraction"
        if name in ("mode", "loop") or is_of_the_card or (name, value) in (("allocator", "pytorch"), ("context", 0)):
            continue
        if name == "shapes":
            words += [f"{tensor} {format_size(shape)}" for tensor, shape in value.items()]
        elif isinstance(value, bool):
            words.append(label if value else f"no {label}")
        else:
            words.append(f"{label} {format_size(value) if isinstance(value, int | tuple) else value}")
    return ", ".join(words)


def limiting_card(estimate: Estimate) -> Card | None:
    """The card, where it sets the capacity. None where the budget does."""
    return None if estimate.capacity_bytes == estimate.scenario.budget else estimate.card


def _room(estimate: Estimate, capacity: str) -> str:
    card = limiting_card(estimate)
    if card is None:
        return f"the budget {'leaves' if estimate.scenario.occupied else 'is'} {capacity}"
    owner = "this machine" if card.id == HOST else f"the {card.name}"
    return f"{owner} has {capacity} {'free' if estimate.scenario.occupied else 'to use'}"
