"""Faults that are taken for a lack of memory, or that cause errors which are."""

from collections.abc import Iterator
from typing import NamedTuple

from calc.advice.diagnosis.failure import ON_GPU, Cause, Failure
from calc.advice.diagnosis.log import Log


class _Fault(NamedTuple):
    pattern: str
    what: str
    advice: str
    follows: tuple[Cause, ...] = ()


_LOCATE = "To find the line, run with CUDA_LAUNCH_BLOCKING=1, or on the CPU."
_FAULTS = (
    _Fault(
        r"assertion .{0,200}?(?:srcindex<|ind(?:ex|ices) out of (?:bounds|range)|<n_classes|idx_dim<|ind<ind_dim_size)",
        "a kernel failed on an index out of range, and after that every CUDA call fails",
        "Check token ids against the embedding's size, positions against the longest sequence, and labels against the "
        f"number of classes. {_LOCATE}",
    ),
    _Fault(
        r"thread:\[[\d,]{1,20}\] assertion(?!.{0,200}?(?:srcindex<|out of (?:bounds|range)|<n_classes|idx_dim<))"
        r"|device-side assert triggered|cudaerrorassert",
        "a kernel's assertion failed, most often on an index out of range, and after that every CUDA call fails",
        _LOCATE,
        ("not memory",),
    ),
    _Fault(
        r"an illegal memory access was encountered|cuda_?error_?illegal_?address|cuda error: misaligned address",
        "a kernel used an address that it doesn't own, through a bad index or a bug",
        _LOCATE,
        (*ON_GPU, "not memory"),
    ),
    _Fault(
        r"could not (?:load library|locate) (?:lib)?cudnn"
        r"|loaded runtime cudnn library:.{1,20}?but source was compiled|cudnn version incompatibility"
        r"|unable to load any of \{libcudnn|libcudnn\w{0,20}\.so[.\d]{0,8}: undefined symbol",
        "cuDNN is missing, or is not the version that the program was built with",
        "Install the matching cuDNN, and take any other out of LD_LIBRARY_PATH.",
    ),
    _Fault(
        r"no kernel image is available|driver version is insufficient for cuda runtime",
        "this build doesn't support the card or its driver",
        "Install a build for the card's compute capability, or update the driver.",
    ),
    _Fault(
        r"out of resource: shared memory|too many resources requested for launch|out of memory in memory space [sv]mem",
        "a kernel needs more of the chip's own shared memory or registers than it has",
        "Lower the kernel's block sizes or num_stages, or choose another attention back end.",
    ),
    _Fault(
        r"too many open files",
        "the process ran out of file descriptors",
        "Raise `ulimit -n`, or call torch.multiprocessing.set_sharing_strategy('file_system').",
    ),
    _Fault(
        r"storage size calculation overflowed|safeintonoverflow",
        "a tensor's size overflowed, so a shape is wrong",
        "Check the inputs' shapes, and any size that the model computes from them.",
    ),
)


def read(log: Log) -> Iterator[Failure]:
    for fault in _FAULTS:
        for match in log.find(fault.pattern):
            headline = f"This is not a lack of memory: {fault.what}."
            yield Failure(match.start(), "not memory", headline, advice=(fault.advice,), follows=fault.follows)
