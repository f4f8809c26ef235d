"""The models to choose from: uploads, the gallery, the Hub's, and a network typed as its layer widths."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from threading import Lock
from typing import NamedTuple
from urllib.parse import quote, unquote
from weakref import WeakValueDictionary
from zlib import crc32

import streamlit as st

from calc import graph
from calc.core.errors import Error
from calc.core.text import printable
from calc.network.model import Model
from calc.ui import state

WIDTHS = "widths"
USUAL_WIDTHS = "784, 256, 10"
MOST_UPLOADS = 8

_UPLOAD = "upload-"
_MOST_NAMED = 6  # each holds tens of megabytes of traces, so this sets the server's memory
_SECONDS_TO_RETRY = 10
_SAMPLED = 1 << 20  # bytes at each end of a file
_LONGEST_NAME = 80
# The server's latest uploads, so that a reloaded page finds its own. Their keys can't be guessed, and aren't listed.
_recent: dict[str, Model] = {}
_lock = Lock()
_in_use: WeakValueDictionary[str, Model] = WeakValueDictionary()


class _Traits(NamedTuple):
    """An upload's key ends in these, so that a link can name its file and know it again after a restart."""

    checksum: str
    name: str

    @classmethod
    def of(cls, key: str) -> "_Traits":
        checksum, name = [*key.split("-", 3), "", "", ""][2:4]
        return cls(checksum, unquote(name.replace("~", "%")))

    def __str__(self) -> str:
        """With only what a URL leaves as it is."""
        return f"{self.checksum}-{quote(self.name, safe='').replace('~', '%7E').replace('%', '~')}"


def chosen(settings: state.Settings) -> str:
    return settings.get("model") or graph.gallery_names()[0]


def titles() -> dict[str, str]:
    """By key: this visitor's uploads, the newest first, then the rest."""
    uploaded = {
        key: f"{printable(model.name)} (upload{f' {_number(key)}' * (_number(key) > 1)})"
        for key, model in _own().items()
    }
    gallery = dict(zip(graph.gallery_names(), graph.gallery(), strict=True))
    named = {key: key for key in st.session_state.get("hub ids", ())}
    return dict(reversed(uploaded.items())) | named | gallery | {WIDTHS: "Type layer widths…"}


def find(key: str, settings: state.Settings) -> Model:
    if key == WIDTHS:
        return _mlp(settings.get(WIDTHS, USUAL_WIDTHS))
    if graph.is_remote(key):
        return _from_hub(key)
    if not is_upload(key):
        return _named(key)
    model = _own().get(key) or _recent.get(key)
    if model is None:
        name = _Traits.of(key).name or "The uploaded file"
        raise Error(f"{name} is no longer on the server. Upload it again: the settings are kept.")
    return _own().get(key) or _keep(_own(), key, model)


def meant_by(typed: str) -> str:
    """The key of the model that a name means, or an Error. Part of an upload's name comes before the gallery's."""
    listed = titles()
    if typed in listed:
        return typed
    uploads = [key for key in listed if is_upload(key) and typed.casefold() in listed[key].casefold()]
    uploads = [key for key in uploads if typed.casefold() == _own()[key].name.casefold()][:1] or uploads
    if len(uploads) > 1:
        raise Error(f"{typed!r} could be {' or '.join(listed[key] for key in uploads)}.")
    if uploads:
        return uploads[0]
    try:
        name = find(typed, {}).name
    except Error as error:
        if graph.is_remote(typed):
            raise
        raise Error(re.sub(r"Choose from .*", "Choose from the list, or type a Hub id.", str(error))) from None
    return next((key for key in graph.gallery_names() if listed[key] == name), typed)


def is_upload(key: str) -> bool:
    return key.startswith(_UPLOAD)


def is_missing(key: str) -> bool:
    """Whether it is an upload that a link names, and that is no longer here."""
    return is_upload(key) and key not in _own() and key not in _recent


def title_of_missing(key: str) -> str:
    return f"{printable(_Traits.of(key).name)} (not here)".strip() if is_upload(key) else printable(key)


def same_file(key: str, among: Sequence[str]) -> str | None:
    """The upload with this one's content and name, or failing that with either."""
    checksum, name = _Traits.of(key)
    likeness = {each: (_Traits.of(each).checksum == checksum, _Traits.of(each).name == name) for each in among}
    return max((each for each in among if any(likeness[each])), key=likeness.__getitem__, default=None)


def command_words(chosen: Sequence[tuple[str, Model]]) -> tuple[str, ...]:
    """What the command line calls each, from its key. An upload that shares its name gets a folder to tell it by."""
    words = {key: _word(key, model) for key, model in chosen}
    shared = Counter(words.values())
    return tuple(
        f"upload-{_number(key)}/{words[key]}" if is_upload(key) and shared[words[key]] > 1 else words[key]
        for key, _ in chosen
    )


def upload(name: str, content: bytes) -> str:
    """Load a file, and return its key. Only its graph is kept, never its weights."""
    model, checksum = graph.load(content, name), crc32(content[:_SAMPLED] + content[-_SAMPLED:], len(content) % 2**32)
    key = f"{_UPLOAD}{secrets.token_hex(8)}-{_Traits(f'{checksum:x}', name[-_LONGEST_NAME:])}"
    with _lock:
        _keep(_recent, key, model)
    _keep(_own(), key, model)
    return key


def _from_hub(key: str) -> Model:
    """A refusal stands for a short while, since one run of the page asks for its model many times."""
    refusals: dict[str, tuple[float, str]] = st.session_state.setdefault("hub refusals", {})
    if key in refusals and time.monotonic() < refusals[key][0]:
        raise Error(refusals[key][1])
    try:
        model = _named(key)
    except Error as error:
        refusals[key] = time.monotonic() + _SECONDS_TO_RETRY, str(error)
        raise
    st.session_state.setdefault("hub ids", {})[key] = None
    return model


def _word(key: str, model: Model) -> str:
    if key == WIDTHS:
        return model.name.rpartition(" ")[2].replace("-", ",")
    return model.name if is_upload(key) else key


def _number(key: str) -> int:
    """Its place among this visitor's uploads of the same name."""
    uploads = _own()
    return [each for each, model in uploads.items() if model.name == uploads[key].name].index(key) + 1


def _own() -> dict[str, Model]:
    uploads: dict[str, Model] = st.session_state.setdefault("uploads", {})
    return uploads


def _keep(uploads: dict[str, Model], key: str, model: Model) -> Model:
    uploads[key] = model
    if len(uploads) > MOST_UPLOADS:
        del uploads[next(iter(uploads))]
    return model


@lru_cache(_MOST_NAMED)
def _named(name: str) -> Model:
    """One that has dropped out of this cache is found again while any run still uses it."""
    return _in_use.get(name) or _in_use.setdefault(name, graph.named(name))


_mlp = lru_cache(4)(graph.mlp)
