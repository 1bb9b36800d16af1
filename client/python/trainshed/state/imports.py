"""Calls back when a module has been imported, so that preparing for a library imports nothing."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence

from trainshed.runtime.reach import is_library_path

Callback = Callable[[types.ModuleType], None]


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        # By module, and then by a key that lets a later callback replace an earlier one.
        self.waiting: dict[str, dict[object, Callback]] = {}
        self.on_own_module: Callback | None = None

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.waiting and self.on_own_module is None:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            is_own = self.on_own_module is not None and not is_library_path(spec.loader.path)
            if is_own or name in self.waiting:
                self._follow(spec.loader, name, is_own)
        return spec

    def _follow(self, loader: importlib.machinery.SourceFileLoader, name: str, own: bool) -> None:
        execute = loader.exec_module

        def execute_and_tell(module: types.ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if own and self.on_own_module:
                self.on_own_module(module)
            for callback in self.waiting.pop(name, {}).values():
                # A module may have put another in its place.
                callback(sys.modules.get(name, module))

        # Each module has a loader of its own, whose class other code may ask for.
        vars(loader)["exec_module"] = execute_and_tell


_watcher = _Watcher()


def when_imported(name: str, key: object, callback: Callback) -> None:
    """At once, if it has been."""
    if module := sys.modules.get(name):
        callback(module)
    else:
        _watcher.waiting.setdefault(name, {})[key] = callback
        _watcher.install()


def watch_own_modules(callback: Callback) -> None:
    """For each import or reload, from now on, of a module that is not installed."""
    _watcher.on_own_module = callback
    _watcher.install()
