"""Files on the Hugging Face Hub: small ones through huggingface_hub's cache, large ones only by their start."""

import os
import re
import time
from collections.abc import Callable, Iterable
from multiprocessing import TimeoutError as PoolTimeout
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from calc.core.errors import Error

SECONDS_ALLOWED = 11  # for all the requests about one model

_NAME = r"\w[\w.-]*"
_ID = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_URL = re.compile(
    rf"(https?://)?(www\.)?(huggingface|hf)\.co/(?P<repo>({_NAME}/)??{_NAME})"
    r"(/(tree|blob|resolve|raw|commit)/(?P<revision>refs/\w+/\w+|[^/?#]+)(/(?P<path>[^?#]*))?)?/?([?#].*)?",
    re.ASCII,
)
_MODEL_FILES = re.compile(
    r"\.(onnx|ort|json|pt|pt2|pth|ckpt|bin|safetensors|gguf|pb|h5|keras|tflite|zip|gz)$", re.IGNORECASE
)
_OTHERWISE = "or give the model's config.json"
_AT_ONCE = 16

Answer = TypeVar("Answer")


class NotFetched(Error):
    """The Hub did not hand a file over."""


class Address(NamedTuple):
    repo: str
    revision: str | None = None
    path: str = ""  # of a file or a folder in it

    @classmethod
    def parse(cls, typed: str) -> "Address | None":
        """From `owner/name`, `owner/name@revision`, or the address of one of its pages."""
        if match := _URL.fullmatch(typed.strip()):
            revision = match["revision"] and unquote(match["revision"])
            path = unquote(match["path"] or "").strip("/")
            return None if ".." in f"{revision}/{path}" else cls(match["repo"], revision, path)
        match = _ID.fullmatch(typed.strip())
        is_id = match and ".." not in typed and not _MODEL_FILES.search(match["repo"])
        return cls(match["repo"], match["revision"]) if match and is_id else None

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}" if self.revision not in (None, "main") else self.repo


def is_on_the_hub(name: str) -> bool:
    """Anything that could be a local path is one."""
    return Address.parse(name) is not None and not os.path.lexists(name.partition("/")[0])


class Repository:
    """One folder of one revision. Its requests share a deadline, which starts as it is made."""

    def __init__(self, address: Address, folder: str = "") -> None:
        self.address, self._folder = address, folder
        self._deadline = time.monotonic() + SECONDS_ALLOWED

    def file(self, name: str) -> Path | None:
        """A small file, in the cache; None where the repository has none. Raises NotFetched."""
        try:
            return self._in_time(self._download, [name])[0]
        except TimeoutError:
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(self.address.repo, self._path(name), revision=self.address.revision)
            if cached is None:
                reason = f"got no answer from the Hub in {SECONDS_ALLOWED} s: try again later, {_OTHERWISE}"
                raise NotFetched(f"{self.address} {reason}.") from None
            return Path(cached) if isinstance(cached, str) else None

    def read_each(self, read: Callable[[Callable[[int], bytes]], Answer], names: Iterable[str]) -> list[Answer]:
        """`read` is handed a function that gives a file's first bytes. Raises OSError, as on a timeout."""
        return self._in_time(lambda name: read(lambda size: self._start(name, size)), names)

    def _in_time(self, ask: Callable[[str], Answer], names: Iterable[str]) -> list[Answer]:
        """The pool's threads are daemons, so one that hangs holds up neither the caller nor its exit."""
        with ThreadPool(_AT_ONCE) as pool:
            try:
                return pool.map_async(ask, names, chunksize=1).get(max(self._deadline - time.monotonic(), 0))
            except PoolTimeout:
                raise TimeoutError from None

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}" if self._folder else name

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download  # slow to import

        try:
            return Path(hf_hub_download(self.address.repo, self._path(name), revision=self.address.revision))
        except errors.GatedRepoError:
            reason = f"is gated: accept its terms on the Hub and run `hf auth login`, {_OTHERWISE}"
        except errors.RevisionNotFoundError:
            reason = "names no branch, tag or commit of that model: check the revision, or leave it out"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            reason = "is neither a file nor a model on the Hub: check the name, or run `hf auth login` if it is private"
        except errors.LocalEntryNotFoundError:
            reason = f"is not in the cache, and the Hub can't be reached: check the network, {_OTHERWISE}"
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            reason = f"was refused by the Hub with status {error.response.status_code}: try again later, {_OTHERWISE}"
        except OSError as error:
            reason = f"could not be fetched ({error.strerror or error}): check the Hub's cache folder, {_OTHERWISE}"
        raise NotFetched(f"{self.address} {reason}.")

    def _start(self, name: str, size: int) -> bytes:
        """No more is read, even from a server that ignores the range."""
        from http.client import HTTPException
        from urllib.request import Request, urlopen

        from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        repo, revision, path = self.address.repo, self.address.revision, self._path(name)
        if isinstance(cached := try_to_load_from_cache(repo, path, revision=revision), str):
            with Path(cached).open("rb") as file:
                return file.read(size)
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        request = Request(hf_hub_url(repo, path, revision=revision), headers={"Range": f"bytes=0-{size - 1}"})
        for header, value in build_hf_headers().items():
            request.add_unredirected_header(header, value)  # the token is not for the storage that it redirects to
        try:
            with urlopen(request, timeout=SECONDS_ALLOWED) as response:
                return bytes(response.read(size))
        except HTTPException as error:
            raise ConnectionError(error) from error
