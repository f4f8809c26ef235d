"""What llama-server holds beside the buffers that it logs. The sizes are from its runs on an H200."""

from typing import NamedTuple

from calc.core.units import MIB
from calc.devices.defaults import MEASURED, shipped
from calc.devices.hardware import Hardware
from calc.runtimes.llamacpp.buffers import Offload, Options

# With a stack for each resident thread, this is the H200's 526 MiB, and within 6 MiB of what llama.cpp's pull
# request 23604 reports for an RTX 4060 Ti and an RTX PRO 6000.
_BARE_CONTEXT = 9 * MIB
_KERNELS = 68 * MIB  # their code, and CUDA graphs
_MARGIN = 48 * MIB
_PLANNER_MARGIN = 0.25  # of the compute buffer, for the holes that its planner leaves


class Outside(NamedTuple):
    context: int = 0  # all that exists when --fit asks what is free
    later: int = 0
    below: int = 0  # how far the range reaches, each way
    above: int = 0


def outside(offload: Offload, options: Options, hardware: Hardware) -> Outside:
    defaults, model = shipped(), offload.model
    stacks = defaults.context_bytes_per_thread * hardware.multiprocessors * hardware.threads_per_multiprocessor
    # A pool keeps the largest product's input, quantised to 9 bits, and eager attention's scores in float16. Those
    # grow with the longest prompt so far, which is taken to fill half the context.
    widest = max(max(each.feed_forward, model.active_experts * model.hidden) for each in offload.kinds)
    scores = 0 if options.flash_attention else max(each.heads * options.cells(each.window) for each in offload.kinds)
    half_of_scores = options.tokens * scores
    later = _KERNELS + options.tokens * widest * 9 // 8 + half_of_scores
    cublas = defaults.handle_mib["cublas"] * MIB + hardware.cublas_workspace
    unquantised = model.experts or any(each.type in ("F16", "BF16") for each in model.blocks[0].tensors)  # as routers
    uses_cublas = bool(unquantised or not options.flash_attention or not hardware.has("volta"))
    margin = _MARGIN + half_of_scores + int(_PLANNER_MARGIN * min(offload.compute_bytes(options), 1024 * MIB))
    margin += 0 if hardware == MEASURED else defaults.reported_context_margin_mib * MIB
    return Outside(_BARE_CONTEXT + stacks, later + cublas * uses_cublas, margin, margin)
