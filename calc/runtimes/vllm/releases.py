"""How the releases that are modelled differ. Each figure is from that release's source."""

from collections.abc import Mapping
from typing import NamedTuple

from calc.core.units import GIB
from calc.devices import Card
from calc.scenario import VLLM_VERSIONS, Scenario

Capability = tuple[int, int]


class Scheduler(NamedTuple):
    """max_num_batched_tokens and max_num_seqs."""

    tokens: int
    requests: int


SMALL, LARGE, LARGEST = Scheduler(2048, 256), Scheduler(8192, 1024), Scheduler(16384, 1024)


class Release(NamedTuple):
    name: str
    fraction: float  # the default gpu_memory_utilization
    # It sizes its cache from what is free after warm-up, CUDA graphs and all (v1/worker/extensible_kv_cache.py).
    # Before, it went by the profiling pass, left the graphs out of its share, and needed all of that share to be free.
    measures: bool
    tiers: Mapping[int, Scheduler]  # by the least memory, the largest first (engine/arg_utils.py)
    steps_in_flight: int  # whose tokens a sliding window has to hold
    state_blocks: int  # of a request, in a layer with a recurrent state
    oldest_card: Capability  # that its wheels are built for
    fp8_cache: Capability
    formats: Mapping[str, Capability]  # by format or by method, where it needs more than `oldest_card`
    online: Mapping[str, str]  # the --quantization for each `quantize` that needs no quantised checkpoint


_TURING, _AMPERE = (7, 5), (8, 0)
_RELEASES = (
    Release(
        "0.36", fraction=1.0, measures=True, tiers={160 * GIB: LARGEST, 70 * GIB: LARGE}, steps_in_flight=2,
        state_blocks=2, oldest_card=_TURING, fp8_cache=_AMPERE,
        formats={"mxfp4": _AMPERE, "fbgemm_fp8": _AMPERE, "modelopt fp8": _AMPERE},
        online={"fp8": "fp8_per_tensor"},
    ),
    Release(
        "0.19", fraction=0.9, measures=False, tiers={70 * GIB: LARGE}, steps_in_flight=1,
        state_blocks=1, oldest_card=(7, 0), fp8_cache=_TURING,
        formats={
            **dict.fromkeys(("fp8", "int8", "nvfp4", "awq", "compressed-tensors"), _TURING),
            "mxfp4": _AMPERE, "fbgemm_fp8": _AMPERE, "modelopt fp8": (8, 9), "mxfp8": (10, 0),
        },
        online={"fp8": "fp8", "int4": "bitsandbytes", "int4-double": "bitsandbytes"},
    ),
)  # fmt: skip
RELEASES = {each.name: each for each in _RELEASES}


def release_of(job: Scenario) -> Release:
    return RELEASES[job.vllm_version or VLLM_VERSIONS[0]]


def scheduler_for(job: Scenario, card: Card | None) -> Scheduler:
    """The defaults of `vllm serve`. It goes by the card's name too."""
    memory = job.budget or 0 if card is None else 0 if "a100" in card.name.lower() else card.usable_bytes
    usual = next((each for least, each in release_of(job).tiers.items() if memory >= least), SMALL)
    return usual._replace(requests=min(job.max_num_seqs or usual.requests, usual.tokens))
