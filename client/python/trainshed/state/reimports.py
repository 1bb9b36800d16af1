"""Finds where a module of the user's, imported again, has made other values than the first time.

It may read the clock, the environment or a file, or draw random numbers.
"""

import contextlib
import sys
import types
from collections.abc import Collection

from trainshed.state import function_parts, outside, own_modules, small_values
from trainshed.state.own_modules import Import, Path

_EDITED = "has been edited, and now runs its new code"
_DIFFERS = "has another value, as its module has been imported again"


def without_values(imports: dict[str, Import]) -> dict[str, Import]:
    """For a job, whose own values may be the right ones: it has another folder or device."""
    return {
        name: each._replace(members={p: (digest, None) for p, (digest, _) in each.members.items()})
        for name, each in imports.items()
    }


def reconcile(earlier: dict[str, Import], arrived: Collection[str]) -> dict[str, list[str]]:
    """Puts the earlier values back where it can. Returns how each of the other things differs.

    `arrived` names the state that has travelled by itself.
    """
    imports = own_modules.as_imported()
    pairs = {name: (earlier[name], now) for name, now in imports.items() if name in earlier}
    edited = {name for name, (then, now) in pairs.items() if then.source != now.source}
    remarks = {f"the module {name}": [_EDITED] for name in sorted(edited)}
    for name in sorted(pairs.keys() - edited):
        then, now = pairs[name]
        # The new value may be the right one: it may come from the edit, or lead to this folder.
        may_go_back = not edited and then.file == now.file
        for path, (digest, parts) in then.members.items():
            title = outside.title_of(name, path)
            if now.members.get(path, (digest,))[0] == digest or title in arrived:
                continue
            if not (parts and may_go_back and _put_back(name, path, parts)):
                remarks[title] = [_DIFFERS]
    return remarks


def _put_back(module: str, path: Path, parts: list[bytes]) -> bool:
    root = sys.modules[module]
    with contextlib.suppress(Exception):
        is_part = function_parts.is_part(root, path)
        if not is_part and _is_a_default(outside.follow(root, path)):
            return False  # Such a function would go on with the new value.
        (function_parts.put if is_part else outside.update)(root, path, small_values.load(parts))
        return True
    return False


def _is_a_default(value: object) -> bool:
    members = [each for name in own_modules.names() for each in vars(sys.modules[name]).values()]
    members += [
        each for cls in members if issubclass(type(cls), type) for each in vars(cls).values()
    ]
    return any(
        default is value
        for each in members
        if type(each) is types.FunctionType
        for default in function_parts.defaults_of(each).values()
    )
