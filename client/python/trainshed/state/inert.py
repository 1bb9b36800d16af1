"""Tells which cells cannot have reached a GPU, so that the last copies of it still hold.

A tensor's own count of changes is no guide: fused optimizers and BatchNorm do not raise it.
"""

import ast
import sys
import threading
import types
from collections.abc import Collection

from trainshed.state.functions import uses_of
from trainshed.state.inventory import Inventory, Scan, variables_of
from trainshed.state.reduction import Namespace
from trainshed.state.trip import Trip

_HARMLESS = frozenset(
    {"numpy", "pandas", "scipy", "sklearn", "matplotlib", "mpl_toolkits", "seaborn", "PIL", "tqdm"}
    | {"cloudpickle", "__main__", *sys.stdlib_module_names}
) - {"ctypes", "gc", "importlib", "inspect", "pickle", "runpy", "atexit", "signal", "asyncio"}
# By these, code reaches objects that it does not name.
_WAYS_OUT = frozenset(
    {"eval", "exec", "globals", "locals", "vars", "get_ipython", "__import__", "__main__"}
    | {"modules", "_getframe", "__globals__", "last_traceback", "last_value", "last_exc"}
    | {"Out", "_oh"}
)
_IDLE_THREADS = ("ipykernel", "IPython", "tqdm", "trainshed")


def inert_names(inventory: Inventory) -> list[str]:
    """The variables through which no framework can be reached."""
    scans = inventory.scans
    inert = {name for name, scan in scans.items() if _holds_no_framework(scan)}
    while reaching := {
        name
        for name in inert
        if not all(_is_inert(code, scans.keys() - inert) for code in scans[name].pickler.codes)
    }:
        inert -= reaching
    return sorted(inert)


def inert_names_in(source: str, namespace: Namespace, trip: Trip) -> set[str]:
    """The variables that a cell can reach, if all of them are inert. It looks at no others."""
    variables = variables_of(namespace)
    names: set[str] = set()
    codes = [_compile(source)]
    while all(_is_inert(code, ()) for code in codes):
        used = {name for code in codes for name in uses_of(code).globals} - names
        if not (values := {name: variables[name] for name in used & variables.keys()}):
            return names
        scans = Inventory(values, namespace, trip).scans.values()
        if not all(map(_holds_no_framework, scans)):
            break
        names |= values.keys()
        codes = [code for scan in scans for code in scan.pickler.codes]
    return set()


def _holds_no_framework(scan: Scan) -> bool:
    return not scan.fault and all(map(_is_harmless, scan.pickler.origins))


def _compile(source: str) -> types.CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: types.CodeType = compile(source, "", "exec", flags, dont_inherit=True)
    return code


def _is_harmless(module: str) -> bool:
    return module.partition(".")[0] in _HARMLESS or module.startswith("trainshed.state.")


def _is_inert(code: types.CodeType, other_names: Collection[str]) -> bool:
    uses = uses_of(code)
    return (
        uses.globals.isdisjoint(other_names)
        # IPython's names for earlier values.
        and not any(
            name.startswith("_") and name.strip("_0123456789") == "" for name in uses.globals
        )
        and uses.words.isdisjoint(_WAYS_OUT)
        and all(map(_is_harmless, uses.imports))
    )


def is_inert_cell(source: str, other_names: Collection[str]) -> bool:
    """`other_names` are all those that were bound before the cell, and were not inert."""
    try:
        code = _compile(source)
    except (SyntaxError, ValueError):
        return False
    return _is_inert(code, other_names)


def threads_may_work() -> bool:
    """Whether any thread is alive that is not the kernel's own."""

    def is_idle(thread: threading.Thread) -> bool:
        # A library's own thread, such as PyTorch's for `backward`, works only when it is asked to.
        if type(thread).__name__ == "_DummyThread":
            return True
        owner = getattr(thread, "_target", None) or thread
        return str(getattr(owner, "__module__", "")).startswith(_IDLE_THREADS)

    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    return not all(map(is_idle, others))
