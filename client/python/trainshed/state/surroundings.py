"""What cells did to the environment, the import path and the working folder."""

import os
import sys
from typing import Any


class Surroundings:
    """Changes count from the time when this was made."""

    def __init__(self) -> None:
        self._environment = dict(os.environb)
        self._path = list(sys.path)
        self._folder = _working_folder()

    def changes(self) -> tuple[Any, ...]:
        now: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
        environment = dict(now.items() - self._environment.items())
        removed = self._environment.keys() - now.keys()
        path = [(index, entry) for index, entry in enumerate(sys.path) if entry not in self._path]
        folder = _working_folder()
        return environment, removed, path, None if folder == self._folder else folder, self._folder

    def provide(self, name: str, value: str) -> None:
        """Sets a variable that is no change of a cell's, and so does not travel."""
        os.environ[name] = value
        self._environment[os.fsencode(name)] = os.fsencode(value)

    def reset(self) -> None:
        os.environb.clear()
        os.environb.update(self._environment)
        sys.path[:] = self._path
        if self._folder:
            os.chdir(self._folder)

    def apply(self, changes: tuple[Any, ...]) -> None:
        environment, removed, path, folder, *first_folder = changes

        def here(there: str) -> str:
            # A job that goes on from another has its own copy of an uploaded folder.
            for old in filter(None, first_folder if self._folder else ()):
                if f"{there}/".startswith(f"{old}/"):
                    return f"{self._folder}{there.removeprefix(old)}"
            return there

        os.environb.update(environment)
        for name in removed:
            os.environb.pop(name, None)
        for index, entry in path:
            if (moved := here(entry) if isinstance(entry, str) else entry) not in sys.path:
                sys.path.insert(index, moved)
        if folder is not None and os.path.isdir(here(folder)):
            os.chdir(here(folder))


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
