"""Which operators run on the CPU, and the copies that this takes."""

from math import prod

from calc.runtimes.onnxruntime.kernels import (
    HOST_INPUTS,
    HOST_ONLY,
    HOST_ONLY_DOMAINS,
    HOST_OUTPUT,
    ONLY_FOR_TYPES,
)
from calc.runtimes.onnxruntime.program import Op, SessionGraph

MOST_ELEMENTS_OF_A_SMALL_CONSTANT = 100  # core/framework/fallback_cpu_capability.cc


def _lacks_kernel(program: SessionGraph, op: Op) -> bool:
    if op.kind in ONLY_FOR_TYPES:
        return program.tensors[op.inputs[0]].dtype.name not in ONLY_FOR_TYPES[op.kind]
    return op.kind in HOST_ONLY or op.node.domain in HOST_ONLY_DOMAINS


def reads_on_host(op: Op, position: int) -> bool:
    return op.on_host or position in HOST_INPUTS.get(op.kind, ())


def writes_on_host(op: Op) -> bool:
    return op.on_host or op.kind in HOST_OUTPUT


def place(program: SessionGraph) -> None:
    """Arithmetic on shapes stays on the host, up to the first kernel that takes a shape or a tensor on the card."""
    shapes: set[str] = set()
    for op in program.in_order():
        arithmetic = not shapes.isdisjoint(op.inputs) and all(
            _is_small(program, name)
            or (name in shapes and not reads_on_host(op, position) and program.tensors[name].dtype.bits != 16)
            for position, name in enumerate(op.inputs)
            if name
        )
        op.lacks_kernel = _lacks_kernel(program, op)
        op.on_host = arithmetic or op.lacks_kernel
        if arithmetic or op.kind in HOST_OUTPUT:
            shapes.update(op.outputs)


def _is_small(program: SessionGraph, name: str) -> bool:
    return name in program.constants and prod(program.tensors[name].shape) <= MOST_ELEMENTS_OF_A_SMALL_CONSTANT


def add_copies(program: SessionGraph) -> None:
    for name, source in sorted(program.producers.items()):
        on_host = writes_on_host(source)
        copy = None
        for op in list(program.consumers[name]):
            across = [
                each == name and reads_on_host(op, position) != on_host for position, each in enumerate(op.inputs)
            ]
            if any(across):
                if copy is None:
                    copy = program.add_tensor(name, program.known[name])
                    program.add("MemcpyFromHost" if on_host else "MemcpyToHost", [name], [copy], source.node, {})
                program.set_inputs(op, [copy if moved else each for each, moved in zip(op.inputs, across, strict=True)])
