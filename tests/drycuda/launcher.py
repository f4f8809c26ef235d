"""Run a command against pretend GPUs: CUDA memory is counted, kernels do nothing."""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
NVIDIA = Path(sysconfig.get_paths()["purelib"], "nvidia")
RUNTIME_HEADERS, CUDNN_HEADER = NVIDIA / "cu13/include", NVIDIA / "cudnn/include/cudnn_graph.h"
# name, compute capability (major, minor), multiprocessors, total MiB, MiB kept by the driver
CARDS = {
    "t4": "drycuda T4,7,5,40,15360,448",
    "3060": "drycuda RTX 3060,8,6,28,12288,256",
    "4090": "drycuda RTX 4090,8,9,128,24564,480",
    "a100": "drycuda A100 80GB,8,0,108,81920,768",
    "h100": "drycuda H100,9,0,132,81559,480",
    "3070": "drycuda RTX 3070,8,6,46,8192,192",
    "1080ti": "drycuda GTX 1080 Ti,6,1,28,11264,128",
    "mig": "drycuda A100 80GB MIG 2g.20gb,8,0,28,19968,0",
    "tiny": "drycuda 2GB,8,6,16,2048,64",
}
HOST_DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
"""


def obstacle() -> str | None:
    """Why the double can't run here, if it can't."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "drycuda needs Linux on x86-64"
    if not shutil.which("g++"):
        return "drycuda needs g++"
    if not (RUNTIME_HEADERS.is_dir() and CUDNN_HEADER.is_file()):
        return "drycuda needs the Python of an environment that has a CUDA 13 build of torch"
    return None


def build() -> Path:
    """Compile against the headers that PyTorch's CUDA wheels install; reuse an earlier build."""
    sources = sorted(HERE.glob("*.cpp"))
    inputs = [*sources, HERE / "machine.h", RUNTIME_HEADERS / "driver_types.h", CUDNN_HEADER]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    old_nvml = int(os.environ.get("DRYCUDA_OLD_NVML", "0"))  # only another build can lack a symbol
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "drycuda")
    folder = cache / f"{digest}-{old_nvml}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(dir=cache))
    (work / "crt").mkdir()
    (work / "crt/host_defines.h").write_text(HOST_DEFINES)
    enums = re.findall(r"typedef enum\s*\w*\s*\{.*?\}\s*\w+", CUDNN_HEADER.read_text(), re.DOTALL)
    (work / "cudnn_enums.h").write_text(re.sub(r"CUDNN_DEPRECATED\w*", "", ";\n".join(enums)) + ";\n")
    major, minor, patch = map(int, version("nvidia-cudnn-cu13").split(".")[:3])
    flags = [f"-DDRYCUDA_CUDNN_VERSION={major * 10000 + minor * 100 + patch}", f"-DDRYCUDA_OLD_NVML={old_nvml}"]
    flags += ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{work}", f"-I{RUNTIME_HEADERS}"]
    subprocess.run(["g++", *flags, *sources, "-o", work / "libdrycuda.so", "-ldl"], check=True)
    for name in ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libcudnn.so.9"):
        (work / name).symlink_to("libdrycuda.so")
    try:
        work.rename(folder)
    except OSError:
        if not folder.is_dir():  # otherwise a parallel run finished the same build first
            raise
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", action="append", choices=CARDS, help="repeat for several (default: a100)")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    if reason := obstacle():
        sys.exit(reason)
    folder = build()
    ledger = os.memfd_create("drycuda", 0)  # lives as long as the command, which takes this process's place
    environment = {
        "DRYCUDA_LEDGER": f"/proc/{os.getpid()}/fd/{ledger}",
        **os.environ,
        "DRYCUDA_CARDS": ";".join(CARDS[card] for card in arguments.card or ["a100"]),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Triton's kernels need more of the driver than there is here
        "LD_PRELOAD": str(folder / "libdrycuda.so"),
        "LD_LIBRARY_PATH": f"{folder}{os.pathsep}{NVIDIA / 'cu13/lib'}",
    }
    os.execvpe(arguments.command[0], arguments.command, environment)


if __name__ == "__main__":
    main()
