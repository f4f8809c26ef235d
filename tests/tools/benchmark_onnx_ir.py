"""Our inlining, topological sort and naming against onnx_ir's passes: time, memory, and damaged files.

    python -m tests.tools.benchmark_onnx_ir

Both start from the same parsed file, without weights, and run with the garbage collector paused. Ours also reads
attributes and small constants, which would still have to be done after onnx_ir's passes.
"""

import logging
from functools import partial
from multiprocessing import get_context

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes.common import InlinePass, NameFixPass, TopologicalSortPass

from calc.core.gc_pause import gc_paused
from calc.core.units import format_bytes
from calc.graph import gallery
from calc.sources.onnx.reading.builder import build
from calc.sources.onnx.reading.stored_tensors import Store
from tests.graph.graphs import proto
from tests.tools.benchmark_graph import LLAMA, seconds, traced_peak

PATIENCE = 10  # seconds
FUNCTION = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]> {} (a) => (b) {{ {} }}'
DAMAGED = {
    "A cycle": "g (float[1] x) => (y) { a = Add(x, y)  y = Relu(a) }",
    "A tensor that nothing produces": "g (float[1] x) => (y) { y = Add(x, absent) }",
    "A tensor defined twice": "g (float[1] x) => (y) { y = Relu(x)  y = Neg(x) }",
    "A function that calls itself": "g (float[1] x) => (y) { y = custom.f(x) }"
    + FUNCTION.format("f", "b = custom.f(a)"),
    "25 functions that each call the next twice": "g (float[1] x) => (y) { y = custom.f0(x) }"
    + "".join(FUNCTION.format(f"f{at}", f"c = custom.f{at + 1}(a)  b = custom.f{at + 1}(c)") for at in range(25)),
}


@gc_paused()
def ours(model):
    return build(model, Store(b"", None))


@gc_paused()
def theirs(model):
    converted = ir.from_proto(model)
    for each in (InlinePass, TopologicalSortPass, NameFixPass):
        each()(converted)
    return converted


def llama():
    return onnx.load(gallery()[LLAMA], load_external_data=False)


def reversed_llama():
    model = llama()
    model.graph.node.reverse()
    return model


def llama_as_function():
    model = llama()
    graph = model.graph
    inputs = [each.name for each in (*graph.input, *graph.initializer)]
    outputs = [each.name for each in graph.output]
    model.functions.append(helper.make_function("custom", "llama", inputs, outputs, graph.node, model.opset_import))
    model.opset_import.append(helper.make_opsetid("custom", 1))
    del graph.node[:], graph.value_info[:]
    graph.node.append(helper.make_node("llama", inputs, outputs, domain="custom"))
    return model


def costs(title, model):
    works = [partial(reader, model) for reader in (ours, theirs, gc_paused()(ir.from_proto))]
    rounds = [[seconds(work, 1) for work in works] for _ in range(10)]
    our_time, their_time, conversion = map(min, zip(*rounds, strict=True))
    our_peak, their_peak = map(traced_peak, works[:2])
    print(
        f"{title}: ours {our_time * 1000:.0f} ms and {format_bytes(our_peak)}; onnx_ir {their_time * 1000:.0f} ms "
        f"({conversion * 1000:.0f} to convert) and {format_bytes(their_peak)}: "
        f"{their_time / our_time:.1f} times the time, {their_peak / our_peak:.1f} times the memory"
    )


def outcome(reader, text):
    logging.disable()
    try:
        reader(proto(text))
    except Exception as error:  # whichever it is, it is the measurement
        return f"{type(error).__name__}: {str(error)[:100]}"
    return "accepted"


def outcome_in_time(reader, text):
    with get_context("fork").Pool(1) as pool:
        result = pool.apply_async(outcome, (reader, text))
        result.wait(PATIENCE)
        return result.get() if result.ready() else f"still running after {PATIENCE} s"


if __name__ == "__main__":
    costs("The Llama", llama())
    costs("Its nodes reversed", reversed_llama())
    costs("Its nodes in a function", llama_as_function())
    for title, text in DAMAGED.items():
        print(f"{title}\n  ours: {outcome_in_time(ours, text)}\n  onnx_ir: {outcome_in_time(theirs, text)}")
