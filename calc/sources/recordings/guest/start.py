"""Imported by every Python that the command starts, before the script's first line."""

import json
import os
from pathlib import Path
from types import ModuleType

from . import services
from .overlay import Overlay
from .patching import after_import

_ORDERS = json.loads(os.environ["VRAMPLAN_DRY_RUN"])
_OLDEST = (2, 5)

_overlay = Overlay(Path(_ORDERS["scratch"], "files"), _ORDERS["writable"])
_overlay.install()
services.switch_off(_overlay)
if not _ORDERS["confined"]:
    services.refuse_other_programs()


@after_import("torch")
def _pose_as_a_card(torch: ModuleType) -> None:
    if torch.__version__ < _OLDEST:
        raise SystemExit("A dry run needs PyTorch {}.{} or later, and this is {}.".format(*_OLDEST, torch.__version__))
    from . import card, kernels, pacing, tensors
    from .recorder import Recorder

    recorder = Recorder(_ORDERS["folder"])
    card.install(_ORDERS["card"], recorder)
    tensors.install(recorder, _overlay)
    kernels.install(recorder)
    pacing.Pacing(recorder, _ORDERS["pace"], Path(_ORDERS["scratch"], "runs")).install()
    recorder.install()
