"""Other programs' failures, in the formats that their public bug reports show, with figures made up for the tests."""

from calc.core.units import GIB, MIB
from tests.advice.messages import gib

_XLA = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2147483648 bytes."
_ARENA = "Status Message: bfc_arena.cc:376 Failed to allocate memory for requested buffer of size"
_REFUSED = "[W] [TRT] Requested amount of GPU memory (4294967296 bytes) could not be allocated."
_CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"

# (text, program, cause, the request in bytes)
WORDINGS = [
    ("ValueError: The model's max seq len (32768) is larger than the maximum number of tokens that can be stored in KV "
     "cache (9120). Try increasing `gpu_memory_utilization`", "vllm", "kv cache", None),
    ("ValueError: To serve at least one request with the model's max seq len (40960), (5.62 GiB KV cache is needed, "
     "which is larger than the available KV cache memory (1.1 GiB). Based on the available memory, the estimated "
     "maximum model length is 8000.", "vllm", "kv cache", gib(5.62)),
    ("ValueError: No available memory for the cache blocks.", "vllm", "kv cache", None),
    ("ValueError: Free memory on device cuda:1 (3.5/15.54 GiB) on startup is less than desired GPU memory utilization "
     "(0.85, 13.21 GiB).", "vllm", "another process", gib(13.21)),
    ("ValueError: Free memory on device (3.22/4.0 GiB) on startup is less than desired GPU memory utilization "
     "(0.9, 3.6 GiB).", "vllm", "gpu memory", gib(3.6)),
    ("RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests.",
     "vllm", "too large", None),
    ("ValueError: max_num_seqs (512) exceeds available Mamba cache blocks (97).", "vllm", "kv cache", None),
    ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "sglang", "kv cache", None),
    ("ValueError: The memory capacity is unbalanced. Some GPUs may be occupied by other processes.",
     "sglang", "another process", None),
    ('File "/lib/sglang/srt/models/llama.py"\nFile "/lib/vllm/model_executor/layers/linear.py"\n'
     "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 224.00 MiB.", "sglang", "gpu memory", 224 * MIB),
    ("RuntimeError: Not enough memory to handle 4096 prefill tokens. You need to decrease `--max-batch-prefill-tokens`",
     "tgi", "too large", None),
    ("ValueError: Some modules are dispatched on the CPU or the disk. Make sure you have enough GPU RAM",
     "pytorch", "too large", None),
    ("Error: memory layout cannot be allocated with num_gpu = 99", "ollama", "too large", None),
    ('File "/lib/vllm/model_executor/layers/linear.py"\nFile "/lib/torch/utils/_device.py"\n'
     "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 448.00 MiB.", "vllm", "gpu memory", 448 * MIB),

    ("ggml_backend_cuda_buffer_type_alloc_buffer: allocating 7338.50 MiB on device 1: cudaMalloc failed: "
     "out of memory\nllama_model_load: error loading model: unable to allocate CUDA1 buffer",
     "llama.cpp", "gpu memory", round(7338.5 * MIB)),
    ("ggml_vulkan: Device memory allocation of size 1073741824 failed.\n"
     "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "llama.cpp", "gpu memory", GIB),
    ("ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 17179869184\n"
     "llama_kv_cache_init: failed to allocate buffer for kv cache", "llama.cpp", "host memory", 16 * GIB),
    ("alloc_tensor_range: failed to allocate CUDA_Host buffer of size 1073741824", "llama.cpp", "host memory", GIB),
    ("ggml_cuda_host_malloc: failed to allocate 1024.00 MiB of pinned memory: out of memory",
     "llama.cpp", "warning", GIB),
    ("CUDA error: out of memory\n  current device: 0, in function alloc at ggml-cuda.cu:320",
     "llama.cpp", "gpu memory", None),
    ("ggml_metal_graph_compute: command buffer 0 failed with status 5\n"
     "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
     "llama.cpp", "gpu memory", None),
    ("Error: llama runner process has terminated: cudaMalloc failed: out of memory\n"
     "ggml_gallocr_reserve_n: failed to allocate CUDA0 buffer of size 536870912", "ollama", "gpu memory", 512 * MIB),
    ("Error: llama runner process has terminated: CUDA error: out of memory", "ollama", "gpu memory", None),
    ("Error: model requires more system memory (11.5 GiB) than is available (6.2 GiB)",
     "ollama", "host memory", gib(11.5)),

    (f"jaxlib.xla_extension.XlaRuntimeError: {_XLA}", "jax", "gpu memory", 2 * GIB),
    (f"E external/org_tensorflow/tensorflow/compiler/xla/pjrt/client.cc:1981] {_XLA}", "xla", "gpu memory", 2 * GIB),
    (f"tensorflow.python.framework.errors_impl.ResourceExhaustedError: Graph execution error:\n{_XLA}",
     "tensorflow", "gpu memory", 2 * GIB),
    (f"{_XLA}\n[[{{{{node StatefulPartitionedCall}}}}]] [Op:__inference_one_step_9]",
     "tensorflow", "gpu memory", 2 * GIB),
    ("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 64.00MiB (67108864B) on device "
     "ordinal 2", "jax", "gpu memory", 64 * MIB),
    ("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory "
     "space hbm. Used 18.50G of 15.75G hbm.", "jax", "too large", gib(18.5)),
    ("jaxlib.xla_extension.XlaRuntimeError: INTERNAL: Failed to allocate 1073741824 bytes for new constant",
     "jax", "gpu memory", GIB),
    ("jaxlib._jax.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 68719476736 bytes.",
     "jax", "host memory", 64 * GIB),
    ("ResourceExhaustedError: failed to allocate memory [Op:AddV2]", "tensorflow", "gpu memory", None),

    ("RuntimeError: MPS backend out of memory (MPS allocated: 8.50 GB, other allocations: 400.00 MB, max allowed: "
     "9.07 GB). Tried to allocate 256 bytes on shared pool.", "mps", "too large", 256),
    ("RuntimeError: Invalid buffer size: 14.50 GiB", "mps", "too large", gib(14.5)),

    (f"[E] 2: [virtualMemoryBuffer.cpp::resizePhysical::145] Error Code 2: OutOfMemory (no further information)\n"
     f"{_REFUSED}\n[E] Error Code 10: Internal Error (Could not find any implementation for node conv)",
     "tensorrt", "gpu memory", 4 * GIB),
    (f"{_REFUSED}\n[W] Skipping tactic 3 due to insufficient memory\n[I] Engine built in 91.2 sec.",
     "tensorrt", "warning", 4 * GIB),
    ("[TRT] [W] Tactic Device request: 538MB Available: 166MB. Device memory is insufficient to use tactic.",
     "tensorrt", "warning", 538 * MIB),
    ("[E] [TRT] safeRuntime.cpp (25) - Cuda Error in allocate: 2 (out of memory)", "tensorrt", "gpu memory", None),
    ("Could not find any implementation for node conv due to insufficient workspace.", "tensorrt", "capped", None),

    ("RuntimeError: CUDA failed with error out of memory", "ctranslate2", "gpu memory", None),
    ("MemoryError:\nC++ Traceback (most recent call last):\nResourceExhaustedError:\nOut of memory error on GPU 0. "
     "Cannot allocate 56.000000MB memory on GPU 0, 7.500000GB memory has been allocated and available memory is only "
     "0.000000B.", "paddle", "gpu memory", 56 * MIB),
    ("Out of memory error on GPU 1. Cannot allocate 3.125000GB memory on GPU 1, available memory is only 117.750000MB.",
     "paddle", "gpu memory", gib(3.125)),

    (f"running Conv node. Name:'c_nchwc' {_ARENA} 1073741824", "onnxruntime", "host memory", GIB),
    (f"running ReorderOutput node. Name:'r' {_ARENA} 1073741824", "onnxruntime", "host memory", GIB),
    (f"running Expand node. Name:'e' {_ARENA} 4611686018427387904", "onnxruntime", "not memory", 2**62),
    ("[ONNXRuntimeError] CUDA failure 2: out of memory ; GPU=0", "onnxruntime", "gpu memory", None),
    ("CUDA out of memory. Tried to allocate more than 1EB memory.", "pytorch", "not memory", 2**60),

    ("RuntimeError: CUDA driver error: out of memory", None, "gpu memory", None),
    ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", None, "gpu memory", None),
    ("CUDA error in ctx->alloc(n), kernels.cu line 90: out of memory", None, "gpu memory", None),
    ("RuntimeError: mkl_malloc: failed to allocate memory", None, "host memory", None),
    ("RuntimeError: cuBLAS failed with status CUBLAS_STATUS_ALLOC_FAILED", "ctranslate2", "gpu memory", None),
    ("RuntimeError: Triton Error [CUDA]: out of memory", None, "gpu memory", None),
    ("pycuda._driver.MemoryError: cuMemAlloc failed: out of memory", None, "gpu memory", None),
    ("MemoryError: std::bad_alloc: out_of_memory: CUDA error at: cudaErrorMemoryAllocation", None, "gpu memory", None),
    ("OutOfMemoryError: Out of memory allocating 1,073,741,824 bytes (allocated so far: 9,000,000,000 bytes).",
     None, "gpu memory", GIB),
    ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", None, "gpu memory", None),
    ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", None, "host memory", None),
    ("Caught RuntimeError in pin memory thread for device 0.\nCUDA error: out of memory", None, "host memory", None),
    ("Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before? Error 2: out of memory",
     None, "driver", None),
    ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/c10/cuda/CUDACachingAllocator.cpp":995',
     "pytorch", "gpu memory", None),
    ("UserWarning: Plan failed with an OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0",
     "pytorch", "warning", 2 * GIB),

    (f"Loss.cu:250: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.\n{_CUBLAS}",
     None, "not memory", None),
    (f"thread: [3,0,0] Assertion `idx_dim >= 0 && idx_dim < index_size` failed.\n{_CUBLAS}", None, "not memory", None),
    ("RuntimeError: CUDA error: an illegal memory access was encountered", None, "not memory", None),
    ("Could not load library libcudnn_cnn_train.so.8.\nRuntimeError: GET was unable to find an engine to execute this "
     "computation", None, "not memory", None),
    ("OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
     None, "not memory", None),
    ("ResourceExhaustedError: data/part-7.tfrecord; Too many open files", "tensorflow", "not memory", None),

    ("RuntimeError: DataLoader worker (pid 88) is killed by signal: Bus error.", None, "shared memory", None),
    ("unable to allocate shared memory(shm) for file </torch_9_1_0>: No space left on device (28)",
     None, "shared memory", None),
    ("unable to mmap 4096 bytes from file </torch_9_1_0>: Cannot allocate memory (12)", None, "shared memory", None),
    ("OSError: [Errno 28] No space left on device: '/dev/shm/psm_1'", None, "shared memory", None),
    ("OSError: [Errno 28] No space left on device: 'runs/last.pt'", None, "disk", None),
    ("OSError: [WinError 1455] The paging file is too small for this operation", None, "host memory", None),
]  # fmt: skip
