"""What is typed into a field is checked before it becomes a setting, so that a slip leaves the job as it was."""

from collections.abc import Callable
from functools import partial

from calc.core.errors import Error
from calc.runtimes.registry import at_sizes
from calc.scenario import Setting
from calc.scenario.kinds import Shapes
from calc.ui import controls, faults, models, state
from calc.ui.display import plain
from calc.ui.query import Draft


def save(setting: Setting, draft: Draft, text: str) -> None:
    shown = None if isinstance(setting.kind, Shapes) else draft.shown(setting.name)
    check = partial(_check, setting, draft)
    _save_if_sound(
        draft.prefix + setting.name,
        text.strip(),
        check,
        "" if setting is controls.CARD else setting.write(shown or None),
    )


def save_widths(text: str) -> None:
    _save_if_sound(models.WIDTHS, text.strip(), lambda widths: models.find(models.WIDTHS, {models.WIDTHS: widths}))


def _save_if_sound(name: str, text: str, check: Callable[[str], object], in_force: str = "") -> None:
    state.forgive()
    with faults.attempt():
        try:
            check(text)
        except Error as error:
            outcome = f"It is still {in_force}." if in_force else "Nothing was changed."
            state.refuse(name, text, plain(f"{error} {outcome}"))
    state.update({} if state.refusal(name) else {name: text})


def _check(setting: Setting, draft: Draft, text: str) -> None:
    value = controls.read(setting, text) if text else None
    if not (text or setting.unset or isinstance(setting.kind, Shapes) or draft.picks_its_own_sizes):
        raise Error(f"{setting.label} can't be empty.")
    if value == 0 and draft.reads_zero_as_unset(setting):
        raise Error(f"Under a server, {setting.name} is the longest request, and can't be 0.")
    if setting.stage == "sizes" and draft.model and _runs(draft):  # a job that doesn't run may take several changes
        changed = state.changed(state.settings(), {draft.prefix + setting.name: text})
        at_sizes(draft.model, Draft(changed, draft.key, beside=bool(draft.prefix)).scenario())


def _runs(draft: Draft) -> bool:
    with faults.attempt():
        return bool(draft.model and at_sizes(draft.model, draft.scenario()))
    return False
