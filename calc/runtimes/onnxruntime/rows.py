"""The weight and layer tables of a session."""

from collections.abc import Callable
from math import prod

from calc.network.layers import OPAQUE
from calc.network.shapes import TensorInfo
from calc.runtimes.onnxruntime.placement import reads_on_host, writes_on_host
from calc.runtimes.onnxruntime.plan import Plan
from calc.sources.onnx.recovery.scopes import module_of, name_of
from calc.traces.rows import LayerRun, WeightRow


def weight_rows(plan: Plan, info: Callable[[str], TensorInfo]) -> list[WeightRow]:
    """The constants that the optimised graph computes with, less its scalars and shapes."""
    rows: dict[str, WeightRow] = {}
    for op, *_ in plan.steps:
        for position, name in enumerate(op.inputs):
            if name in plan.stored and name not in rows and (op.lacks_kernel or not reads_on_host(op, position)):
                tensor = info(name)
                if tensor.shape:
                    rows[name] = WeightRow(
                        name=plan.copy_of.get(name, name),
                        module=module_of(op.node),
                        layer=name_of(op.node),
                        shape=tensor.shape,
                        dtype=str(tensor.dtype),
                        parameters=prod(tensor.shape),
                        bytes=tensor.bytes,
                        trainable=False,
                    )
    return list(rows.values())


def layer_rows(plan: Plan, info: Callable[[str], TensorInfo]) -> list[LayerRun]:
    """One for each kernel, less arithmetic on shapes and what ONNX Runtime adds around a kernel."""
    rows: dict[str, LayerRun] = {}
    for op, _, _, fills in plan.steps:
        if op.outputs and op.node.name not in rows and op.kind != "MemcpyFromHost":
            if (writes_on_host(op) and not op.lacks_kernel) or (op.kind == "Reshape" != op.node.op):
                continue
            first = info(op.outputs[0])
            rows[op.node.name] = LayerRun(
                name=name_of(op.node),
                module=module_of(op.node),
                kind=op.kind.removeprefix(OPAQUE) + " (CPU)" * op.on_host,
                shape=first.shape,
                dtype=str(first.dtype),
                output_bytes=sum(info(name).bytes for name in fills),
                saved_bytes=0,
                exact=first.exact,
            )
    return list(rows.values())
