"""Each model keeps its own settings as it is chosen, put beside another, or set aside.

The address holds those of the models in the job: the chosen one's under plain names, the others' under `key.name`.
Those of every model seen so far wait in the session, so that a link never names an upload that it isn't about.
"""

from collections.abc import Sequence
from typing import NamedTuple

import streamlit as st

from calc.core.errors import Error
from calc.runtimes.registry import at_sizes
from calc.ui import models, state
from calc.ui.controls import OF_A_MODEL_BESIDE, OF_ONE_MODEL, UNSET_AS
from calc.ui.display import plain
from calc.ui.faults import attempt
from calc.ui.query import BESIDE, Draft, drafts, keys_beside, own_draft, pinned
from calc.ui.state import Settings

_TASK = ("loop", "generate", "lora", "quantize")


class _Seen(NamedTuple):
    typed: Settings  # to come back to as the chosen model
    counted: Settings  # defaults included, since the chosen model and those beside it have different ones


def remember() -> None:
    """Call it on every run: Back and links change the model without passing through `choose`."""
    settings, seen = state.settings(), _seen()
    own, *others = drafts(settings)
    for draft in others:
        seen[draft.key] = _Seen(_typed(settings, draft), _counted(draft))
    typed = _typed(settings, own)
    if "model" in settings or others or any(typed.values()) or own.key in seen:  # not just what the page opened on
        seen[own.key] = _Seen(typed, _counted(own))


def choose(key: str) -> None:
    """One that is also loaded changes places with the chosen model, so that the process holds what it held."""
    settings, seen = state.settings(), _seen()
    previous, beside = models.chosen(settings), keys_beside(settings)
    changes = dict.fromkeys(OF_ONE_MODEL, "") | {"model": key}
    if (model := own_draft(state.changed(settings, changes)).model) and model.loops:
        changes["quantize"] = ""  # a GGUF has a mix of its own
    if key not in seen:
        changes |= _inherited(settings, changes)
    elif key in beside:
        changes |= seen[key].counted
        changes |= _loading([previous if each == key else each for each in beside])
    else:
        changes |= seen[key].typed
    state.update(changes)


def choose_by_name(typed: str) -> None:
    """A name that means no model changes nothing."""
    state.forgive()
    with attempt(), st.spinner("Reading the model…", show_time=True):
        try:
            choose(models.meant_by(typed.strip()))
        except Error as error:
            state.refuse("model", typed, plain(f"{error} Nothing was changed."))
            state.update({})


def load_beside(keys: Sequence[str]) -> None:
    """Only one model of a process can train, so one that joins a model in training is run."""
    changes, before = dict(_loading(keys)), drafts(state.settings())
    if any(draft.values["mode"] == "train" for draft in before if not draft.prefix or draft.key in keys):
        changes |= {f"{key}.mode": "" for key in keys if key not in keys_beside(state.settings())}
    state.update(changes)


def take_upload(key: str) -> None:
    """It goes where the link was waiting for it, and otherwise becomes the chosen model."""
    settings = state.settings()
    in_the_job, in_the_pinned = (_missing(each) for each in (settings, pinned(settings)))
    gone = models.same_file(key, [*in_the_job, *in_the_pinned]) or next(iter(in_the_job), None)
    if gone:
        renamed = {name.replace(gone, key): text.replace(gone, key) for name, text in settings.items()}
        state.update(dict.fromkeys(settings, "") | renamed)
    if not gone or not (in_the_job or settings.get("view") == "compare"):
        choose(key)


def _missing(settings: Settings) -> list[str]:
    return list(filter(models.is_missing, [models.chosen(settings), *keys_beside(settings)]))


def _loading(keys: Sequence[str]) -> Settings:
    """The changes that leave just these beside the chosen model, each as it was last counted."""
    before, seen = keys_beside(state.settings()), _seen()
    changes = {f"{key}.{each.name}": "" for key in before if key not in keys for each in OF_A_MODEL_BESIDE}
    for key in keys:
        if key not in before and key in seen:
            changes |= {f"{key}.{name}": text for name, text in seen[key].counted.items()}
    return changes | {BESIDE: " ".join(keys)}


def _typed(settings: Settings, draft: Draft) -> Settings:
    """A language model's mode is a part of its task."""
    typed = {name: settings.get(draft.prefix + name, "") for name in OF_ONE_MODEL}
    return typed | ({"mode": draft.values["mode"]} if "config" in draft.traits else {})


def _counted(draft: Draft) -> Settings:
    values = draft.values if "shapes" in draft.values else draft.values | {"batch": draft.shown("batch")}
    counted = {each.name: each.write(values.get(each.name)) for each in OF_A_MODEL_BESIDE}
    if "config" in draft.traits and values["mode"] == "train":  # as the chosen model, it would get Trainer
        counted["loop"] = counted["loop"] or UNSET_AS["loop"]
    return counted


def _inherited(settings: Settings, changes: Settings) -> Settings:
    """What means the same for a model that is new here, if it runs: the batch, and a language model's task."""
    fresh, inherited = state.changed(settings, changes), dict[str, str]()
    traits = own_draft(fresh).traits
    has_task = "config" in traits and "config" in own_draft(settings).traits
    for names in [_TASK] * has_task + [("batch",)] * ("batch" in traits):
        more = inherited | {name: settings.get(name, "") for name in names}
        draft = own_draft(state.changed(fresh, more))
        with attempt():
            assert draft.model
            at_sizes(draft.model, draft.scenario())
            inherited = more
    return inherited


def _seen() -> dict[str, _Seen]:
    seen: dict[str, _Seen] = st.session_state.setdefault("settings by model", {})
    return seen
