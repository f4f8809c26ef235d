"""What to do about each cause, in the settings of the program that failed."""

from collections.abc import Mapping

from calc.advice.diagnosis.failure import ONLY_INFER, Cause, ProgramName

Advice = tuple[str, ...]

LOOK = "Run nvidia-smi to see what holds the card: often an earlier run, a notebook or a desktop."
CHECK_SHAPES = "Print the shapes that go into the failing step: look for a broadcast, or a whole data set as one batch."

_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the program starts."
_GENERAL: dict[Cause, Advice] = {
    "fragmentation": (_EXPANDABLE, "Pad inputs to a few fixed sizes, or run the largest batch first."),
    "another process": (LOOK, "Stop it, or choose a free card with CUDA_VISIBLE_DEVICES."),
    "another library": (
        "Look for TensorFlow, JAX, ONNX Runtime, CuPy or NCCL in the same process: each has memory of its own.",
        "Set TF_FORCE_GPU_ALLOW_GROWTH=true or XLA_PYTHON_CLIENT_PREALLOCATE=false, or keep that library on the CPU.",
    ),
    "capped": ("Raise or remove the cap that torch.cuda.set_per_process_memory_fraction set.",),
    "driver": (LOOK, "On Windows and WSL the card's memory is backed by the host's: enlarge the page file."),
    "host memory": (
        "Read the data set in batches or map it from disk, instead of loading it whole.",
        "Use fewer DataLoader workers, or raise the container's or the job's memory limit.",
    ),
    "shared memory": (
        "Enlarge /dev/shm: docker run --shm-size=8g or --ipc=host; in Kubernetes, an emptyDir with medium: Memory.",
        "Or give the DataLoader fewer workers or a lower prefetch_factor. With num_workers=0 it shares nothing.",
    ),
    "disk": ("Free some space, or save to another disk.",),
    "not memory": (CHECK_SHAPES,),
    "warning": ("Nothing has to change. With more free memory the job might run faster.",),
    "unknown": ("Give the whole message, with the line that says how much was asked for.",),
}
_SHRINK: dict[bool | None, Advice] = {  # by whether it trains
    True: (
        "Lower the batch, and accumulate gradients to keep the effective batch.",
        "Use mixed precision or activation checkpointing, or a larger card.",
    ),
    False: (
        "Lower the batch, the image size or the sequence length, and keep no graph for a backward pass.",
        "Load the weights in half precision or quantised, or use a larger card.",
    ),
    None: (
        "Lower the batch or the size of each input, or use half precision or a larger card.",
        "If the job trains, gradient accumulation keeps the effective batch, and activation checkpointing saves more.",
    ),
}
_MORE_HOST_MEMORY = "Close other programs, or raise the container's, the job's or WSL's memory limit."
# All the advice for a program that only infers, and the rest for others.
_SHRINK_IN: dict[ProgramName | None, Advice] = {
    "vllm": (
        "If the weights had loaded, lower gpu_memory_utilization: the KV cache takes whatever that share has spare.",
        "Lower max_num_seqs, max_num_batched_tokens or max_model_len, or skip CUDA graphs with --enforce-eager.",
        "If the weights don't fit, use a quantised model, or more GPUs with --tensor-parallel-size.",
    ),
    "sglang": (
        "If the weights had loaded, lower --mem-fraction-static: the KV cache takes whatever that share has spare.",
        "Lower --chunked-prefill-size, --max-running-requests or --cuda-graph-max-bs.",
        "If the weights don't fit, use a quantised model, or more GPUs with --tp-size.",
    ),
    "tgi": (
        "Lower --max-batch-prefill-tokens, and --max-input-tokens and --max-total-tokens with it.",
        "If the weights don't fit, use --quantize, or more GPUs with --num-shard.",
    ),
    "llama.cpp": (
        "Shorten the context (-c), or quantise the KV cache (-ctk q8_0 -ctv q8_0, with flash attention).",
        "Put fewer layers on the GPU (-ngl), lower the micro-batch (-ub), or use a smaller quantisation.",
    ),
    "ollama": (
        "Shorten the context (num_ctx), lower OLLAMA_NUM_PARALLEL, or set OLLAMA_KV_CACHE_TYPE=q8_0.",
        "Put fewer layers on the GPU (num_gpu), or pull a smaller model or quantisation.",
        "See what else is loaded with `ollama ps`, and unload it with `ollama stop`.",
    ),
    "ctranslate2": (
        'Load the model with compute_type="int8_float16" or "int8", or use a smaller one.',
        "Lower the batch size, beam_size or the number of workers.",
    ),
    "tensorrt": (
        "Cap the builder's workspace below the free memory: set_memory_pool_limit, or trtexec --memPoolSize.",
        "Lower the optimisation profile's largest shapes, or build in fp16.",
    ),
    "onnxruntime": (
        "Lower the batch or the input's size, or convert the model to fp16.",
        "Set the CUDA provider's arena_extend_strategy to kSameAsRequested, and cudnn_conv_algo_search to HEURISTIC.",
    ),
    "jax": (
        "JAX may use only 75% of the card: raise XLA_PYTHON_CLIENT_MEM_FRACTION, for example to 0.95.",
        "Give jax.jit the buffers that it replaces with donate_argnums, and in training use jax.checkpoint.",
    ),
    "tensorflow": ("Give each process only what it needs with TF_FORCE_GPU_ALLOW_GROWTH=true, if the card is shared.",),
    "mps": (
        "Close other programs, and call torch.mps.empty_cache() between inputs of different sizes.",
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 lifts the limit, but the Mac may then swap or freeze.",
    ),
}
_SHARES: dict[ProgramName | None, str] = {  # these servers fill a share of the card, whatever the load
    "vllm": "gpu_memory_utilization (--gpu-memory-utilization)",
    "sglang": "--mem-fraction-static",
    "tgi": "--cuda-memory-fraction",
}
_OWN: Mapping[tuple[ProgramName | None, Cause], Advice] = {
    ("vllm", "kv cache"): (
        "Lower max_model_len (--max-model-len) to the longest request that you serve.",
        "Raise gpu_memory_utilization (--gpu-memory-utilization) if nothing else uses the card.",
        "Use --kv-cache-dtype fp8, a quantised or smaller model, or more GPUs with --tensor-parallel-size.",
    ),
    ("vllm", "host memory"): ("Lower --swap-space and --cpu-offload-gb, which take host memory.", _MORE_HOST_MEMORY),
    ("vllm", "shared memory"): _GENERAL["shared memory"][:1],
    ("llama.cpp", "host memory"): ("Shorten the context (-c), or use a smaller quantisation.", _MORE_HOST_MEMORY),
    ("ollama", "host memory"): ("Shorten the context (num_ctx), or pull a smaller model.", _MORE_HOST_MEMORY),
    ("onnxruntime", "capped"): ("Raise or remove the provider's gpu_mem_limit, or lower the input's size.",),
    ("onnxruntime", "host memory"): (
        "Lower the batch or the input's size, or set enable_cpu_mem_arena=False.",
        "If it was meant to run on the GPU, see whether session.get_providers() has CUDAExecutionProvider.",
    ),
}


def fixes(cause: Cause, program: ProgramName | None, training: bool | None) -> Advice:
    if own := _OWN.get((program, cause)):
        return own
    if cause == "host memory" and program in ONLY_INFER:
        return "Use a smaller model, or smaller inputs.", _MORE_HOST_MEMORY
    if share := _SHARES.get(program):
        if cause == "another process":
            return *_GENERAL[cause], f"Or leave it room: lower {share}."
        if cause == "fragmentation":
            return _EXPANDABLE, f"Lower {share}, which leaves the activations more room."
        if cause == "another library":  # its own CUDA graphs and NCCL
            return _SHRINK_IN[program]
    if cause in _GENERAL:
        return _GENERAL[cause]
    general = () if program in ONLY_INFER else _SHRINK[training]
    if program == "mps":  # its GPU can't be changed for a larger card
        general = ("Lower the batch or the size of each input, or use half precision.",)
    return (*general, *_SHRINK_IN.get(program, ()))
