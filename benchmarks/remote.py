"""What working on a server costs: packages, a shell in a job, and an upload of many files."""

import os
import pty
import random
import select
import shlex
import statistics
import subprocess
import sys
import time
from typing import Any

from benchmarks.common import Result, fresh_server, milliseconds
from tests.e2e.harness import TIMEOUT, Shed

STARTS = 40
KEYSTROKES = 300
FILES = 3000
UPLOADS = 7
# Its terminal does not echo, so each key comes back from the program.
ECHO = ("sh", "-c", "stty raw -echo; printf '>'; exec cat")


def _time_start(shed: Shed, *flags: str) -> float:
    start = time.time()
    clock = ("python", "-c", "import time; print(time.time())")
    return float(shed.cli("run", "--python", sys.executable, *flags, "--", *clock).stdout) - start


def _cached_environment(shed: Shed) -> Result:
    package = ("--pip", "cowsay==6.1")
    _time_start(shed, *package)
    pairs = [(_time_start(shed), _time_start(shed, *package)) for _ in range(STARTS)]
    bare, cached = map(statistics.median, zip(*pairs, strict=True))
    return Result(
        "What a cached environment adds to a start",
        f"{milliseconds(cached - bare)}: {milliseconds(cached)} against {milliseconds(bare)}",
        "under 50 ms",
        cached - bare < 0.05,
    )


class _Echo:
    """A command on a terminal of its own, which must lead to ECHO."""

    def __init__(self, *command: str | os.PathLike[str], **options: Any) -> None:
        self._keyboard, inside = pty.openpty()
        self._process = subprocess.Popen(
            command, stdin=inside, stdout=inside, stderr=inside, start_new_session=True, **options
        )
        os.close(inside)
        self._await(b">")

    def _await(self, wanted: bytes) -> None:
        while select.select([self._keyboard], [], [], TIMEOUT)[0]:
            if os.read(self._keyboard, 1) == wanted:
                return
        raise TimeoutError(f"the terminal did not show {wanted!r}")

    def time_key(self) -> float:
        # People type with pauses, in which everything on the way goes to sleep.
        time.sleep(random.uniform(0.005, 0.02))
        start = time.perf_counter()
        os.write(self._keyboard, b"k")
        self._await(b"k")
        return time.perf_counter() - start

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._keyboard)


def _keystroke(shed: Shed) -> Result:
    job = shed.submit("--", "sleep", "infinity")
    shed.wait_for(job, lambda status: status["state"] == "running")
    echoes = [_Echo(*ECHO), _Echo(shed.program, "exec", "-it", job, "--", *ECHO, env=shed.env)]
    pairs = [[echo.time_key() for echo in echoes] for _ in range(KEYSTROKES)]
    for echo in echoes:
        echo.close()
    added = sorted(through - direct for direct, through in pairs)
    usual, slow = statistics.median(added), added[len(added) * 99 // 100]
    return Result(
        "What `exec` adds to a keystroke's echo",
        f"{milliseconds(usual)}; 99 of 100 within {milliseconds(slow)}",
        "under 10 ms",
        slow < 0.01,
    )


def _time_upload(shed: Shed, round_number: int) -> float:
    project = shed.workdir / f"project-{round_number}"
    for number in range(FILES):
        file = project / f"part-{number // 100}" / f"{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"file {number} of round {round_number}\n")
    os.sync()
    start = time.perf_counter()
    job = shed.submit("--upload", "--", "true", cwd=project)
    elapsed = time.perf_counter() - start
    shed.cli("wait", job)
    return elapsed


def _tiny_files(shed: Shed) -> Result:
    times = [_time_upload(shed, number) for number in range(UPLOADS)]
    return Result(
        f"An upload of {FILES:,} tiny files",
        f"{milliseconds(statistics.median(times))}, at worst {milliseconds(max(times))}",
        "under 1 s",
        max(times) < 1,
    )


def over_tls() -> list[Result]:
    # A server that is root would need a Unix account for its user.
    unprivileged = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    with fresh_server() as operator:
        operator.cli("server", "stop")
        start = [str(operator.program), "server", "start", "--listen=127.0.0.1:0", "--tls=on"]
        subprocess.run([*unprivileged, *start], env=operator.env, capture_output=True, check=True)
        added = operator.cli("user", "add", "ann").stdout.decode()
        ann = Shed(operator.workdir / "ann")
        ann.cli(*shlex.split(added)[1:])
        return [_cached_environment(ann), _keystroke(ann), _tiny_files(ann)]
