"""Waiting for a loop's turn, which Python offers in one way from 3.12 and in another before."""

import os
import subprocess
import sys

import fresh_python
import pytest

from harness import dev

SCRIPT = """
import sys, tempfile, pathlib
from trainshed.state.moments import Moments
from trainshed.state.saver import Saver

namespace, seen = {"__name__": "__main__"}, []
namespace["seen"] = seen
saver = Saver(namespace, pathlib.Path(sys.argv[1]), print)
moments = Moments(saver, lambda what, _: seen.append((what, namespace["a"], namespace["b"])))
moments.begin_cell()
exec(compile('''a = b = 0
for turn in iter(lambda: len(seen), 2):
    for _ in range(1000):
        a += 1
    b += 1000
''', "cell", "exec"), namespace)
moments.end_cell()
consistent = [what for what, a, b in seen if a == b]
assert consistent == ["between two turns of the loop in line 2"] * 2, seen
assert sys.gettrace() is None
"""


@pytest.mark.parametrize("oldest", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_save_comes_between_two_turns_of_the_outer_loop(tmp_path, oldest):
    where = "import sys; print(sys.executable)"
    python = dev("exec", "oldest", "python", "-c", where).strip() if oldest else sys.executable
    environment = os.environ | fresh_python.ENVIRONMENT
    subprocess.run([python, "-c", SCRIPT, tmp_path], env=environment, check=True, timeout=60)
