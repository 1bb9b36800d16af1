"""A spare kernel has the notebook's imports done, and takes over after a crash."""

import re
from pathlib import Path

import pytest

from harness import is_alive, wait_until
from kernel_driver import SEGFAULT

pytestmark = pytest.mark.release_only

# A library that notes how each process imported it. Its folder's name makes it count as installed.
LIBRARY = """
import os
MODE, VERSION = os.environ.get("MODE"), {version}
SPARE = open("/proc/self/comm").read().strip() == "trainshed-spare"
if SPARE:
    open("spare.tmp", "w").write(str(os.getpid())); os.rename("spare.tmp", "spare")
"""


@pytest.fixture
def library(shed):
    path = shed.workdir / "site-packages/vendor.py"
    path.parent.mkdir()
    path.write_text(LIBRARY.format(version=1))
    return path


def wait_for_spare(notebook):
    """Returns its PID once it has done its imports, and so waits."""
    note = notebook.shed.workdir / "spare"
    wait_until(note.exists)
    pid = int(note.read_text())
    note.unlink()
    wait_until(lambda: Path(f"/proc/{pid}/fd/1").resolve().name != "null")
    return pid


def start(open_notebook, library, *flags):
    notebook = open_notebook(*flags)
    notebook.ok(f"""
        import os, sys; sys.path.append({str(library.parent)!r}); os.environ["MODE"] = "fast"
        import torch, vendor
        kept = torch.ones(2)
    """)
    return notebook


def test_it_takes_over_with_the_diagnosis_the_variables_and_nothing_stale(open_notebook, library):
    notebook = start(open_notebook, library)
    notebook.ok("import subprocess; helper = subprocess.Popen(['sleep', 'inf']).pid")
    for number in (3, 5):
        spare = wait_for_spare(notebook)
        dead = notebook.run("print('bye')\n" * number + SEGFAULT)
        assert re.search(rf"SIGSEGV.*In\[{number}\], line {number + 1}.*native_crash", dead.error)
        assert dead.stdout == "bye\n" * number
        after = notebook.run("os.getpid(), vendor.SPARE, vendor.MODE, kept.tolist()")
        assert (after.value, after.stderr) == (f"({spare}, True, 'fast', [1.0, 1.0])", "")
    (attempt,) = notebook.shed.status("1")["attempts"]
    assert len(attempt["warnings"]) == 2
    assert not is_alive(int(notebook.run("helper").value))

    wait_for_spare(notebook)
    library.write_text(LIBRARY.format(version=22))
    notebook.run(SEGFAULT)
    assert (
        notebook.run("vendor.SPARE, vendor.VERSION, kept.sum().item()").value == "(False, 22, 2.0)"
    )


def test_a_death_that_is_no_plain_crash_still_ends_the_attempt(open_notebook, library):
    notebook = start(open_notebook, library)
    wait_for_spare(notebook)
    said = "os.write(2, b'terminate called after throwing an instance of std::bad_alloc\\n')"
    assert "[host_oom]" in notebook.run(f"{said}; os.abort()").error
    assert notebook.run("kept.tolist()").value == "[1.0, 1.0]"
    assert len(notebook.shed.status("1")["attempts"]) == 2


def test_it_goes_before_the_kernel_runs_out_of_memory(open_notebook, library):
    notebook = start(open_notebook, library, "--memory", "1G")
    spare = wait_for_spare(notebook)
    notebook.ok("""
        anonymous = int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) << 10
        len(b"x" * ((930 << 20) - anonymous))
    """)
    assert not is_alive(spare)
    assert len(notebook.shed.status("1")["attempts"]) == 1


def test_it_goes_when_another_job_waits(shed, open_notebook, library):
    shed.start("--host-memory", "4G")
    notebook = start(open_notebook, library, "--memory", "2G")
    spare = wait_for_spare(notebook)
    shed.submit("--memory", "3G", "true")
    wait_until(lambda: not is_alive(spare))
    assert notebook.run("kept.tolist()").value == "[1.0, 1.0]"
