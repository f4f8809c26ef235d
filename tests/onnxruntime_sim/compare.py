"""The same job, simulated and measured."""

from itertools import accumulate

from calc.graph import load
from calc.runtimes.registry import at_sizes
from tests import drycuda
from tests.onnxruntime_sim import real
from tests.traces import replay, traced


def measured(cases, **plants):
    """For each (path, scenario), what the real ONNX Runtime holds."""
    jobs = []
    for path, scenario in cases:
        graph = at_sizes(load(path), scenario)
        inputs = {name: (graph.tensors[name].shape, str(graph.tensors[name].dtype)) for name in graph.inputs}
        jobs.append(real.Job(path, inputs, scenario.allocator))
    return drycuda.call(real.measure, jobs, context_mib=0, timeout=None, **plants)


def simulated(path, scenario, workspace=lambda convolution: 0):
    """In the same form, but only with the kernels that allocate or free."""
    trace, [events] = traced(load(path), scenario, workspace=workspace)
    found = replay(events, scenario.allocator)
    requested = accumulate(event.buffer.size if event.allocates else -event.buffer.size for event in events)
    kinds = {layer.name: layer.kind for layer in trace.layers()}
    by_step, kernels = {0: 0}, []
    for (_, allocates, moment), *figures in zip(events, requested, found.allocated, found.reserved, strict=True):
        by_step[moment.step] = figures[-1]
        if moment.step == 1 and moment.layer and allocates:
            kernels.append(real.Kernel(moment.layer, kinds.get(moment.layer, ""), *figures))
    return real.Measured(list(by_step.values()), kernels)
