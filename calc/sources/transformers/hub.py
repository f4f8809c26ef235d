"""A model's config.json from the Hub, through huggingface_hub's cache and token. Nothing else is fetched."""

import os
import re
from pathlib import Path

from calc.core.errors import Error

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MODEL_FILES = re.compile(
    r"\.(onnx|ort|json|pt|pt2|pth|ckpt|bin|safetensors|gguf|pb|h5|keras|tflite|zip|gz)$", re.IGNORECASE
)
_OTHERWISE = "or give the model's config.json"


class NotFetched(Error):
    """The Hub did not hand the config over."""


def looks_like_id(name: str) -> bool:
    return bool(_ID.fullmatch(name)) and not _MODEL_FILES.search(name)


def is_hub_id(name: str) -> bool:
    """Anything that could be a local path is one."""
    return looks_like_id(name) and not os.path.lexists(name.partition("/")[0])


def fetch_config(model_id: str) -> Path:
    from huggingface_hub import errors, hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(model_id, "config.json"))
    except errors.GatedRepoError:
        reason = f"is gated: accept its terms on the Hub and run `hf auth login`, {_OTHERWISE}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "is neither a file nor a model on the Hub: check the name, or run `hf auth login` if it is private"
    except errors.LocalEntryNotFoundError:
        reason = f"is not in the cache, and the Hub can't be reached: check the network, {_OTHERWISE}"
    except errors.EntryNotFoundError:
        reason = "has no config.json: for an adapter or a GGUF file, give the model that it was made from"
    except errors.HfHubHTTPError as error:
        reason = f"was refused by the Hub with status {error.response.status_code}: try again later, {_OTHERWISE}"
    except OSError as error:
        reason = f"could not be fetched ({error.strerror or error}): check the Hub's cache folder, {_OTHERWISE}"
    raise NotFetched(f"{model_id} {reason}.")
