"""Gathers all the state of a notebook that is in no variable, and is not a library's setting."""

import sys
from typing import Any

from trainshed.runtime.reach import is_users_module
from trainshed.state import library_settings, library_state, own_modules
from trainshed.state.inventory import Inventory
from trainshed.state.outside import Outside, is_outside
from trainshed.state.reduction import Namespace


class Environs:
    """For one namespace. It reads the cells' source from IPython's `In`, if that is there."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._cells_read = 0
        own_modules.watch()

    def skip_history(self) -> None:
        """For when the cells so far have run in another process."""
        self._cells_read = len(self._namespace.get("_ih", ()))

    def capture(self, *, mid_cell: bool = False) -> tuple[dict[str, Outside], dict[str, str]]:
        """Returns the state by name, and why each thing that is not among it is lost."""
        cells = self._namespace.get("_ih", ())
        for source in cells[self._cells_read :]:
            library_state.note_source(source, self._namespace)
        self._cells_read = max(0, len(cells) - mid_cell)
        found, losses = library_state.capture()
        return own_modules.capture() | found | _loggers() | _magics(), losses


def _loggers() -> dict[str, Outside]:
    found = {}
    for name, logger in library_settings.loggers().items():
        package = library_settings.package_of_logger(name)
        is_own = package == "logging" or is_users_module(package)
        # A library adds its own when it is imported, and may keep hold of them.
        handlers = [each for each in logger.handlers if is_own or _is_users(each)]
        filters = [each for each in logger.filters if is_own or _is_users(each)]
        if handlers or filters or (is_own and name in _had_handlers):
            _had_handlers.add(name)
            title = f"the logger {name!r}" if name else "the root logger"
            found[title] = Outside(package, _equip_logger, (name, handlers, filters, is_own))
    return found


# So that taking a logger's last handler away is a change too.
_had_handlers: set[str] = set()


def _is_users(part: object) -> bool:
    return hasattr(part, "baseFilename") or is_users_module(getattr(part, "__module__", None))


def _equip_logger(_: object, name: str, handlers: list[Any], filters: list[Any], own: bool) -> None:
    import logging

    logger: Any = logging.getLogger(name)
    for present, arrived in ((logger.handlers, handlers), (logger.filters, filters)):
        present[:] = [each for each in present if not own and not _is_users(each)] + arrived


def _magics() -> dict[str, Outside]:
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    found = {}
    for kind, prefix in (("line", "%"), ("cell", "%%")) if shell else ():
        for name, magic in list(shell.magics_manager.magics[kind].items()):
            # IPython's decorators leave the function's own module there.
            if getattr(magic, "__module__", None) == "__main__":
                found[prefix + name] = Outside("IPython", _register_magic, (kind, name, magic))
    return found


def _register_magic(ipython: Any, kind: str, name: str, magic: object) -> None:
    ipython.get_ipython().magics_manager.magics[kind][name] = magic


def split_faults(inventory: Inventory) -> tuple[list[str], dict[str, str]]:
    """Returns all names but those of outside state that cannot travel, and why it cannot."""
    names, faults = [], {}
    for name, scan in inventory.scans.items():
        state = scan.value
        if not (is_outside(state) and scan.fault):
            names.append(name)
            continue
        left = [each for each, _ in scan.pickler.left_behind.values()]
        nothing_goes = scan.broken or any(each is state.args[-1] for each in left)
        if state.as_imported or (nothing_goes and state.perhaps_imported):
            continue
        if state.goes_in_part and not nothing_goes:
            names.append(name)
        else:
            faults[name] = scan.fault.replace("it holds", "it is" if nothing_goes else "it holds")
    return names, faults


def without_imports(inventory: Inventory, groups: list[list[str]]) -> list[list[str]]:
    """Drops the groups that hold nothing but what an import would make again."""
    values = {name: scan.value for name, scan in inventory.scans.items()}
    made = {name for name, value in values.items() if is_outside(value) and value.as_imported}
    return [group for group in groups if not made.issuperset(group)]
