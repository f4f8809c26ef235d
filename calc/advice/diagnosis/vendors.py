"""Advice is written for NVIDIA's cards. AMD's and Intel's have the same tools and settings under other names."""

from calc.advice.diagnosis.log import Log

_NEARBY = 400  # characters from the failure. Further off, a name may be from a list of packages or back ends
_NAMES = {
    r"hip (?:out of memory|error|failure)|hiperror|hipmalloc|rocm\d|miopen|rocblas": {
        "nvidia-smi": "amd-smi (or rocm-smi)",
        "CUDA_VISIBLE_DEVICES": "HIP_VISIBLE_DEVICES",
        "PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_HIP_ALLOC_CONF",
        "CUDA_LAUNCH_BLOCKING": "HIP_LAUNCH_BLOCKING",
    },
    r"xpu out of memory|sycl\d|ur_result_error|level_zero": {
        "nvidia-smi": "xpu-smi",
        "CUDA_VISIBLE_DEVICES": "ZE_AFFINITY_MASK",
        "PYTORCH_CUDA_ALLOC_CONF": "PYTORCH_ALLOC_CONF",
    },
}


def in_vendors_words(text: str, log: Log, position: int) -> str:
    for mark, names in _NAMES.items():
        if log.first(mark, position - _NEARBY, position + _NEARBY):
            for nvidias, theirs in names.items():
                text = text.replace(nvidias, theirs)
    return text
