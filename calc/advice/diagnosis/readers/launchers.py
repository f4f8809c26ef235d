"""Checks that SGLang, Text Generation Inference and transformers make as they load. Later, they fail as PyTorch."""

from collections.abc import Iterator

from calc.advice.diagnosis.failure import ON_GPU, Failure
from calc.advice.diagnosis.fixes import LOOK
from calc.advice.diagnosis.log import Log


def read(log: Log) -> Iterator[Failure]:
    advice: tuple[str, ...]
    for match in log.find(
        r"not enough memory\..{0,60}?increase --mem-fraction-static", r"leave no gpu memory for the kv"
    ):
        headline = "The weights fill SGLang's share of the card, and leave nothing for the KV cache."
        advice = (
            "Raise --mem-fraction-static if no other process uses the card.",
            "Use a quantised or smaller model, or more GPUs with --tp-size.",
        )
        yield Failure(match.start(), "kv cache", headline, "sglang", advice=advice)
    for match in log.find(r"memory capacity is unbalanced\. some gpus may be occupied"):
        headline = "SGLang found less memory free on some of its GPUs than on others, probably for another process."
        yield Failure(match.start(), "another process", headline, "sglang")
    for match in log.find(r"not enough memory to handle `?(?:{#tokens}|[\w=`]{1,60}?) (?:prefill|total) tokens"):
        tokens = f" of {int(match['tokens']):,} tokens" if match["tokens"] else ""
        headline = f"Text Generation Inference ran out of GPU memory in its trial run{tokens}."
        yield Failure(match.start(), "too large", headline, "tgi", follows=ON_GPU)
    for match in log.find(
        r"some modules are dispatched on the cpu or the disk", r"offload the whole model to the disk"
    ):
        headline = "The weights alone don't fit in the GPU memory that was free, so device_map put some elsewhere."
        advice = (
            "Use a smaller model, fewer bits or more GPUs, and raise max_memory if you have set it.",
            LOOK,
        )
        yield Failure(match.start(), "too large", headline, "pytorch", advice=advice)
