"""Keep made-up figures and weights from leaving the run: to trackers, to the Hub, or through libraries written in C."""

import os
import sys
from pathlib import Path
from traceback import walk_stack
from types import ModuleType
from typing import Any

from .overlay import Overlay
from .patching import Function, after_import, patch

_OFF = {
    "WANDB_MODE": "disabled", "COMET_MODE": "DISABLED", "COMET_START_ONLINE": "0", "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug", "SWANLAB_MODE": "disabled", "DVCLIVE_TEST": "1", "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "false",
    "USE_HUB_KERNELS": "0",  # they need real CUDA, and transformers' own code takes no less memory
}  # fmt: skip
_UPLOADS = ("create_repo", "create_branch", "create_commit", "upload_file", "upload_folder", "upload_large_folder")
# Functions that open a path without Python's `open`: the module, the position and the name of the path, and its use.
_NATIVE = (
    ("cv2", "imwrite", 0, "filename", "w"), ("cv2", "imread", 0, "filename", "r"),
    ("sqlite3", "connect", 0, "database", "w"), ("sqlite3.dbapi2", "connect", 0, "database", "w"),
    ("safetensors.torch", "save_file", 1, "filename", "w"), ("safetensors.numpy", "save_file", 1, "filename", "w"),
    ("safetensors", "safe_open", 0, "filename", "r"), ("pyarrow", "memory_map", 0, "path", "r"),
    ("polars", "read_csv", 0, "source", "r"),
)  # fmt: skip


def switch_off(overlay: Overlay) -> None:
    os.environ.update(_OFF, MLFLOW_TRACKING_URI=f"sqlite:///{Path(os.environ['TMPDIR'], 'mlflow.db')}")
    for module, *function in _NATIVE:
        after_import(module)(lambda imported, function=function: _redirect(overlay, imported, *function))

    @after_import("wandb")
    def wandb(module: ModuleType) -> None:
        patch(module, "init")(lambda init, *given, **options: init(*given, **options | {"mode": "disabled"}))

    @after_import("mlflow.tracking._tracking_service.utils")
    def mlflow(module: ModuleType) -> None:
        patch(module, "set_tracking_uri")(lambda *_, **__: None)
        patch(module, "_resolve_tracking_uri")(lambda *_, **__: os.environ["MLFLOW_TRACKING_URI"])

    @after_import("huggingface_hub.hf_api")
    def hub(module: ModuleType) -> None:
        from unittest.mock import MagicMock  # slow to import

        for owner in (module, module.HfApi):
            patch(owner, *_UPLOADS)(lambda *_, **__: MagicMock())

    @after_import("h5py")
    def hdf5(module: ModuleType) -> None:
        @patch(module.File, "__init__")
        def open_file(original: Function, file: Any, name: Any, mode: str = "r", *rest: Any, **options: Any) -> None:
            if isinstance(name, str | os.PathLike):
                name = overlay.for_reading(name) if mode == "r" else overlay.for_writing(name, keep=mode != "w")
            original(file, name, mode, *rest, **options)


def refuse_other_programs() -> None:
    """Those that the script itself starts. Libraries only ask git or uname, and another Python has an overlay too."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("os.system", "subprocess.Popen") or os.fsdecode(arguments[0] or "") == sys.executable:
            return
        caller = next(each for each, _ in walk_stack(sys._getframe(1)) if "subprocess" not in each.f_code.co_filename)
        if not caller.f_code.co_filename.startswith((sys.prefix, sys.base_prefix)):
            raise SystemExit("The script starts a program, which could change your files. Leave that out of a dry run.")

    sys.addaudithook(audit)


def _redirect(overlay: Overlay, module: ModuleType, function: Any, position: Any, name: Any, use: Any) -> None:
    def moved(path: Any) -> Any:
        if not isinstance(path, str | os.PathLike) or str(path).startswith((":memory:", "file:")) or not str(path):
            return path
        return overlay.for_writing(path) if use == "w" else overlay.for_reading(path)

    @patch(module, function)
    def redirected(original: Function, *given: Any, **options: Any) -> Any:
        given = tuple(moved(each) if at == position else each for at, each in enumerate(given))
        return original(*given, **{key: moved(each) if key == name else each for key, each in options.items()})
