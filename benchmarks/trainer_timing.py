"""Times a training step in the built-in trainer and in its peers, each in a process of its own."""

import contextlib
import functools
import json
import math
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.trainer_goals import FLOAT32, GOALS, STEPS_PER_EXECUTION
from tests.e2e.harness import BIN, ROOT, dev

TITLES = {"torch": "PyTorch", "tensorflow": "Keras on TensorFlow", "jax": "Keras on JAX"}
OUR_EPOCHS = 8
TIMED_EPOCHS = 3
# A peer that is this many times slower than the fastest so far is timed only once.
OUT_OF_REACH = 1.5
# A peer is cut off when an epoch takes this many times as long as the fastest peer's.
HOPELESS = 5
# The first epoch has further time, to start and to compile. torch.compile needs minutes only
# until its cache is filled.
START_SECONDS, TORCH_COMPILE_SECONDS = 30, 900


@dataclass(frozen=True)
class Peer:
    framework: str
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " with ".join(filter(None, (TITLES[self.framework], " and ".join(self.options))))


@dataclass(frozen=True)
class Timing:
    """Of a step. Without seconds, the note says why there are none."""

    seconds: float = math.inf
    note: str = ""


def peers(name: str, *, quick: bool) -> list[Peer]:
    """Those that are often the fastest come first, so that the others can be cut short."""
    if quick:
        return [Peer("torch"), Peer("tensorflow")]
    found = [Peer("torch"), Peer("torch", ("torch.compile",)), Peer("tensorflow"), Peer("jax")]
    grouped = ("steps_per_execution",) if GOALS[name].steps >= STEPS_PER_EXECUTION else ()
    if grouped:
        found += [Peer("tensorflow", grouped), Peer("jax", grouped)]
    return [*found, Peer("tensorflow", (*grouped, "jit_compile"))]


@functools.cache
def _environment() -> dict[str, str]:
    compiler = Path(dev("exec", "build", "sh", "-c", "command -v x86_64-conda-linux-gnu-g++"))
    caches = compiler.parents[3] / "bench"  # It lies in CACHE/environments/NAME/bin.
    return os.environ | {
        # Every contender gets all the CPUs that the benchmark may use.
        "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
        "CXX": str(compiler),  # For torch.compile.
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "torch"),
        "JAX_COMPILATION_CACHE_DIR": str(caches / "jax"),
    }


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(
        words, cwd=ROOT, env=_environment(), capture_output=True, text=True, check=False
    )


def _peers_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "benchmarks.trainer_peers", *map(str, arguments)]


def save(folder: Path, name: str, policy: str) -> None:
    if (done := _run(*_peers_command("save", folder, name, policy))).returncode != 0:
        raise RuntimeError(f"cannot save {name}:\n{done.stderr}")
    os.sync()  # So that no contender shares the machine with the writing of those files.


def time_trainer(folder: Path, name: str, *, quick: bool) -> Timing:
    done = _run(
        BIN / "trainshed-trainer",
        folder / "model.keras",
        *("--x", folder / "x.npy", "--y", folder / "y.npy"),
        *("--epochs", 3 if quick else OUR_EPOCHS, "--batch-size", GOALS[name].workload.batch_size),
        *("--output", folder / "trained.keras", "--history", folder / "history.json"),
    )
    if done.returncode != 0:
        return Timing(note=f"failed with status {done.returncode}: {done.stderr.strip()}")
    report = json.loads((folder / "history.json").read_text())
    return Timing(statistics.median(report["epoch_seconds"][1:]) / report["steps"])


@contextlib.contextmanager
def _printed_lines(command: Sequence[str]) -> Iterator[queue.Queue[str]]:
    """An empty line marks the end. The command and its compilers are stopped on leaving."""
    lines: queue.Queue[str] = queue.Queue()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command,
            cwd=ROOT,
            env=_environment(),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            process_group=0,
        ) as process,
    ):

        def read() -> None:
            for line in process.stdout or ():
                lines.put(line)
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            lines.put("")

        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield lines
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            reader.join()
        # Leaving out a peer that is merely broken would flatter the trainer.
        if ended and ended.si_status != 0:
            errors.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{errors.read()}")


def time_epochs(command: Sequence[str], fastest: float, start: float, count: int) -> Timing:
    """The median of up to `count` epochs that a command prints, after a first one.

    `fastest` is the best epoch of the peers so far, and `start` the first epoch's further time.
    """
    epochs: list[float] = []
    with _printed_lines(command) as lines:
        while len(epochs) <= count:
            limit = HOPELESS * fastest + (0 if epochs else start)
            try:
                line = lines.get(timeout=limit if math.isfinite(limit) else None)
            except queue.Empty:
                what = "an epoch" if epochs else "starting and the first epoch"
                return Timing(note=f"cut off, since {what} took over {limit:.1f} s")
            if not line:
                return Timing(note="not allowed for this model")
            epochs.append(float(line))
            if len(epochs) > 1 and min(epochs[1:]) > OUT_OF_REACH * fastest:
                break
    return Timing(statistics.median(epochs[1:]))


def time_peers(
    folder: Path, name: str, policy: str, *, quick: bool, hopeless: Container[Peer] = ()
) -> Iterator[tuple[Peer, Timing]]:
    """`hopeless` has the peers that gave no time in float32, and are not tried again."""
    fastest = math.inf
    for peer in peers(name, quick=quick):
        if peer in hopeless:
            yield peer, Timing(note=f"not tried, since it gave no time in {FLOAT32}")
            continue
        command = _peers_command(peer.framework, folder, name, policy, *peer.options)
        start = TORCH_COMPILE_SECONDS if "torch.compile" in peer.options else START_SECONDS
        epoch = time_epochs(command, fastest, start, 1 if quick else TIMED_EPOCHS)
        fastest = min(fastest, epoch.seconds)
        yield peer, Timing(epoch.seconds / GOALS[name].steps, epoch.note)


def cpu_flags() -> set[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return set(next(line for line in lines if line.startswith("flags")).split())


def peak_rates() -> list[float]:
    """Operations a second in float32 and in bfloat16, or 0 where that is unknown."""
    dev("build", "multiply_add_peak")
    rates = subprocess.check_output(
        [ROOT / "build/release/bin/multiply_add_peak"], text=True
    ).split()
    # AMX's matrix units are faster than the vector units, and the program does not measure them.
    return [float(rates[0]), 0 if "amx_bf16" in cpu_flags() else float(rates[1])]
