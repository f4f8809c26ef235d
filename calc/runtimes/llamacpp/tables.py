"""A placed model as a trace, from which the tables and the charts are drawn."""

from collections.abc import Sequence
from dataclasses import replace

from calc.runtimes.llamacpp.buffers import Offload, Options
from calc.sources.gguf.header import Tensor
from calc.sources.gguf.structure import Dimensions
from calc.traces.events import Part, Phase
from calc.traces.recorder import Recorder
from calc.traces.rows import LayerRun, WeightRow
from calc.traces.trace import Trace


def trace_of(offload: Offload, options: Options, projector: Sequence[Tensor], held: dict[Part, int]) -> Trace:
    """The compute buffer is taken once, and shown as each block uses it. A module's path starts with its device."""
    model, recorder = offload.model, Recorder()
    names = [f"blk.{at}" for at in range(len(model.blocks))]
    used = {each: offload.compute_bytes_in(each, options) for each in offload.kinds}
    for part, size in held.items():
        recorder.allocate(size, part, 0)
    recorder.enter(1, Phase.FORWARD)
    for at, block in enumerate(model.blocks):
        recorder.enter_layer(at)
        recorder.free(recorder.allocate(used[block.dimensions], Part.ACTIVATIONS, 0), 0)

    def weights() -> list[WeightRow]:
        rows = [_weight(each, False) for each in model.tables]
        for tensor, on_card in (*offload.placed(), *((each, True) for each in projector)):
            if tensor not in model.tables:
                rows.append(_weight(tensor, on_card))
            elif on_card:  # a tied embedding's copy
                rows.append(replace(_weight(tensor, True), parameters=0))
        return rows

    def layers() -> list[LayerRun]:
        shape, size = (options.tokens, model.hidden), 4 * options.tokens * model.hidden
        return [
            LayerRun(name, f"{_device(at in offload.blocks)}.{name}", _kind(each), shape, "float32", size, 0, True)
            for at, (name, (_, each)) in enumerate(zip(names, model.blocks, strict=True))
        ]

    return Trace(recorder.devices(steps=1), names, weights, layers, ())


def _device(on_card: bool) -> str:
    return "GPU" if on_card else "CPU"


def _weight(tensor: Tensor, on_card: bool) -> WeightRow:
    name, layer = f"{_device(on_card)}.{tensor.name}", tensor.role if tensor.block is None else f"blk.{tensor.block}"
    module = name.removesuffix(".weight").removesuffix(".bias")
    return WeightRow(name, module, layer, tensor.shape[::-1], tensor.type, tensor.elements, tensor.bytes, False)


def _kind(block: Dimensions) -> str:
    attention = "Sliding attention" if block.window else "Attention"
    mixers = [attention] * bool(block.heads) + ["Recurrent"] * bool(block.state)
    return ", ".join(mixers + ["Experts"] * bool(block.experts)) or "MLP"
