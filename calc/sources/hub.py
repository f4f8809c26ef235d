"""Files on the Hugging Face Hub: small ones through huggingface_hub's cache, large ones only by their start."""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from multiprocessing import TimeoutError as PoolTimeout
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from calc.core.errors import Error

SECONDS_ALLOWED = 11  # for all the requests about one model

_NAME = r"\w[\w.-]*"
_ID = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(@(?P<revision>\w[\w./-]*))?(:(?P<label>{_NAME}))?", re.ASCII)
_URL = re.compile(
    rf"(https?://)?(www\.)?(huggingface|hf)\.co/(?P<repo>({_NAME}/)??{_NAME})(:(?P<label>{_NAME}))?"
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
    label: str = ""  # of one of its GGUF files, such as Q4_K_M

    @classmethod
    def parse(cls, typed: str) -> "Address | None":
        """From `owner/name`, `owner/name@revision`, either with `:label`, or the address of one of its pages."""
        if match := _URL.fullmatch(typed.strip()):
            revision = match["revision"] and unquote(match["revision"])
            path = unquote(match["path"] or "").strip("/")
            return None if ".." in f"{revision}/{path}" else cls(match["repo"], revision, path, match["label"] or "")
        match = _ID.fullmatch(typed.strip())
        is_id = match and ".." not in typed and not _MODEL_FILES.search(match["repo"])
        return cls(match["repo"], match["revision"], label=match["label"] or "") if match and is_id else None

    @property
    def names_a_gguf(self) -> bool:
        return self.path.lower().endswith(".gguf")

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

    def read_each(self, read: Callable[[Callable[[int, int], bytes]], Answer], names: Iterable[str]) -> list[Answer]:
        """`read` is handed a function that gives a file's bytes by offset and size. Raises OSError, as on a timeout."""
        return self._in_time(lambda name: read(partial(self._piece, name)), names)

    def gguf_sizes(self) -> dict[str, int]:
        """The bytes of each GGUF file in the folder, by its path from there. Raises NotFetched."""
        try:
            files = self._in_time(self._listing, [self._folder])[0]
        except OSError as error:
            raise self.refusal("its list of files", error) from None
        return {path: size for path, size in files.items() if path.lower().endswith(".gguf")}

    def refusal(self, what: str, error: OSError) -> NotFetched:
        """For what `read_each` raises."""
        status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            remedy = "check the name, or run `hf auth login` if it is gated or private"
            return NotFetched(f"The Hub has no {self.address}, or does not show {what}: {remedy}.")
        remedy = "check the network, or give the file's path or its first megabytes"
        return NotFetched(f"{self.address} could not be fetched from the Hub within {SECONDS_ALLOWED} s: {remedy}.")

    def _listing(self, folder: str) -> dict[str, int]:
        """Out of the Hub's reach, what its cache holds."""
        from huggingface_hub import HfApi, errors, snapshot_download

        repo, revision = self.address.repo, self.address.revision
        try:
            tree = HfApi().list_repo_tree(repo, folder or None, recursive=True, revision=revision)
            return {each.path.removeprefix(self._path("")): each.size for each in tree if hasattr(each, "size")}
        except errors.HfHubHTTPError:
            raise
        except Exception as error:  # each release's HTTP library has errors of its own
            with suppress(OSError, ValueError):
                root = Path(snapshot_download(repo, revision=revision, local_files_only=True), folder)
                return {each.relative_to(root).as_posix(): each.stat().st_size for each in root.rglob("*.gguf")}
            raise ConnectionError(error) from error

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

    def _piece(self, name: str, offset: int, size: int) -> bytes:
        """Nothing beyond it is read, even from a server that ignores the range."""
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        repo, revision, path = self.address.repo, self.address.revision, self._path(name)
        if isinstance(cached := try_to_load_from_cache(repo, path, revision=revision), str):
            with Path(cached).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        span = f"bytes={offset}-{offset + size - 1}"
        request = Request(hf_hub_url(repo, path, revision=revision), headers={"Range": span})
        for header, value in build_hf_headers().items():
            request.add_unredirected_header(header, value)  # the token is not for the storage that it redirects to
        try:
            with urlopen(request, timeout=SECONDS_ALLOWED) as response:
                skipped = 0 if response.status == HTTPStatus.PARTIAL_CONTENT else offset
                return bytes(response.read(skipped + size)[skipped:])
        except HTTPError as error:
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file has ended
                return b""
            raise
        except HTTPException as error:
            raise ConnectionError(error) from error
