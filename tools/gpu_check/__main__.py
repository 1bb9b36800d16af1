"""Reads the command line, and runs the points one after another."""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from gpu_check.machine import NoGpuError, ask_torch, choose_gpus
from gpu_check.outcome import BrokenError, NotApplicableError, size
from gpu_check.point import Point, name_of, promise_of
from gpu_check.points import POINTS
from gpu_check.report import Finding, Report
from gpu_check.rig import Rig
from gpu_check.server import Server

# Kept back from the time limit, for ending the jobs and the server.
_CLEANUP_SECONDS = 20
_EXIT_INTERRUPTED = 130


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[Point]]:
    parser = argparse.ArgumentParser(
        prog="trainshed-gpu-check",
        description="Checks Trainshed on this machine's GPU, with PyTorch and a private server. "
        "It fills the GPU, so run it on an idle one.",
        epilog="Exit status: 0 if no point failed, 1 if one did, 3 if nothing could be checked.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    # The launcher has acted on it.
    add("--python", metavar="PATH", help="a Python that has PyTorch (default: python3)")
    add("--gpu", metavar="ID", action="append", default=[], help="use only this one (repeatable)")
    add("--only", metavar="NAME", action="append", help="one point or group (repeatable)")
    add("--minutes", metavar="N", type=int, default=8, help="the time limit (default: 8)")
    add("--sysfs", metavar="DIR", type=Path, help="where sysfs is, if not at /sys")
    add("--list", action="store_true", help="only list the points")
    add("--json", action="store_true", help="print JSON, with the progress on stderr")
    options = parser.parse_args(argv)
    if options.minutes < 1:
        parser.error("--minutes must be at least 1")
    names = {point: {name_of(point), name_of(point).partition(".")[0]} for point in POINTS}
    for name in options.only or ():
        if not any(name in known for known in names.values()):
            parser.error(f"there is no point or group {name!r}; see --list")
    return options, [p for p in POINTS if not options.only or names[p] & set(options.only)]


def _set_up(server: Server, options: argparse.Namespace, report: Report) -> Rig:
    torch = ask_torch(sys.executable, server.env)
    flags = ["--sysfs", str(options.sysfs.absolute())] if options.sysfs else []
    server.start(*flags, "--gpus", "all")
    gpus = choose_gpus(torch, server.gpus(), options.gpu)
    info = server.json("server", "status")
    report.machine = {
        "trainshed": info["version"],
        "torch": torch.version,
        "gpus": gpus,
        "protections": info["protections"],
    }
    report.say(
        f"Trainshed {info['version']} and PyTorch {torch.version} on {gpus[0]['model']} "
        f"({gpus[0]['id']}), which offers {size(gpus[0]['offered_bytes'])}\n"
    )
    return Rig(server, sys.executable, torch, gpus, flags)


def _try(point: Point, rig: Rig) -> Finding:
    name, promise, start = name_of(point), promise_of(point), time.monotonic()
    if start >= rig.server.deadline:
        return Finding(name, promise, "fail", "not run, as the time was up; raise --minutes")

    def seconds() -> float:
        return round(time.monotonic() - start, 1)

    try:
        rig.prepare()
        return Finding(name, promise, "pass", point(rig), seconds())
    except NotApplicableError as error:
        return Finding(name, promise, "skip", str(error), seconds())
    # Whatever goes wrong in one point, the others are still worth the machine's time.
    except Exception as error:
        detail = str(error) if isinstance(error, BrokenError) else traceback.format_exc().strip()
        evidence = ""
        with contextlib.suppress(BrokenError, OSError):
            evidence = rig.server.evidence()
        return Finding(name, promise, "fail", detail, seconds(), evidence)


def _check(options: argparse.Namespace, points: Sequence[Point], report: Report) -> None:
    deadline = time.monotonic() + 60 * options.minutes - _CLEANUP_SECONDS
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        server = Server(options.programs.absolute(), Path(scratch), deadline)
        try:
            rig = _set_up(server, options, report)
            for point in points:
                try:
                    report.add(_try(point, rig))
                finally:
                    rig.clear()
        except NoGpuError as error:
            report.no_gpu = str(error)
        except BrokenError as error:
            promise = "A server starts, finds the GPU, and ends its jobs when it is told to."
            report.add(Finding("server", promise, "fail", str(error)))
        finally:
            with contextlib.suppress(BrokenError):
                server.stop()


def main(argv: Sequence[str]) -> int:
    options, points = _parse(argv)
    if options.list:
        print("\n".join(f"{name_of(point):<32}{promise_of(point)}" for point in points))
        return 0
    report = Report(sys.stderr if options.json else sys.stdout)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        _check(options, points, report)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    report.say(("\n" if report.findings else "") + report.conclusion())
    if options.json:
        print(report.as_json())
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
