"""The frameworks that can be measured. Another is one more module here, and a row below for each of its allocators.

A module has a generator `run(job)`, which children import and run. It yields `Peaks` while it holds the job's
memory. If they lack the reserved bytes, it goes on to release that memory and yields once more, so that the
driver's two readings tell them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    name: str  # of its module here
    distribution: str
    modes: tuple[str, ...]
    precisions: tuple[str, ...]
    runs_graphs: bool = False  # then `run` also takes the model's ONNX file, as bytes


PYTORCH = Framework("pytorch", "torch", ("train", "infer"), ("fp32", "amp-fp16"))
ONNXRUNTIME = Framework("onnxruntime", "onnxruntime-gpu", ("infer",), ("fp32",), runs_graphs=True)

FRAMEWORKS = {
    "pytorch": PYTORCH,
    "pytorch-expandable": PYTORCH,
    "onnxruntime": ONNXRUNTIME,
    "onnxruntime-exact": ONNXRUNTIME,
}
ALLOCATOR_SETTINGS = {"pytorch-expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}
