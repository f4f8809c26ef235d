"""A flag for each field of Scenario, made from its declaration, for every command that takes a model."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

from calc.scenario import SETTINGS, Group, Setting
from calc.scenario.kinds import Shapes, Switch

Settings = Mapping[str, Any]  # the flags that were given, as typed, by field; and those of --for under "each"

_COMMON = {name for name, each in SETTINGS.items() if each.group is Group.JOB}  # first in --help


def with_scenario_flags(function: Callable[..., int]) -> Callable[..., int]:
    """Put the flags in place of a command's `settings` parameter."""
    flags = list(_parameters())

    @functools.wraps(function)
    def command(**given: Any) -> int:
        typed = {flag.name: given.pop(flag.name) for flag in flags}
        return function(**given, settings={name: value for name, value in typed.items() if value is not None})

    own = [each for each in inspect.signature(function).parameters.values() if each.name != "settings"]
    common = [flag for flag in flags if flag.name in _COMMON]
    common.sort(key=lambda flag: SETTINGS[flag.name].stage != "card")
    rest = [flag for flag in flags if flag.name not in _COMMON]
    parameters = [*common, *(each.replace(kind=each.KEYWORD_ONLY) for each in own), *rest]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _parameters() -> Iterator[inspect.Parameter]:
    for group in Group:
        yield from (_flag(each) for each in SETTINGS.values() if each.group is group)
    help = "A flag for the Nth model alone, like 2:image=48x320. Repeatable."
    yield _parameter("each", list[str], "--for", "N:FLAG=VALUE", help, "Several models")


def _flag(setting: Setting) -> inspect.Parameter:
    flag, help = f"--{setting.flag}", setting.help
    takes: Any = str  # Scenario reads it, so that every front end takes the same spellings
    if isinstance(setting.kind, Switch):
        takes = bool
        flag += f"/--no-{setting.flag}" if setting.default is None else ""
    elif isinstance(setting.kind, Shapes):
        takes = list[str]
        help += " Repeatable."
    elif setting.choices:
        help += f" Choices: {', '.join(setting.choices)}."
    if default := setting.unset or setting.default:
        help += f" Default: {default}."
    panel = None if setting.name in _COMMON else setting.group.value
    return _parameter(setting.name, takes, flag, setting.kind.metavar, help, panel)


def _parameter(name: str, takes: Any, flag: str, metavar: str, help: str, panel: str | None) -> inspect.Parameter:
    option = typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[takes | None, option]
    )
