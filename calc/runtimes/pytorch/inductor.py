"""torch.compile, as a pass over what eager PyTorch did: which buffers never exist, and which kernels become one.

Inductor leaves products, convolutions and attention to the libraries, and fuses what lies between two of them. Take

    a = conv(x);  b = batch_norm(a);  c = hardswish(b);  conv(c)

Eagerly, backward needs `a`, `b` and `c`. Here the libraries touch `a` and `c`, so they stay. `b` is cheap to compute
again from `a`, so it goes, as under AOTAutograd's min-cut partitioner. The two kernels read `a` and write `c`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from calc.core.units import MIB
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch.process import Process
from calc.traces.events import LAYER, PHASES, STEP, Part, Phase
from calc.traces.kernels import FIELDS

_REDUCING = frozenset((KernelKind.REDUCTION, KernelKind.ROW_NORM, KernelKind.CHANNEL_NORM, KernelKind.POOLING))
_FUSIBLE = _REDUCING | {KernelKind.ELEMENTWISE, KernelKind.STRIDED, KernelKind.INTERPOLATION, KernelKind.SCATTER}
_COMPILED = frozenset(map(PHASES.index, (Phase.FORWARD, Phase.BACKWARD, Phase.VALIDATION)))
_LASTING = (Part.WEIGHTS, Part.GRADIENTS, Part.OPTIMIZER, Part.KV_CACHE)
_NEGLIGIBLE = 16  # statistics and masks are so many times smaller than what they describe
_SPLIT_REDUCTION = 2  # kernels, for a sum over the batch
_FROM_GENERATED_CODE = 0.8  # a library call's cost to the host, without modules, autocast and autograd around it
_GRAPH_POOL = 100  # a stream that nothing else uses
_CLONES = 3  # of a kernel's tensors, which the autotuner tries it on
_CACHE_FLUSH_BYTES = 60 * MIB  # what the autotuner overwrites between its trials: the size of an H200's L2 cache


class _Kernel(NamedTuple):
    row: int  # its place in the log
    moment: int
    work: Work
    buffers: list[int]
    group: int | None  # the fused kernel that it becomes part of

    @property
    def phase(self) -> int:
        return self.moment % LAYER


def compile_model(process: Process, *, cuda_graphs: bool) -> int:
    """Rewrite what `process` has recorded of the model's passes. The loss and the optimizer stay eager.

    Returns how many bytes more than that the job may take, in trial runs and where Inductor decides otherwise.
    """
    kernels, sizes, log = [*_grouped(process)], process.buffers.sizes, process.kernels.log
    eager = sizes.copy()
    _drop_buffers(process, kernels)
    _fuse_kernels(process, [each for each in kernels if each.row < len(log) and log[each.row + 1] is each.work], eager)
    _launch_from_generated_code(process, cuda_graphs)
    if cuda_graphs:  # their pool lends nothing to the loss and the optimizer, just as another stream's wouldn't
        pooled = (event for event, moment in _events(process) if event >= 0 and _is_compiled(moment))
        process.buffers.streams.update(dict.fromkeys(pooled, _GRAPH_POOL))
    touched = {buffer for each in kernels if each.group is not None for buffer in each.buffers}
    return _CACHE_FLUSH_BYTES + _CLONES * max((eager[buffer] for buffer in touched), default=0)


def _is_compiled(moment: int) -> bool:
    return moment >= LAYER and moment % STEP in _COMPILED


def _events(process: Process) -> Iterator[tuple[int, int]]:
    return (pair for log in process.logs for pair in zip(log[::2], log[1::2], strict=True))


def _grouped(process: Process) -> Iterator[_Kernel]:
    group, phase = 0, None
    for row, moment, work, buffers in process.dataflow or ():
        fusible = work.kind in _FUSIBLE and _is_compiled(moment)
        group += not fusible or phase != moment % LAYER
        phase = moment % LAYER
        yield _Kernel(row, moment, work, buffers, group if fusible else None)


def _drop_buffers(process: Process, kernels: Sequence[_Kernel]) -> None:
    """A buffer that stays in registers, or that backward computes again, gets a size of 0."""
    sizes, parts = process.buffers.sizes, process.buffers.parts
    users: defaultdict[int, list[_Kernel]] = defaultdict(list)  # the first writes it
    for kernel in kernels:
        for buffer in dict.fromkeys(kernel.buffers):
            users[buffer].append(kernel)
    loaded = {event for event, moment in _events(process) if moment % LAYER < STEP}
    eager = sizes.copy()
    kept = loaded | {buffer for buffer in users if parts[buffer] in _LASTING}  # those that backward has at hand
    needs: dict[int, set[int]] = {}  # of a dropped buffer, the real ones that it is computed from
    casts: set[tuple[int, ...]] = set()
    for buffer, (writer, *readers) in sorted(users.items()):
        for_backward = any(each.phase != writer.phase for each in readers)
        if writer.group is None or buffer in loaded or not readers:
            kept.update([buffer] * for_backward)
            continue
        inputs = [each for each in writer.buffers if each < buffer and users[each][0] is not writer]
        sources = {source for each in inputs for source in needs.get(each, (each,))}
        if len(inputs) == 1 and eager[inputs[0]] == 2 * eager[buffer] and writer.work.kind == KernelKind.STRIDED:
            if (cast := (writer.phase, writer.group, inputs[0])) in casts:  # as autocast makes for query, key and value
                sizes[buffer] = 0
            casts.add(cast)
        is_local = all(
            each.group is not None if each.phase != writer.phase else each.group == writer.group for each in readers
        )
        missing = (
            {each for each in sources - kept if _NEGLIGIBLE * eager[each] > eager[buffer]} if for_backward else set()
        )
        instead = sum(eager[each] for each in missing)
        if is_local and parts[buffer] not in _LASTING and instead < eager[buffer]:
            sizes[buffer], needs[buffer] = instead, sources  # the smaller of the two is saved
            kept |= missing
        elif for_backward:
            kept.add(buffer)


def _fuse_kernels(process: Process, kernels: Sequence[_Kernel], eager: Sequence[int]) -> None:
    """A group moves each real buffer once. A reduction ends a kernel, and one over the batch reads its input twice."""
    log, sizes = process.kernels.log, process.buffers.sizes
    for group, members in groupby(kernels, key=lambda each: each.group):
        seen: set[int] = set()
        for position, kernel in enumerate(members if group is not None else ()):
            whole = sum(eager[each] for each in set(kernel.buffers))
            new = sum(sizes[each] for each in set(kernel.buffers) - seen)
            moved = new * min(1, log[kernel.row + 3] / max(whole, 1))  # it may touch only a slice
            reduces = int(kernel.work.kind in _REDUCING)
            if reduces and kernel.work.kind != KernelKind.ROW_NORM:
                moved, reduces = max(moved, log[kernel.row + 3]), _SPLIT_REDUCTION
            seen.update(kernel.buffers)
            log[kernel.row + 1 : kernel.row + FIELDS] = (
                Work(KernelKind.FUSED, launches=reduces + (not position)),
                0,
                moved,
            )


def _launch_from_generated_code(process: Process, cuda_graphs: bool) -> None:
    """Inductor also pads a product until its rows are aligned. A CUDA graph is launched as a whole."""
    log = process.kernels.log
    for row in range(0, len(log), FIELDS):
        if _is_compiled(log[row]):
            work: Work = log[row + 1]
            if work.kind == KernelKind.UNALIGNED_GEMM:
                work = work._replace(kind=KernelKind.GEMM, overhead=1.0)
            dispatch = 1.0 if work.kind == KernelKind.FUSED else _FROM_GENERATED_CODE
            log[row + 1] = work._replace(dispatch=0.0 if cuda_graphs else dispatch * work.dispatch)
