"""Carries the state that libraries keep outside any variable: seeds, precision, log levels.

A library's settings are applied when it is imported, so that carrying them imports nothing.
"""

import functools
import os
import pickle
import sys
from collections.abc import Collection, Mapping

import cloudpickle

from trainshed.state import imports
from trainshed.state.errors import describe
from trainshed.state.library_settings import SETTINGS

# By name, a pickle of each.
Settings = dict[str, bytes]
# Why each is lost, by a name for the user.
Losses = dict[str, str]

_KERAS_BACKEND = "KERAS_BACKEND"
# Those whose library has not been imported yet.
_waiting: Settings = {}


def capture(*, only: Collection[str] = SETTINGS, mid_cell: bool = False) -> tuple[Settings, Losses]:
    """Calls into the libraries, so it is not for a forked child, where `random` is reseeded too."""
    settings, losses = {name: _waiting[name] for name in only if name in _waiting}, {}
    for name in only:
        setting = SETTINGS[name]
        if (module := sys.modules.get(setting.module)) and not (mid_cell and setting.scoped):
            try:
                settings[name] = cloudpickle.dumps(setting.get(module))
            except Exception as error:
                losses[_title(name)] = describe(error)
    if only is SETTINGS and (backend := getattr(sys.modules.get("keras"), "backend", None)):
        settings[_KERAS_BACKEND] = backend.backend().encode()
    return settings, losses


def variables_for(settings: Mapping[str, bytes]) -> dict[str, str]:
    """The environment variables that have to be set before anything is imported."""
    return {name: settings[name].decode() for name in settings.keys() & {_KERAS_BACKEND}}


def prepare(settings: Mapping[str, bytes]) -> None:
    """For before the variables arrive."""
    os.environ.update(variables_for(settings))
    apply(
        {name: each for name, each in settings.items() if name in SETTINGS and SETTINGS[name].early}
    )


def apply(settings: Mapping[str, bytes]) -> Losses:
    """For after the variables have arrived, since making them can draw random numbers."""
    losses: Losses = {}
    for name, setting in SETTINGS.items():
        if name not in settings:
            continue
        _waiting[name] = settings[name]
        if module := sys.modules.get(setting.module):
            losses |= _apply_one(name, module)
        else:
            imports.when_imported(setting.module, name, functools.partial(_apply_late, name))
    return losses


def _apply_one(name: str, module: object) -> Losses:
    try:
        SETTINGS[name].put(module, pickle.loads(_waiting.pop(name)))
    except Exception as error:
        return {_title(name): describe(error)}
    return {}


def _apply_late(name: str, module: object) -> None:
    for title, why in _apply_one(name, module).items():
        print(f"trainshed: Not restored: {title} ({why})", file=sys.stderr)


def _title(name: str) -> str:
    return name if " " in name else f"the settings of {name}"
