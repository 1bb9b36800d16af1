"""Carries what the notebook's code did to libraries, beyond the settings that are known by name.

What it wrote travels by value. A setter whose writes cannot be found is listed as lost, unless it
is one of the few that are known to be safe to call again.
"""

import contextlib
import importlib
import sys
from typing import Any

from trainshed.state import outside
from trainshed.state.effects import Effects, Place, value_at
from trainshed.state.outside import Outside, Step
from trainshed.state.reduction import Namespace

# Options that a job has its own value of, so they travel only if the notebook has set them.
_READERS = {"torch.set_num_threads": "get_num_threads", "cv2.setNumThreads": "getNumThreads"}
# By package and function: the module that the call prepares. None writes or sends anything.
_REPEATABLE: dict[tuple[str, Step], str] = {("tqdm", "pandas"): "pandas", ("time", "tzset"): "time"}
_KEPT_INSIDE = "it is kept inside that library; if the call ran, make it again"

_effects = Effects()


def note_source(source: str, namespace: Namespace) -> None:
    """Call it once the code has run, when its names are bound. It may be called again."""
    _effects.read(source, namespace)


def capture() -> tuple[dict[str, Outside], dict[str, str]]:
    """Also returns why each thing that is not among them is lost."""
    found, losses = {}, {}
    for places, put in ((_effects.assigned, _assign), (_effects.changed_in_place, _refill)):
        for place in sorted(places, key=repr):
            with contextlib.suppress(Exception):
                found[outside.title_of(*place)] = Outside(place[0], put, (place, _read(place)))
    for place, keywords in sorted(_effects.called.items(), key=repr):
        title, package = outside.title_of(*place), place[0].partition(".")[0]
        prepared = _REPEATABLE.get((package, place[1][-1]))
        if title in _READERS:
            value = getattr(sys.modules[package], _READERS[title])()
            found[f"{title}()"] = Outside(package, _call, (place, (value,), {}))
        elif prepared and keywords is not None:
            found[f"{title}()"] = Outside(prepared, _call, (place, (), keywords))
        else:
            losses[f"what {title}() did"] = _KEPT_INSIDE
    return found, losses


def _read(place: Place) -> object:
    module, (*steps, last) = place
    holder = value_at((module, tuple(steps)))
    if issubclass(type(holder), type) and last in vars(holder):
        return vars(holder)[last]  # As it was assigned, and not bound.
    return outside.follow(holder, [last])


def _assign(root: object, place: Place, value: object) -> None:
    _effects.assigned.add(place)
    outside.assign(root, place[1], value)


def _refill(root: object, place: Place, value: Any) -> None:
    _effects.changed_in_place.add(place)
    if (container := value_at(place)) is value:
        return
    outside.refill(container, value)
    # A variable that was the library's container, as after `from ... import`, is so again.
    variables = vars(sys.modules["__main__"])
    variables.update({name: container for name, each in variables.items() if each is value})


def _call(_: object, place: Place, args: tuple[object, ...], keywords: dict[str, object]) -> None:
    _effects.called[place] = None if args else keywords
    outside.follow(importlib.import_module(place[0]), place[1])(*args, **keywords)
