"""The job of a cell: takes in its variables, runs it, and writes out what it changed."""

import ast
import inspect
import io
import os
import shutil
import sys
import time
import tokenize
import traceback
import types
from pathlib import Path
from typing import Any

from trainshed import state
from trainshed.magic import events, screen, spare_job
from trainshed.magic.cell_keeper import CellKeeper
from trainshed.magic.changes import Changes
from trainshed.magic.notes import INPUT_FOLDER, OUTPUT_FOLDER, Reply, Request
from trainshed.magic.pulse import pulse
from trainshed.magic.reads import compile_part, reads_of_cell
from trainshed.state import Restored, functions, reimports, settings, warm
from trainshed.state.environs import Environs
from trainshed.state.errors import describe
from trainshed.state.outside import put_in_place
from trainshed.state.packing import Unpacked, unpack_parcels
from trainshed.state.parcel import load_each
from trainshed.state.reduction import Namespace
from trainshed.state.torch_rules import NO_GRAPH

_OUR_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WAIT_FOR_CANCEL = 30.0


def _evaluate(tree: ast.Module | ast.Expression, filename: str, namespace: Namespace) -> Any:
    code = compile_part(tree, filename)
    result = eval(code, namespace)
    if code.co_flags & inspect.CO_COROUTINE:
        import asyncio  # Slow to import, and seldom needed.

        return asyncio.run(result)
    return result


def _ends_with_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [t.string for t in tokens if t.string.strip() and t.type != tokenize.COMMENT]
    return words[-1:] == [";"]


def _run_cell(request: Request, namespace: Namespace) -> object:
    """Returns the value to show, or None."""
    tree = ast.parse(request.source, request.filename)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or _ends_with_semicolon(request.source):
        return _evaluate(tree, request.filename, namespace)
    _evaluate(ast.Module(tree.body[:-1], []), request.filename, namespace)
    return _evaluate(ast.Expression(last.value), request.filename, namespace)


def _take_in(inputs: Unpacked, namespace: Namespace, environs: Environs) -> Changes:
    request: Request = inputs.note
    sys.path[1:1] = [entry for entry in request.import_path if entry not in sys.path]
    functions.remember_source(request.filename, request.source)
    settings.prepare(request.settings)
    loaded = load_each(inputs.parcels, namespace)
    lost: dict[str, str] = {}
    for parcel, error in loaded.failed:
        # State outside variables goes with every cell, whether or not the cell has a use for it.
        if not any(name.isidentifier() for name in parcel.names):
            lost |= dict.fromkeys(parcel.names, f"it could not be loaded ({describe(error)})")
            continue
        names = ", ".join(f"`{name}`" for name in parcel.names)
        print(f"trainshed: the job could not load {names}", file=sys.stderr)
        raise error
    functions.import_all(request.submodules)
    arrived = list(namespace)
    lost |= put_in_place(namespace, arrived, imports_now=False)
    changed = loaded.remarks | reimports.reconcile(request.imports, {*arrived, *lost})
    changes = Changes(namespace, inputs, environs)
    lost |= settings.apply(request.settings)
    for line in Restored(lost=lost, changed=changed).differences(apart_from=NO_GRAPH):
        print(f"trainshed: in the job: {line}", file=sys.stderr)
    return changes


def _show_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        screen.show_figures(pyplot)


def _run(token: str, output: Path) -> None:
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")
    namespace = vars(main_module)
    writer = events.Writer(token, 1)
    with pulse():
        front_end = screen.start(writer, main_module)
    folder = Path(os.environ["TRAINSHED_INPUT_DIR"])
    spare_job.wait_for_cell(folder)
    with pulse():
        inputs = unpack_parcels(folder / INPUT_FOLDER)
        request: Request = inputs.note
        keeper = CellKeeper(namespace, request.source)
        changes = _take_in(inputs, namespace, keeper.environs)
        settings_before, _ = settings.capture()
    try:
        with keeper.keeping(changes):
            writer.send("began")
            value = _run_cell(request, namespace)
    finally:
        _show_figures()
    with pulse():
        # Not the others, which the notebook may have in another form, or may have changed since.
        libraries = dict(settings.capture()[0].items() - settings_before.items())
        state.write(_pack_reply(request, libraries, changes, value, front_end), output)
    keeper.discard()


def _pack_reply(
    request: Request,
    libraries: settings.Settings,
    changes: Changes,
    value: object,
    front_end: screen.Screen,
) -> state.Packed:
    inventory = changes.inventory(value)
    words = frozenset(reads_of_cell(request.source, request.filename).words)
    reply = Reply(libraries, functions.submodules(inventory.modules(inventory.scans), words), [])
    reply.libraries = warm.libraries()
    if value is not None:
        # The notebook shows the value itself, unless it has no way to get it.
        scan = next(scan for scan in inventory.scans.values() if scan.value is value)
        reply.value_bundle = front_end.bundle(value) if scan.fault else None
    return changes.pack(inventory, value, reply)


def _format(error: BaseException) -> str:
    """The traceback, without the frames that lead to the user's code."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and report.stack[0].filename.startswith(_OUR_CODE):
        del report.stack[0]
    return "".join(report.format())


def main() -> int:
    # It marks the events in the job's output.
    token = sys.argv.pop()
    output = Path(os.environ["TRAINSHED_OUTPUT_DIR"], OUTPUT_FOLDER).absolute()
    shutil.rmtree(output, ignore_errors=True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    failures = events.Writer(token, 2)
    try:
        _run(token, output)
    except BaseException as error:
        shutil.rmtree(output, ignore_errors=True)
        if isinstance(error, KeyboardInterrupt):
            # The notebook now cancels the job, which is how it should be seen to have ended.
            events.Writer(token, 1).send("interrupted")
            time.sleep(_WAIT_FOR_CANCEL)
        # The diagnosis reads the traceback from stderr. The notebook shows it as the cell's error.
        failures.send("traceback")
        print(_format(error), end="", file=sys.__stderr__, flush=True)
        failures.send("traceback ends")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
