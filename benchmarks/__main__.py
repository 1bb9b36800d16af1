"""Runs the named benchmarks, or all of them, and prints one table."""

import argparse
import sys
from collections.abc import Callable, Iterable

from benchmarks import (
    arrays,
    guard,
    history,
    kernel,
    large_folder,
    memory,
    nodes,
    packing,
    queue_depth,
    quiet_start,
    remote,
    trainer,
    training,
)
from benchmarks.common import Result
from benchmarks.race import table as race
from benchmarks.trainer_goals import GOALS

# What can be named in place of a whole benchmark.
PARTS = {"race": list(race.PARTS), "trainer": list(GOALS)}
QUICK_SHARE = 0.15


def _benchmarks(args: argparse.Namespace) -> dict[str, Callable[[], Iterable[Result]]]:
    def parts(name: str) -> list[str]:
        named = [part for part in PARTS[name] if part in args.names]
        return named if named and name not in args.names else PARTS[name]

    return {
        "race": lambda: race.race(parts("race"), args.without, QUICK_SHARE if args.quick else 1),
        "lone": training.lone_job,
        "together": training.jobs_together,
        "queue": queue_depth.submit_to_long_queue,
        "history": history.long_history,
        "quiet": quiet_start.undeclared_sweep,
        "folder": large_folder.submit_and_restart,
        "remote": remote.over_tls,
        "gang": nodes.restart,
        "pods": nodes.cost_of_a_pod,
        "overshoot": memory.overshoot,
        "packing": packing.undeclared_jobs,
        "arrays": arrays.send_large_array,
        "kernel": kernel.proxy,
        "guard": guard.allocation,
        "trainer": lambda: trainer.steps(parts("trainer"), quick=args.quick),
    }


def format_table(results: list[tuple[str, Result]]) -> str:
    """In Markdown. Each result comes with the name of its benchmark."""
    further = list(dict.fromkeys(heading for _, result in results for heading in result.beside))
    rows = [("Name", "What", "Trainshed", *further, "Target", "Met")]
    for name, result in results:
        beside = (result.beside.get(heading, "") for heading in further)
        met = {True: "yes", False: "NO", None: ""}[result.met]
        rows.append((name, result.subject, result.measured, *beside, result.target, met))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" | ".join(map(str.ljust, row, widths)) for row in rows]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return "\n".join(f"| {line} |" for line in lines)


def main() -> int:
    args = argparse.Namespace()
    benchmarks = _benchmarks(args)
    choices = ", ".join(benchmarks)
    choices += "".join(f"; or of {name}: {', '.join(parts)}" for name, parts in PARTS.items())
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=race.PEERS,
        help="leave a peer out of the race; may be repeated",
    )
    parser.add_argument(
        "--quick", action="store_true", help="run race and trainer with few repeats, to try them"
    )
    parser.parse_intermixed_args(namespace=args)

    whole = {part: name for name, parts in PARTS.items() for part in parts}
    names = dict.fromkeys(whole.get(name, name) for name in args.names or benchmarks)
    if unknown := [name for name in names if name not in benchmarks]:
        parser.error(f"no benchmark is named {unknown[0]}; choose from {choices}")

    results: list[tuple[str, Result]] = []
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        results += ((name, result) for result in benchmarks[name]())
    print(format_table(results))
    return 1 if any(result.met is False for _, result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
