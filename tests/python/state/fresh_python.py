"""Runs cells in a Python of their own, with snapshots as a kernel would take them."""

import os
import subprocess
import sys
from textwrap import dedent

from harness import ROOT, TIMEOUT

ENVIRONMENT = {"PYTHONPATH": str(ROOT / "client/python"), "TF_CPP_MIN_LOG_LEVEL": "2"}
_PRELUDE = """
import linecache, sys, types
from trainshed.state import Snapshots

ended = []
this_script = sys.modules["__main__"]
sys.modules["__main__"] = types.ModuleType("__main__")
namespace = vars(sys.modules["__main__"])
snapshots = Snapshots(sys.argv[1], namespace, lambda *how: ended.append(how), {patience})

def cell(source, label=None):
    name = f"cell-{{hash(source)}}"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    namespace.setdefault("_ih", []).append(source)
    exec(compile(source, name, "exec"), namespace)
    if label:
        snapshots.save(label, [source])
"""


def command(folder, script, patience=60):
    """`script` has `snapshots`, `namespace`, `ended`, and `cell(source, label to save under)`."""
    return [sys.executable, "-c", _PRELUDE.format(patience=patience) + dedent(script), str(folder)]


def run(folder, script, *, under=(), **options):
    done = subprocess.run(
        [*under, *command(folder, script, **options)],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
