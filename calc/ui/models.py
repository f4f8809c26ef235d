"""The models to choose from: uploads, the gallery, and a network typed as its layer widths."""

import secrets
from collections import Counter
from functools import lru_cache
from threading import Lock

import streamlit as st

from calc import graph
from calc.errors import Error
from calc.graph import Model
from calc.text import printable
from calc.ui import state
from calc.ui.controls import OF_ONE_MODEL

WIDTHS = "widths"
USUAL_WIDTHS = "784, 256, 10"
MOST_UPLOADS = 8

_UPLOAD = "upload-"
# The server's latest uploads, so that a reloaded page finds its own. Their keys can't be guessed, and aren't listed.
_recent: dict[str, Model] = {}
_lock = Lock()


def chosen(settings: state.Settings) -> str:
    return settings.get("model") or graph.gallery_names()[0]


def titles() -> dict[str, str]:
    """By key: this visitor's uploads, the newest first, then the rest."""
    uploaded, seen = {}, Counter[str]()
    for key, model in _own().items():
        seen[model.name] += 1
        uploaded[key] = f"{printable(model.name)} (upload{f' {seen[model.name]}' * (seen[model.name] > 1)})"
    gallery = dict(zip(graph.gallery_names(), graph.gallery(), strict=True))
    return dict(reversed(uploaded.items())) | gallery | {WIDTHS: "Type layer widths…"}


def find(key: str, settings: state.Settings) -> Model:
    if key == WIDTHS:
        return _mlp(settings.get(WIDTHS, USUAL_WIDTHS))
    if not key.startswith(_UPLOAD):
        return _example(key)
    model = _own().get(key) or _recent.get(key)
    if model is None:
        raise Error(
            "This link is about an uploaded file that is no longer here. Upload it again: the settings are kept."
        )
    return _own().get(key) or _keep(_own(), key, model)


def command_word(key: str, model: Model) -> str:
    """What the command line calls it."""
    if key == WIDTHS:
        return model.name.rpartition(" ")[2].replace("-", ",")
    return model.name if key.startswith(_UPLOAD) else key


def upload(name: str, content: bytes) -> None:
    """Load a file and choose it. Only its graph is kept, never its weights."""
    model, key = graph.load(content, name), _UPLOAD + secrets.token_hex(8)
    previous = chosen(state.settings())
    with _lock:
        _keep(_recent, key, model)
    _keep(_own(), key, model)
    if previous.startswith(_UPLOAD) and previous not in _own():  # the file that a link was waiting for
        state.update({"model": key})
    else:
        choose(key)


def choose(key: str) -> None:
    """Settings that name one model's layers, or say what its export hid, wait until it is chosen again."""
    waiting = st.session_state.setdefault("settings by model", {})
    waiting[chosen(state.settings())] = {name: state.settings().get(name, "") for name in OF_ONE_MODEL}
    state.update(waiting.pop(key, dict.fromkeys(OF_ONE_MODEL, "")) | {"model": key})


def _own() -> dict[str, Model]:
    uploads: dict[str, Model] = st.session_state.setdefault("uploads", {})
    return uploads


def _keep(uploads: dict[str, Model], key: str, model: Model) -> Model:
    uploads[key] = model
    if len(uploads) > MOST_UPLOADS:
        del uploads[next(iter(uploads))]
    return model


_example = lru_cache(16)(graph.example)
_mlp = lru_cache(4)(graph.mlp)
