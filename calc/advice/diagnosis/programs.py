"""What was running. One program's error is often passed on by another, whose settings are the ones to change."""

from collections.abc import Mapping
from typing import TypeVar

from calc.advice.diagnosis.failure import ONLY_INFER, Failure, ProgramName
from calc.advice.diagnosis.log import Log

Key = TypeVar("Key")

# Traces that a program leaves as it runs, and a list of packages doesn't. Windows' paths have lost their slashes.
_MARKS: dict[ProgramName, str] = {
    "vllm": r"vllm[/.]?(?:v1|worker|engine|model_executor|executor|entrypoints|attention|compilation)"
    r"|gpu_memory_utilization|enginecore|engine core init|vllmworker",
    "sglang": r"sglang[/.]?(?:srt|launch_server)|mem[-_]fraction[-_]static",
    "tgi": r"text_generation_(?:server|launcher|router)|max[-_]batch[-_]prefill[-_]tokens",
    "ollama": r"ollama|llama runner",
    "llama.cpp": r"ggml[_-]|llama_(?:model|context|init|kv|new|cpp[/.])",
    "ctranslate2": r"faster_whisper/?[a-z_]{1,30}\.py|ctranslate2[/.:]|cu(?:blas|dnn) failed with status",
    "tensorrt": r"\[trt\]|trtexec|nvinfer",
    "onnxruntime": r"onnxruntime(?:error|[/.:_])",
    "paddle": r"paddle(?:/|::|\.fluid|fluid|base)",
    # JAX's XLA was built from org_tensorflow, and TensorFlow's is now built from local_xla.
    "jax": r"jaxlib[/.]|jax[/.]?(?:_src|errors)|jaxruntimeerror|/flax/|op_name=p?jit\(",
    "tensorflow": r"tensorflow[/.]?python|(?<!org_tensorflow/)tensorflow/core/|graph execution error|\[op:|\{\{node"
    r"|resourceexhaustederror|local_xla|local_tsl",
    "pytorch": r"torch/?(?:nn|optim|autograd|cuda|utils|_tensor|_dynamo|_inductor)|torch\.outofmemory|c10/|c10::",
}
_BUILT_ON: dict[ProgramName | None, tuple[ProgramName, ...]] = {
    None: tuple(_MARKS),
    "pytorch": ("pytorch", "vllm"),
    "xla": ("jax", "tensorflow"),
    "llama.cpp": ("llama.cpp", "ollama"),
}
_ON_PYTORCH: tuple[ProgramName, ...] = ("sglang", "tgi", "vllm")  # vLLM is last: the others borrow its layers
_MODES = {
    True: r"\.backward\(|run_backward|optimizer\.step|torch/?optim|training_step|train_step|train_function",
    False: r"generation/?utils\.py|\.generate\(|diffusers/?pipelines|comfy"
    r"|\.transcribe\(|\.predict\(|prediction_step|evaluation_loop|validation_step|predict_function",
}


def program_of(failure: Failure, log: Log) -> ProgramName | None:
    marks = {program: _MARKS[program] for program in _BUILT_ON.get(failure.program, ())}
    found = _nearest(marks, log, failure.position) or failure.program
    if found in ("llama.cpp", None) and log.mentions(_MARKS["ollama"]):
        return "ollama"
    if found in ("pytorch", "vllm", None) and not _nearest(_MODES, log, failure.position):
        # PyTorch's frames are the innermost, so they are always the nearest.
        found = next((server for server in _ON_PYTORCH if log.mentions(_MARKS[server])), found)
    return found or next((program for program, mark in marks.items() if log.mentions(mark)), None)


def is_training(failure: Failure, program: ProgramName | None, log: Log) -> bool | None:
    """None where the log doesn't show."""
    return False if program in ONLY_INFER else _nearest(_MODES, log, failure.position)


def _nearest(marks: Mapping[Key, str], log: Log, position: int) -> Key | None:
    """The last mark before the failure, as a traceback's innermost frame is; failing that, the first after it."""
    before = {key: match.end() for key, mark in marks.items() if (match := log.last(mark, 0, position))}
    if before:
        return max(before, key=before.__getitem__)
    after = {key: match.start() for key, mark in marks.items() if (match := log.first(mark))}
    return min(after, key=after.__getitem__, default=None)
