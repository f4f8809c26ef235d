"""ATen's operators in terms of the rules, which know what CUDA's kernels take inside."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from calc.core.dtypes import FLOAT32, INT64, DType
from calc.devices.kernels.work import ELEMENTWISE
from calc.network.architecture import Architecture
from calc.network.layers import Layer
from calc.network.shapes import TensorInfo
from calc.runtimes.pytorch import rules
from calc.runtimes.pytorch.autograd import Accumulator, record, run_backward
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.rules.linear import product
from calc.runtimes.pytorch.rules.registry import RULES
from calc.runtimes.pytorch.strides import contiguous
from calc.runtimes.pytorch.tensor import Gradients, Storage, Tensor, cublas_kernel, elementwise_kernel, reduce
from calc.sources.capture.recording import dtype_named
from calc.sources.capture.temporaries import ELEMENTWISE_LOSSES, SCANS
from calc.sources.recordings.recording import Call, Layout

# The kind of layer, and the arguments that are its inputs. Each backward operator has these, or a gradient for each.
_BY_RULE = {
    "convolution": ("Conv", "input weight bias"),
    "native_batch_norm": ("BatchNormalization", "input weight bias"),
    "native_layer_norm": ("LayerNormalization", "input weight bias"),
    "native_group_norm": ("GroupNormalization", "input weight bias"),
    "_softmax": ("Softmax", "self"),
    "_log_softmax": ("LogSoftmax", "self"),
    "embedding": ("Embedding", "weight indices"),
    **{f"max_pool{rank}d_with_indices": ("MaxPool", "self") for rank in (2, 3)},
    **{f"avg_pool{rank}d": ("AveragePool", "self") for rank in (2, 3)},
    **{f"upsample_{mode}": ("Resize", "self") for mode in ("nearest2d", "nearest3d", "bilinear2d", "bicubic2d")},
}
_BACKWARD_OF = {f"{name}_backward": name for name in _BY_RULE} | {
    "_softmax_backward_data": "_softmax",
    "_log_softmax_backward_data": "_log_softmax",
    "embedding_dense_backward": "embedding",
}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_OTHER_PRODUCTS = {"mv", "addmv", "dot", "addbmm", "_scaled_mm", "_int_mm"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "linalg_vector_norm", "norm", "var", "std"}
_SORTS = {"sort", "_unique2", "unique_dim"}
_LAUNCH_NOTHING = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
    "resize_",
}

Operands = Sequence[Tensor | None]


class Tape(NamedTuple):
    """What a whole call left for its backward pass."""

    results: Operands  # they hold no memory
    leaves: Sequence[Accumulator | None]


def tensor_on(storage: Storage, layout: Layout) -> Tensor:
    return Tensor(storage, layout.shape, layout.strides, dtype_named(layout.dtype))


def results_of(process: Process, call: Call, inputs: Operands) -> Operands | None:
    """The first of its outputs, where a rule makes them. None for an operator that is one plain kernel."""
    name, named = call.operator, dict(zip(call.names, inputs, strict=True))
    if not all(inputs):  # one is on the host, which no rule expects
        return None
    if name in _BY_RULE:
        kind, names = _BY_RULE[name]
        return _by_rule(process, kind, call, [*map(named.get, names.split())], call.outputs)
    if name in _BACKWARD_OF:
        return _gradients(process, call, named, inputs[0])
    tensors, output = [*filter(None, inputs)], call.outputs[0] if call.outputs else None
    if not (tensors and output):
        return None
    if name in _PRODUCTS and len(tensors) >= 2:
        return [product(tensors[-2], tensors[-1], tensors[0] if name == "addmm" and tensors[0].rank == 1 else None)]
    if name in _REDUCTIONS and len(call.outputs) == 1:
        x, dim = tensors[0], call.options.get("dim")
        axes = dim if isinstance(dim, tuple) and dim else range(x.rank)
        return [reduce(x, {axis % max(x.rank, 1) for axis in axes}, output.shape, dtype_named(output.dtype))]
    if name in ELEMENTWISE_LOSSES and call.options.get("reduction", 1):
        temporaries, keeps_memory = ELEMENTWISE_LOSSES[name]
        each_loss = [tensors[0].result_like() for _ in range(temporaries + keeps_memory)]
        return each_loss[:keeps_memory]
    return None


def launch(process: Process, call: Call, inputs: Operands, outputs: Operands) -> None:
    """The kernel of an operator without a rule."""
    operands, results, name = [*filter(None, inputs)], [*filter(None, outputs)], call.operator
    if name in _OTHER_PRODUCTS and results and len(operands) >= 2:
        cublas_kernel(results[0], *operands[-2:])
    elif name.startswith(("_foreach", "_fused_", "_amp_foreach")):
        written = results or [x for key, x in zip(call.names, inputs, strict=True) if x and key == "self"]
        process.launch(ELEMENTWISE, 0, sum(each.bytes for each in (*operands, *written)))
    elif name not in _LAUNCH_NOTHING and (every := [*results, *operands]):
        elementwise_kernel(*every)
    if name in SCANS and operands and results and operands[0].dtype != results[0].dtype:
        process.scratch(results[0].bytes)
    if name in _SORTS and operands:  # cub sorts keys and indices from one buffer into another
        process.scratch(operands[0].bytes, INT64.bytes_for(operands[0].elements))


class _Leaf(Accumulator):
    """It takes a gradient as it is, since the recording has whatever became of it."""

    __slots__ = ()

    def accumulate(self) -> None:
        self.grad, self.gradients[0], self.order = self.gradients[0], None, 0


def whole(process: Process, call: Call, inputs: Operands) -> tuple[Operands, Tape]:
    """A call that was recorded by its rule's name, because its kernels depend on the card."""
    trains = cast(Sequence[bool], call.options["requires_grad"])
    leaves = [_Leaf(x) if x and needed else None for x, needed in zip(inputs, trains, strict=True)]
    process.grad_enabled = True
    results = _by_rule(process, call.operator, call, inputs, call.outputs[:-1])
    process.grad_enabled = False
    ghosts = [x and _ghost(process, x.shape, x.dtype) for x in results]
    for ghost, result in zip(ghosts, results, strict=True):
        if ghost and result:
            ghost.edge = result.edge
    return results, Tape(ghosts, leaves)


def whole_backward(process: Process, tape: Tape, grads: Operands) -> Operands:
    waiting, process.grad_enabled = [[*grads]], True
    start = record(_ghost(process, (0,), FLOAT32), tape.results, lambda *_: waiting.pop())
    process.grad_enabled = False
    run_backward(start)
    gradients = [leaf.grad if leaf else None for leaf in tape.leaves]
    for leaf in filter(None, tape.leaves):
        leaf.grad = None
    return gradients


def _by_rule(process: Process, kind: str, call: Call, inputs: Operands, outputs: Sequence[Layout | None]) -> Operands:
    options: Any = call.options
    attributes = {
        **options,
        "mode": "nearest" if "nearest" in call.operator else "linear",
        "in_float32": any(each and each.dtype == "float32" for each in outputs[:1]),  # a softmax may widen float16
        "strides": options.get("stride"),
        "dilations": options.get("dilation"),
        "group": options.get("groups", 1),
        "num_groups": options.get("group", 1),
        "axis": options.get("axis") or -len(options.get("normalized_shape", [0])),
    }
    tensors = {str(at): TensorInfo(x.shape, dtype_named(x.dtype)) for at, x in enumerate(outputs) if x}
    layer = Layer("", "ConvTranspose" if options.get("transposed") else kind, (), (*tensors,), attributes=attributes)
    process.training = options.get("training", True)
    result = RULES[kind](rules.Call(layer, layer.outputs, tensors, cast(Architecture, None), process), *inputs)
    return [result] if isinstance(result, Tensor) else result


def _gradients(
    process: Process, call: Call, named: Mapping[str, Tensor | None], grad: Tensor | None
) -> Operands | None:
    """A rule has its backward pass only as a closure. So its forward pass runs once more, and is struck out."""
    kind, names = _BY_RULE[_BACKWARD_OF[call.operator]]
    wanted = [*call.outputs, None, None][: len(names.split())]
    ghosts = (tensor_on(Storage(process, 0, 0), layout) if layout else None for layout in wanted)
    inputs = [named.get(name) or ghost for name, ghost in zip(names.split(), ghosts, strict=True)]
    if not (grad and inputs[0] and any(wanted)):
        return None
    _leaves = [_Leaf(x) for x, gradient in zip(inputs, wanted, strict=True) if x and gradient]
    with _struck_out(process) as made:
        process.grad_enabled = True
        output = _by_rule(process, kind, call, inputs, [Layout(grad.shape, grad.strides, grad.dtype.name)])[0]
        process.grad_enabled = False
        assert output and output.edge
        function = output.edge.function
        for each in filter(None, (output, *function.saved)):
            if (each.storage.buffer or 0) >= made:
                each.storage.buffer = None
    backward: Callable[..., Gradients] = function.backward
    return backward(grad, function.inputs, *function.saved)


@contextmanager
def _struck_out(process: Process) -> Iterator[int]:
    """Gives the number of the first buffer that is allocated inside."""
    events, kernels = len(process.logs[0]), len(process.kernels.log)
    dataflow, process.dataflow = process.dataflow, None
    yield len(process.buffers.sizes)
    process.dataflow = dataflow
    del process.logs[0][events:], process.kernels.log[kernels:]


def _ghost(process: Process, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """A tensor that takes no memory."""
    return Tensor(Storage(process, 0, 0), shape, contiguous(shape), dtype)
