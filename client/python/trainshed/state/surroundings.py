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
        moved_to = None if folder == self._folder else folder
        dropped = [entry for entry in self._path if entry not in sys.path]
        return environment, removed, path, moved_to, self._folder, dropped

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
        # Snapshots of format 1 lack the last two.
        environment, removed, path, folder, first_folder, dropped = (*changes, None, ())[:6]

        def here(there: str) -> str:
            # A job that goes on from another has its own copy of an uploaded folder.
            if first_folder and self._folder and f"{there}/".startswith(f"{first_folder}/"):
                return f"{self._folder}{there.removeprefix(first_folder)}"
            return there

        os.environb.update(environment)
        for name in removed:
            os.environb.pop(name, None)
        sys.path[:] = [entry for entry in sys.path if entry not in dropped]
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
