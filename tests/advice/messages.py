"""Out-of-memory messages in each framework's format, with figures made up for the tests."""

from calc.core.units import GIB, KIB, MIB


def gib(amount):
    return round(amount * GIB)


EARLY = (
    "RuntimeError: CUDA out of memory. Tried to allocate 392.00 MiB (GPU 0; 10.76 GiB total capacity; "
    "9.61 GiB already allocated; 211.50 MiB free; 768.00 KiB cached)"
)
MIDDLE = (
    "RuntimeError: CUDA out of memory. Tried to allocate 1.50 GiB (GPU 1; 15.78 GiB total capacity; 9.12 GiB already "
    "allocated; 0 bytes free; 14.60 GiB reserved in total by PyTorch) If reserved memory is >> allocated memory try "
    "setting max_split_size_mb to avoid fragmentation."
)
CURRENT = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 768.00 MiB. GPU 0 has a total capacity of 79.15 GiB "
    "of which 310.00 MiB is free. Including non-PyTorch memory, this process has 78.83 GiB memory in use. Of the "
    "allocated memory 77.90 GiB is allocated by PyTorch, with 64.00 MiB allocated in private pools (e.g., CUDA "
    "Graphs), and 420.25 MiB is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try "
    "setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
)
SHARED = (
    "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 96.00 MiB. GPU 0 has a total capacty of "
    "23.65 GiB of which 41.00 MiB is free. Process 41877 has 17.20 GiB memory in use. Process 52003 has 6.38 GiB "
    "memory in use. Of the allocated memory 5.81 GiB is allocated by PyTorch, and 110.00 MiB is reserved by PyTorch "
    "but unallocated."
)
CAPPED = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of "
    "39.39 GiB of which 31.10 GiB is free. This process has 8.28 GiB memory in use. 8.00 GiB allowed; Of the "
    "allocated memory 7.70 GiB is allocated by PyTorch, and 80.00 MiB is reserved by PyTorch but unallocated."
)
ASYNC = """torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 6.90 GiB
Requested               : 640.00 MiB
Device limit            : 7.78 GiB
Free (according to CUDA): 18.00 MiB
PyTorch limit (set by user-supplied memory fraction)
                        : 17179869184.00 GiB"""
TENSORFLOW = (
    "ResourceExhaustedError: OOM when allocating tensor with shape[48,256,120,160] and type half on "
    "/job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"
)
TENSORFLOW_LOG = (
    "W bfc_allocator.cc:479] Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.75GiB (rounded to"
)
TENSORFLOW_WARNING = (
    "W bfc_allocator.cc:290] Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.10GiB with freed_by_count=0. "
    "The caller indicates that this is not a failure"
)
JAX = "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4831838208 bytes."
ONNXRUNTIME = (
    "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Non-zero status code returned while running Conv node. "
    "Name:'/neck/up.2/Conv' Status Message: bfc_arena.cc:376 Failed to allocate memory for requested buffer of "
    "size 1887436800"
)
ONNXRUNTIME_CAPPED = (
    "Non-zero status code returned while running MatMul node. Name:'scores' Status Message: Available memory of "
    "52428800 is smaller than requested bytes of 402653184"
)
HOST = (
    "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory: you tried "
    "to allocate 76800000000 bytes. Error code 12 (Cannot allocate memory)"
)

# message: (cause, figures)
EXPECTED = {
    EARLY: (
        "too large",
        {"requested": 392 * MIB, "capacity": gib(10.76), "allocated": gib(9.61), "idle": 768 * KIB,
         "free": round(211.5 * MIB)},
    ),
    MIDDLE: (
        "fragmentation",
        {"requested": gib(1.5), "capacity": gib(15.78), "allocated": gib(9.12), "idle": gib(14.6) - gib(9.12),
         "free": 0},
    ),
    CURRENT: ("too large", {"requested": 768 * MIB, "allocated": gib(77.9), "private_pools": 64 * MIB}),
    SHARED: ("another process", {"capacity": gib(23.65), "others": gib(23.65) - 41 * MIB - gib(6.38)}),
    CAPPED: ("capped", {"allowed": 8 * GIB, "free": gib(31.1)}),
    ASYNC: ("too large", {"requested": 640 * MIB, "capacity": gib(7.78), "allocated": gib(6.9), "free": 18 * MIB}),
    TENSORFLOW: ("gpu memory", {"requested": 48 * 256 * 120 * 160 * 2}),
    TENSORFLOW_LOG: ("gpu memory", {"requested": gib(2.75)}),
    TENSORFLOW_WARNING: ("warning", {"requested": gib(1.1)}),
    JAX: ("gpu memory", {"requested": 4831838208}),
    ONNXRUNTIME: ("gpu memory", {"requested": 1887436800}),
    ONNXRUNTIME_CAPPED: ("capped", {"requested": 402653184, "room_under_cap": 52428800}),
    HOST: ("host memory", {"requested": 76800000000}),
}  # fmt: skip
