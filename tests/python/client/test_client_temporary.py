"""What a killed writer leaves behind."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from harness import ROOT
from trainshed.files.folder import Folder
from trainshed.files.temporary import scratch_folder

# Forks writers that die just before or after their Nth call of a built-in function, which is where
# every system call is made.
KILLER = """
    import os, signal, sys
    from pathlib import Path
    from trainshed.files.folder import Folder
    from trainshed.files.temporary import scratch_folder
    import fcntl

    if sys.argv[2] == "named":
        del os.O_TMPFILE

    def write():
        if sys.argv[2] == "scratch":
            with scratch_folder() as scratch:
                (scratch / "large").write_bytes(b"data")
        else:
            folder.make_file("model", [(0, b"new "), (4, b"weights")], 11)
            folder.make_link("link", "model")

    def count_down(frame, event, function):
        global left
        module = type(getattr(function, "__self__", None)).__module__
        if event[0:2] == "c_" and {function.__module__, module} & {"posix", "fcntl", "_io"}:
            if not (left := left - 1):
                os.kill(os.getpid(), signal.SIGKILL)

    folder = Folder(Path(sys.argv[1]))
    for line in sys.stdin:
        if not os.fork():
            left = int(line)
            sys.setprofile(count_down)
            write()
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def kills(folder, kind):
    """Yields after each killed writer, until one is killed so late that it finishes."""
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(KILLER), folder, kind],
        env=os.environ | {"PYTHONPATH": str(ROOT / "client/python"), "TMPDIR": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as killer:
        for calls in count(1):
            print(calls, file=killer.stdin, flush=True)
            if (status := int(killer.stdout.readline())) == 0:
                assert calls > 10
                return
            assert status == -signal.SIGKILL
            yield


@pytest.mark.parametrize("kind", ["nameless", "named"])
def test_a_killed_writer_leaves_a_whole_file_and_nothing_that_the_next_does_not_clear(
    tmp_path, kind
):
    folder = Folder(tmp_path)
    folder.make_file("model", [(0, b"old")], 3)
    strays = set()
    for _ in kills(tmp_path, kind):
        assert (tmp_path / "model").read_bytes() in (b"old", b"new weights")
        strays |= set(os.listdir(tmp_path)) - {"model", "link"}
        folder.make_file("model", [(0, b"old")], 3)
        folder.make_link("link", "model")
        assert sorted(os.listdir(tmp_path)) == ["link", "model"]
    assert len(strays) == 2, "each path has one temporary name"


@pytest.mark.parametrize("nameless", [True, False])
def test_writers_of_one_path_do_not_mix(tmp_path, monkeypatch, nameless):
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE")

    def write(number):
        pieces = [(at, bytes([number]) * 10_000) for at in range(0, 100_000, 10_000)]
        path = Folder(tmp_path).make_file("model", pieces, 100_000)
        return len(content := path.read_bytes()), len(set(content))

    with ThreadPoolExecutor(4) as writers:
        assert set(writers.map(write, range(100))) == {(100_000, 1)}
    assert os.listdir(tmp_path) == ["model"]


def test_a_scratch_folder_outlives_its_killed_owner_only_until_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    left = 0
    with scratch_folder() as in_use:
        for _ in kills(tmp_path, "scratch"):
            left += len(list(tmp_path.glob("*/large")))
            with scratch_folder() as fresh:
                assert set(tmp_path.glob("trainshed-*")) == {in_use, fresh}
    assert left
    assert not list(tmp_path.glob("trainshed-*"))


def test_a_scratch_folder_that_cannot_be_locked_is_not_swept_while_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with contextlib.ExitStack() as held:
        with monkeypatch.context() as without_locks:
            without_locks.setitem(sys.modules, "fcntl", None)
            in_use = held.enter_context(scratch_folder())
        with scratch_folder():
            assert in_use.is_dir()
    assert list(tmp_path.iterdir()) == []
