"""Measures one queue, and prints its figures as JSON. Run in a network namespace of its own."""

import argparse
import contextlib
import fcntl
import json
import os
import random
import re
import shutil
import socket
import statistics
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.race import cpu_bound
from benchmarks.race.queues import QUEUES, Queue, Trainshed
from tests.e2e.harness import MIB, Descendants

# The job reads the clock itself, so the time that anyone takes to notice is not counted.
CLOCK = ("date", "+%s.%N")
RUNS = 25
SWEEP_RUNS = 2000
CLIENT_PAIRS = 3
IDLE_SECONDS = 10
LOG_MIB = 128
LOG_LINE = b"epoch 3, step 1200/5000 - loss: 0.4312 - accuracy: 0.8571 - learning rate: 0.001\n"
SYNC_CALLS = "fsync,fdatasync,syncfs,sync_file_range,msync"

Figures = dict[str, float]
Span = tuple[float, float]
Submit = Callable[[Sequence[str]], str]


class Lap:
    def __init__(self, queue: Queue, processes: Descendants, share: float) -> None:
        """`share` is how much of the usual repeats and sizes to use."""
        self._queue = queue
        self._processes = processes
        self._share = share
        self._chance = random.Random(0)

    def _scaled(self, count: int) -> int:
        return max(2, round(count * self._share))

    def repeats(self, count: int, seconds: float) -> Iterator[int]:
        """Fewer than `count`, but at least three, where they would take longer than `seconds`."""
        deadline = time.monotonic() + seconds
        for number in range(self._scaled(count)):
            if number < 3 or time.monotonic() < deadline:
                yield number

    def _pause(self) -> None:
        # It spans a period of pueue's polling loop, so that we are in step with none.
        time.sleep(self._chance.uniform(0.1, 0.4))

    def _clock_readings(self, job: str) -> list[float]:
        self._queue.wait(job)
        output = b"".join(self._queue.follow(job))
        return list(map(float, re.findall(rb"^\d+\.\d{9}$", output, re.MULTILINE)))

    def time_one_start(self, submit: Submit) -> Span:
        """When a job was submitted, and when it ran."""
        self._pause()
        submitted = time.time()
        job = submit(CLOCK)
        time.sleep(0.05)  # Asking after the job would compete with its start.
        [ran] = self._clock_readings(job)
        return submitted, ran

    def warm_up(self) -> None:
        for _ in range(2):
            self.time_one_start(self._queue.submit)

    def _median_start(self, submit: Submit, seconds: float) -> float:
        spans = [self.time_one_start(submit) for _ in self.repeats(RUNS, seconds)]
        return statistics.median(ran - submitted for submitted, ran in spans)

    def start(self) -> Figures:
        best = self._median_start(self._queue.submit, 15)
        by_cli = self._median_start(self._queue.submit_by_cli, 8) if self._queue.has_api else best
        return {"start": best, "start_by_cli": by_cli}

    def idle(self) -> Figures:
        time.sleep(2)
        pids = list(self._processes.alive())
        before, began = list(map(_cpu_seconds, pids)), time.monotonic()
        time.sleep(self._scaled(IDLE_SECONDS))
        used = sum(max(0, _cpu_seconds(pid) - was) for pid, was in zip(pids, before, strict=True))
        load = used / (time.monotonic() - began)
        sizes = list(map(_pss_bytes, self._processes.alive()))
        return {"idle_cpu": load, "idle_bytes": sum(sizes), "idle_processes": len(sizes)}

    def _drain_rate(self, submit: Submit) -> float:
        self._pause()
        began = time.time()
        jobs = [submit(CLOCK) for _ in self.repeats(self._queue.drained_jobs, 15)]
        # The last first, so that nothing is read while jobs are still to start.
        ran = [self._clock_readings(job)[0] for job in reversed(jobs)]
        return len(jobs) / (max(ran) - began)

    def drain(self) -> Figures:
        best = self._drain_rate(self._queue.submit)
        by_cli = self._drain_rate(self._queue.submit_by_cli) if self._queue.has_api else best
        return {"drain": best, "drain_by_cli": by_cli}

    def sweep(self) -> Figures:
        if not isinstance(self._queue, Trainshed):
            return {"sweep": self._drain_rate(self._queue.submit)}
        count, began = self._scaled(SWEEP_RUNS), time.time()
        last = self._queue.sweep(count, "--env=RUN={run}", "--", *CLOCK)
        return {"sweep": count / (self._clock_readings(last)[0] - began)}

    def client(self) -> Figures:
        if not isinstance(self._queue, Trainshed):
            return {}
        with self._queue.python_client() as submit:
            pairs = [
                (self._drain_rate(submit), self._drain_rate(self._queue.submit))
                for _ in range(self._scaled(CLIENT_PAIRS))
            ]
        ours, raw = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
        return {"client": ours, "client_raw": raw}

    def retry(self) -> Figures:
        if not isinstance(self._queue, Trainshed):
            return {}
        script = f'ulimit -c 0; {" ".join(CLOCK)}; [ "$TRAINSHED_ATTEMPT" != 1 ] || kill -SEGV $$'
        gaps = []
        for _ in self.repeats(RUNS, 10):
            self._pause()
            crashed, restarted = self._clock_readings(self._queue.submit(["sh", "-c", script]))
            gaps.append(restarted - crashed)
        return {"retry": statistics.median(gaps), "worst_retry": max(gaps)}

    def log(self) -> Figures:
        lines = self._queue.workdir / "lines"
        size = lines.write_bytes(LOG_LINE * (self._scaled(LOG_MIB) * MIB // len(LOG_LINE)))
        script = f'{" ".join(CLOCK)}; exec cat "$0"'
        rates = []
        for _ in self.repeats(5, 5):
            os.sync()  # So that no run pays for the writes of an earlier one.
            # In a virtual machine the first touch of a page is slow, and would fall on whichever
            # queue runs first.
            os.unlink(shutil.copy(lines, lines.with_name("touched")))
            job = self._queue.submit(["sh", "-c", script, str(lines)])
            start, received = b"", 0
            for chunk in self._queue.follow_as_user(job):
                arrived = time.time()
                received += len(chunk)
                start += chunk[: 4096 - len(start)]
            self._queue.wait(job)
            clock = re.search(rb"^(\d+\.\d{9})\n", start, re.MULTILINE)
            # Ray adds lines of its own.
            if clock is None or not size < received < size + len(start):
                raise RuntimeError(f"{received} bytes of a log of {size} arrived: {start[:200]!r}")
            rates.append(size / (arrived - float(clock[1])))
        return {"log": statistics.median(rates)}


def _cpu_seconds(pid: int) -> float:
    with contextlib.suppress(OSError):
        # The kernel's encoding of a process's CPU clock, as clock_getcpuclockid() returns it.
        return time.clock_gettime(~pid << 3 | 2)
    return 0


def _pss_bytes(pid: int) -> int:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return (
            int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) << 10
        )
    return 0


def _raise_loopback() -> None:
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        raise RuntimeError("this network namespace has more than loopback")
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP.
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


@contextlib.contextmanager
def _fresh_folder() -> Iterator[tuple[Path, Descendants]]:
    # A short name, since Ray puts its sockets deep inside.
    with tempfile.TemporaryDirectory(prefix="race-") as folder:
        processes = Descendants()
        try:
            yield Path(folder), processes
        finally:
            processes.kill()


def time_within(calls: Iterable[Span], span: Span) -> tuple[int, float]:
    """How many of the calls lie within the span, and for how long any of those was under way."""
    inside = sorted(call for call in calls if span[0] <= call[0] and call[1] <= span[1])
    seconds, covered = 0.0, span[0]
    for began, ended in inside:
        seconds += max(0, ended - max(began, covered))
        covered = max(covered, ended)
    return len(inside), seconds


def _measure_syncs(program: Path, strace: Path, share: float) -> Figures:
    """On a server of its own, since tracing slows it."""
    with _fresh_folder() as (folder, processes):
        queue = Trainshed(program, folder)
        # A file for each thread, so that no call's line is cut in two.
        options = ("-ff", "-ttt", "-T", "--seccomp-bpf", f"--trace={SYNC_CALLS}")
        queue.start([strace, *options, "-o", folder / "trace"])
        lap = Lap(queue, processes, share)
        lap.warm_up()
        spans = [lap.time_one_start(queue.submit) for _ in lap.repeats(RUNS, 10)]
        trace = "".join(path.read_text() for path in folder.glob("trace.*"))
    lines = re.findall(r"^([\d.]+) \w+\(.*<([\d.]+)>$", trace, re.MULTILINE)
    calls = [(float(began), float(began) + float(took)) for began, took in lines]
    counts, times = zip(*(time_within(calls, span) for span in spans), strict=True)
    if 0 in counts:
        raise RuntimeError("a job started with no sync after its submit")
    return {"syncs": statistics.median_low(counts), "sync_time": statistics.median(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queue", choices=QUEUES)
    parser.add_argument("program", type=Path)
    parser.add_argument("parts", nargs="+")
    parser.add_argument("--share", type=float, required=True)
    parser.add_argument("--strace", type=Path, help="also measure Trainshed's syncs")
    args = parser.parse_args()

    _raise_loopback()
    figures: Figures = {}
    with _fresh_folder() as (folder, processes):
        queue = QUEUES[args.queue](args.program, folder)
        queue.start()
        lap = Lap(queue, processes, args.share)
        lap.warm_up()
        for part in (part for part in args.parts if part != "cpu"):
            figures |= getattr(lap, part)()
    if "cpu" in args.parts and args.queue == "trainshed":
        with _fresh_folder() as (folder, _):
            figures |= cpu_bound.measure(args.program, folder, args.share)
    if args.strace:
        figures |= _measure_syncs(args.program, args.strace, args.share)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
