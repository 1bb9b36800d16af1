"""Prepares a call of a function for a job."""

from __future__ import annotations

import contextlib
import inspect
import json
import linecache
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from trainshed import state
from trainshed.errors import InvalidOption
from trainshed.files.upload_plan import UploadPlan
from trainshed.launcher import ask_local_python
from trainshed.likeness import likeness_of, name_arguments
from trainshed.rpc.protocol import Message
from trainshed.runtime import call as runner
from trainshed.runtime.reach import is_library_path, is_users_module, reachable

_LONGEST_NAME = 50
_ASK_PLACES = """
import importlib.util, json, sys
def place(name):
    spec = importlib.util.find_spec(name)
    return spec and (spec.origin or next(iter(spec.submodule_search_locations), None))
print(json.dumps({name: place(name) for name in sys.argv[1:]}))
"""
# cloudpickle has one list of by-value modules for the whole process.
_by_value_lock = threading.Lock()


def _users_packages() -> dict[str, list[Path]]:
    """By top-level name, the files of the user's loaded modules. The package's own comes first."""
    packages: dict[str, list[Path]] = {}
    names = sorted(name for name in list(sys.modules) if not name.startswith("__"))
    for name in names:
        top = name.partition(".")[0]
        if (name == top or top in packages) and is_users_module(name):
            members = vars(sys.modules[name])
            place = members.get("__file__") or next(iter(members["__path__"]), top)
            packages.setdefault(top, []).append(Path(place).absolute())
    # Compiled code cannot travel by value.
    return {
        name: files
        for name, files in packages.items()
        if not any(file.suffix in (".so", ".pyd") for file in files)
    }


def _strays() -> list[str]:
    """Modules that were loaded from a file under a dotted name, with no real package above them."""
    return [
        name
        for name in list(sys.modules)
        if "." in name
        and not hasattr(getattr(sys.modules.get(name.partition(".")[0]), "__spec__", 0), "name")
        and is_users_module(name)
    ]


def _relative_to_here(path: Path) -> str | None:
    real, here = path.parent.resolve() / path.name, Path.cwd()
    return real.relative_to(here).as_posix() if real.is_relative_to(here) else None


def _is_uploaded(name: str, files: Iterable[Path], upload: UploadPlan) -> bool:
    """Whether the package is whole, and at the top of the upload."""
    paths = [_relative_to_here(file) or "" for file in files if not file.is_dir()]
    return all(p in upload.entries and p.split("/")[0].removesuffix(".py") == name for p in paths)


def _beyond_the_job(spec: Message, upload: UploadPlan | None, is_local: bool) -> list[str]:
    """The user's packages that the job could not import, or not from the same files."""
    packages = _users_packages()
    if upload:
        packages = {n: files for n, files in packages.items() if not _is_uploaded(n, files, upload)}
    if not packages or not is_local:
        return list(packages)
    # An uploaded job cannot import from here, nor from anywhere else by a relative path.
    folder = Path(os.fsdecode(spec.workdir) or os.sep)
    places = ask_local_python(
        spec, _ASK_PLACES, *packages, folder=folder if folder.is_dir() else None
    )
    return [
        name
        for name, files in packages.items()
        if not places[name] or (folder / places[name]).resolve() != files[0].resolve()
    ]


@contextlib.contextmanager
def _by_value(packages: Iterable[str]) -> Iterator[None]:
    with _by_value_lock, contextlib.ExitStack() as registered:
        for name in set(packages) - cloudpickle.list_registry_pickle_by_value():
            module = sys.modules.get(name)
            if isinstance(module, types.ModuleType) and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _import_path(upload: UploadPlan | None, is_local: bool) -> list[str]:
    """The user's folders on sys.path, as the job sees them, for imports inside the function."""
    folders = [Path(entry).absolute() for entry in sys.path if not is_library_path(str(entry))]
    seen_as = (
        (upload and _relative_to_here(folder)) or (str(folder) if is_local else None)
        for folder in folders
        if folder.is_dir()
    )
    return [entry for entry in seen_as if entry]


class Call:
    """One that is `of_sweep` is like any other of its function, whatever settings it is given."""

    RUNNER = runner.__name__

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        *,
        of_sweep: bool = False,
    ) -> None:
        self._of_sweep = of_sweep
        if not isinstance(args, tuple | list):
            raise InvalidOption(
                f"args is a {type(args).__name__}; write a tuple, such as args=(x,)"
            )
        self._function, self._args, self._kwargs = function, tuple(args), dict(kwargs or {})
        named = getattr(function, "func", function)
        self.name = str(getattr(named, "__name__", type(named).__name__))[:_LONGEST_NAME]
        self._check_arguments()
        self._reached = list(reachable(function, self._args, self._kwargs))

    def _check_arguments(self) -> None:
        """So that a slip is found now, and not after a wait in the queue."""
        try:
            signature = inspect.signature(self._function, follow_wrapped=False)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*self._args, **self._kwargs)
        except TypeError as error:
            raise TypeError(
                f"{self.name}() cannot be called with these arguments: {error}"
            ) from None

    def likeness(self) -> str:
        named = {} if self._of_sweep else name_arguments(self._function, self._args, self._kwargs)
        return likeness_of(self._reached, named)

    def pack(
        self, spec: Message, upload: UploadPlan | None, is_local: bool
    ) -> dict[str, memoryview]:
        """The job's inputs. The large ones are the arguments' own memory."""
        with _by_value(_beyond_the_job(spec, upload, is_local) + _strays()):
            packed = self._pack_or_name_the_fault()
        surroundings = {"import_path": _import_path(upload, is_local), "sources": self._sources()}
        # A Keras model can be rebuilt only on the backend that made it.
        backend = getattr(sys.modules.get("keras"), "backend", None)
        surroundings["environment"] = {"KERAS_BACKEND": backend.backend()} if backend else {}
        files = {f"{runner.CALL}/{name}": content for name, content in packed.files.items()}
        return files | {runner.SURROUNDINGS: memoryview(json.dumps(surroundings).encode())}

    def _pack_or_name_the_fault(self) -> state.Packed:
        try:
            # As one value, so that what the arguments share stays shared.
            return state.pack(
                (self._function, self._args, self._kwargs), f"the call of {self.name}"
            )
        except state.CannotTravel:
            parts = {self.name: self._function}
            parts |= {f"args[{index}]": value for index, value in enumerate(self._args)}
            parts |= {f"kwargs[{key!r}]": value for key, value in self._kwargs.items()}
            reasons: dict[str, str] = {}
            for name, part in parts.items():
                try:
                    state.pack(part, name)
                except state.CannotTravel as error:
                    reasons |= error.reasons
            if not reasons:
                raise
            raise state.CannotTravel(reasons) from None

    def _sources(self) -> dict[str, list[str]]:
        """For tracebacks on a server that lacks the files."""
        filenames = {
            value.__code__.co_filename
            for value in self._reached
            if type(value) is types.FunctionType and is_users_module(value.__module__)
        }
        return {
            name: linecache.getlines(name) for name in sorted(filenames) if os.path.isfile(name)
        }
