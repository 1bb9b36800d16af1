"""The standard library's log handlers, which hold a lock and perhaps an open file."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainshed.state.reduction import Reduction, Rule, Sender, arriving, blank, with_state


def _handler(sender: Sender, handler: Any) -> Reduction:
    state = {name: member for name, member in vars(handler).items() if name != "lock"}
    if path := state.get("baseFilename"):
        # It opens its file again for the next record, and must not empty it then.
        state |= {"stream": None, "mode": "a", "delay": True}
        state.pop("_builtin_open", None)
        # A job on another machine has the notebook's folder under another name.
        if Path(path).is_relative_to(Path.cwd()):
            state["baseFilename"] = os.path.relpath(path)
    return with_state(blank, (type(handler),), state, _fill_handler)


def _fill_handler(handler: Any, state: dict[str, Any]) -> None:
    import logging

    logging.Handler.__init__(handler)
    vars(handler).update(state)
    if path := state.get("baseFilename"):
        handler.baseFilename, handler._builtin_open = os.path.abspath(path), open
        if not os.path.isdir(os.path.dirname(handler.baseFilename)):
            handler.baseFilename = os.devnull
            arriving.remarks.append(f"no longer writes to {path}, whose folder is not here")


def skip_to_ends(loggers: Iterable[Any]) -> None:
    """A job has added to their files, and they must not write over that."""
    for handler in (handler for logger in loggers for handler in logger.handlers):
        if hasattr(handler, "baseFilename") and handler.stream:
            with contextlib.suppress(OSError, ValueError):
                handler.stream.seek(0, os.SEEK_END)


RULES: dict[str, Rule] = {"logging.Handler": _handler}
