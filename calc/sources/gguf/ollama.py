"""Models that Ollama has pulled. Its store has a manifest for each name, which lists files by their digests."""

import json
import os
import re
from pathlib import Path

from calc.core.errors import Error
from calc.sources.gguf.loading import from_file
from calc.sources.gguf.model import Gguf, GgufModel, Projector
from calc.sources.transformers.checkpoint import Folder

_WORD = r"\w[\w.-]{0,79}"
_NAME = re.compile(rf"((?P<owner>{_WORD})/)?(?P<model>{_WORD})(:(?P<tag>{_WORD}))?", re.ASCII)
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where the installer for Linux keeps it


def is_tagged(name: str) -> bool:
    return bool((match := _NAME.fullmatch(name)) and match["tag"])


def manifest_of(name: str) -> Path | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen)] if chosen else [Path(os.path.expanduser("~/.ollama/models")), _SERVICE_STORE]  # noqa: PTH111 - it never raises
    place = Path("manifests/registry.ollama.ai", match["owner"] or "library", match["model"], match["tag"] or "latest")
    return next((store / place for store in stores if os.path.isfile(store / place)), None)  # noqa: PTH113 - likewise


def pulled(name: str) -> Gguf:
    """With its projector and its Modelfile's context, where it has them."""
    if not (manifest := manifest_of(name)):
        remedy = f"run `ollama pull {name}`, or give a GGUF's path or its Hub name, like Qwen/Qwen3-8B-GGUF:Q4_K_M"
        raise Error(f"{name} is not in this machine's Ollama store: {remedy}.")
    blobs = Folder(manifest.parents[4] / "blobs")

    def gguf(blob: str) -> Gguf:
        return blobs.read_each(lambda read: from_file(read, name), [blob])[0]

    try:
        layers = json.loads(manifest.read_bytes())["layers"]
        files = {each["mediaType"].rpartition(".")[2]: Path(each["digest"].replace(":", "-")).name for each in layers}
        model, projector = gguf(files["model"]), "projector" in files and gguf(files["projector"])
        context = json.loads((blobs.path / files["params"]).read_bytes()).get("num_ctx") if "params" in files else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise Error(f"Ollama's store has no GGUF for {name} that can be read. Run `ollama pull {name}`.") from None
    model.loops = model.loops[::-1]
    if isinstance(model, GgufModel):
        model.projector = projector.tensors if isinstance(projector, Projector) else ()
        model.ollama_context = context if isinstance(context, int) and context > 0 else None
    return model
