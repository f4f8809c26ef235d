"""vLLM's checks at start-up. Once it runs, it fails in PyTorch's words."""

from collections.abc import Iterator

from calc.advice.diagnosis.blame import LARGEST_CONTEXT
from calc.advice.diagnosis.failure import ON_GPU, Failure, known
from calc.advice.diagnosis.fixes import LOOK, Advice, fixes
from calc.advice.diagnosis.log import Log, Match, size
from calc.core.notes import Note
from calc.core.units import GIB, format_bytes

_NUMBER = r"\d{1,9}(?:\.\d{1,20})?"
_CACHE_BYTES = (
    r"(?:max seq len \({#length}\),?)? \(?{size} (?:of)? kv cache is needed, which is larger than the available "
    r"kv cache memory \((?:{room}|-[\d.]{1,20}gib)\)"
    r"(?:\. based on the available memory, the estimated maximum model length is {#most})?"
)
_CACHE_TOKENS = (
    r"max seq len \({#length}\) is larger than the maximum number of tokens that can be stored in kv cache \({#most}\)"
)
_AT_START = (
    rf"free memory on device [a-z:\d]{{0,12}} \((?P<free>{_NUMBER})/(?P<capacity>{_NUMBER}) gib\) on startup is less "
    rf"than desired gpu memory utilization (?:\({_NUMBER},{{size}}\))?"
)


def read(log: Log) -> Iterator[Failure]:
    advice: Advice
    for match in log.find(_CACHE_BYTES):
        figures = known(requested=size(match), room_under_cap=size(match, "room") or 0)
        needed, room = (format_bytes(each) for each in figures.values())
        headline = f"vLLM's KV cache is too small: one request of the full length needs {needed}, and {room} is left."
        yield Failure(
            match.start(), "kv cache", headline, "vllm", figures, _longest(match), context=int(match["length"] or 0)
        )
    for match in log.find(_CACHE_TOKENS):
        most, length = int(match["most"]), int(match["length"])
        headline = f"vLLM's KV cache is too small: it holds {most:,} tokens, and one request may have {length:,}."
        yield Failure(match.start(), "kv cache", headline, "vllm", notes=_longest(match), context=length)
    for match in log.find(r"no available memory for the cache blocks"):
        headline = "The weights and activations fill vLLM's share of the card, and leave nothing for the KV cache."
        advice = (
            "Raise gpu_memory_utilization (--gpu-memory-utilization) if no other process uses the card.",
            "Lower max_model_len, max_num_batched_tokens or max_num_seqs, which size its trial run.",
            "Use a quantised or smaller model, or more GPUs with --tensor-parallel-size.",
        )
        yield Failure(match.start(), "kv cache", headline, "vllm", advice=advice)
    for match in log.find(r"max_num_seqs \({#asked}\) exceeds available mamba cache blocks \({#most}\)"):
        asked, most = int(match["asked"]), int(match["most"])
        headline = (
            f"vLLM's cache is too small: it holds the states of {most:,} requests, and {asked:,} may run at once."
        )
        advice = (f"Lower max_num_seqs (--max-num-seqs) to {most} or less.", *fixes("kv cache", "vllm", False)[1:])
        yield Failure(match.start(), "kv cache", headline, "vllm", advice=advice)
    for match in log.find(_AT_START):
        yield _too_little_free(match)
    for match in log.find(r"out of memory occurred when warming up \w{1,20}? with {#count} dummy requests"):
        headline = f"vLLM ran out of GPU memory in a trial run of {int(match['count']):,} requests."
        advice = ("Lower max_num_seqs (--max-num-seqs), or lower gpu_memory_utilization to leave the run more room.",)
        yield Failure(match.start(), "too large", headline, "vllm", advice=advice, follows=ON_GPU)
    for match in log.find(r"error in memory profiling\. initial free memory"):
        headline = "The card's free memory changed while vLLM measured itself, probably because of another process."
        advice = (LOOK, "Start servers that share a card one after the other.")
        yield Failure(match.start(), "another process", headline, "vllm", advice=advice)
    for match in log.find(r"too large swap space"):
        yield Failure(match.start(), "host memory", "vLLM's swap space is too large for the host's memory.", "vllm")


def _longest(match: Match) -> tuple[Note, ...]:
    most = int(match["most"] or 0)
    return (Note(f"As it is set, the server would start with a max_model_len of {most:,}."),) if most else ()


def _too_little_free(match: Match) -> Failure:
    free, capacity = (round(float(match[name]) * GIB) for name in ("free", "capacity"))
    figures = known(requested=size(match), capacity=capacity, free=free)
    headline = (
        f"Before vLLM loaded anything, {format_bytes(free)} of the {format_bytes(capacity)} card was free, "
        "which is less than the share that it was told to take."
    )
    share = 100 * free // max(1, capacity) / 100
    lower = (
        f"Lower gpu_memory_utilization (--gpu-memory-utilization) to {share:.2f} or less, if the model fits in that."
    )
    stop = "Stop the other processes, or choose a free card with CUDA_VISIBLE_DEVICES."
    if capacity - free <= LARGEST_CONTEXT:
        note = Note("The rest may be only its own CUDA context, or other processes such as a desktop.", guess=True)
        return Failure(match.start(), "gpu memory", headline, "vllm", figures, (note,), (lower, LOOK))
    note = Note("Other processes probably hold the rest, unless this one had loaded a model before.", guess=True)
    return Failure(match.start(), "another process", headline, "vllm", figures, (note,), (LOOK, stop, lower))
