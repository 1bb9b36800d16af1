"""`python -m trainshed`, for those who have no `trainshed` program."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import re
import signal
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import trainshed
from trainshed.errors import EXIT_OWN_FAILURE, InvalidOption, TrainshedError
from trainshed.narrator import Console, Narrator, printable
from trainshed.options import describe_flags, split_flags, takes_no_value
from trainshed.reach.inputs import OwnInput, is_piped
from trainshed.reach.job_input import JobInput
from trainshed.reach.session import Detached, RawTerminal, Session, size_of_own_terminal
from trainshed.records import LogPosition, Stream
from trainshed.units import count_of, format_size

if TYPE_CHECKING:
    from trainshed.client import Client
    from trainshed.group import Group
    from trainshed.job import Job
    from trainshed.records import JobStatus

EXIT_INTERRUPTED = 130
EXIT_READER_GONE = 141
EXIT_TERMINATED = 143
EXIT_HUNG_UP = 129
_TERMINAL_FLAGS = {"-i": "i", "--interactive": "i", "-t": "t", "--tty": "t", "-it": "t", "-ti": "t"}
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr", "notice")
_LINES_OF_CONTEXT = 20
_COMMANDS = (
    "run",
    "submit",
    "sweep",
    "logs",
    "wait",
    "cancel",
    "suspend",
    "continue",
    "update",
    "resume",
    "fetch",
    "ls",
    "exec",
    "attach",
    "forward",
    "stack",
)

_USAGE = """\
usage: python -m trainshed [--server ADDRESS] COMMAND

  run [-it] [JOB FLAGS] -- COMMAND...
                                    run a job, show its output, and exit with its status
  submit [JOB FLAGS] -- COMMAND...  submit a job, and print only its ID
  sweep [--grid NAME=A,B,...]... [--from FILE] [--max-parallel N] [JOB FLAGS] -- COMMAND...
                                    submit a run for each set of parameters; print the group's ID
  logs [-f] [--tail N] [--rank R] ID
                                    print a job's output; -f goes on until it ends
  wait ID                           wait for a job, and exit with its status
  cancel [--force] ID               stop a job
  suspend ID... | continue ID...    freeze jobs and their clocks, or let them go on
  update ID [--priority N] [--timeout DURATION]
                                    change a job that has not ended
  resume ID [--same-code] [JOB FLAGS] [-- COMMAND...]
                                    go on from an ended job's checkpoints, and print the new ID
  fetch [--attempt N] [--checkpoints] [--only GLOB]... [--overwrite] ID [DIR]
                                    copy a job's results into DIR (default ./trainshed-ID)
  ls [--attempt N] [--checkpoints] ID [PATH]
                                    list them, also while it runs
  exec [-it] [--rank R] ID [-- COMMAND...]
                                    run a command, or a shell, inside a running job
  attach ID                         return to the terminal of a job that `run -it` started
  forward [--rank R] ID [LOCAL:]PORT
                                    carry a local port to one of a running job
  stack [--rank R] ID               print the stack of each of its Python processes
  login ADDRESS [CODE]              check an access code, and use its server from now on
  logout                            forget the login
  install-kernel [JOB FLAGS]        add a Jupyter kernel that survives crashes

job flags:
"""


def _take_own_flags(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Takes out --server and --help, wherever they stand before the job's own command."""
    own: dict[str, str] = {}
    rest: list[str] = []
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == "--server":
            own[flag] = value if equals else next(words, "")
        elif word in ("-h", "--help", "--version"):
            own[word] = ""
        else:
            is_value = len(rest) > 1 and rest[-1].startswith("--") and "=" not in rest[-1]
            is_value = is_value and not takes_no_value(rest[-1])
            starts_command = not (word.startswith("-") or is_value)
            rest.append(word)
            plain = sum(not w.startswith("-") for w in rest) - rest[:-1].count("--rank")
            is_exec = rest[0] == "exec" and plain > 2
            if (
                word == "--"
                or is_exec
                or (starts_command and len(rest) > 1 and rest[0] in ("run", "submit", "sweep"))
            ):
                rest += words
    return own, rest


def _terminal_variables() -> list[str]:
    """The job writes to pipes, so this is all that its progress bars learn of the terminal."""
    for descriptor in (2, 1):
        with contextlib.suppress(OSError):
            columns, lines = os.get_terminal_size(descriptor)
            if columns > 1 and lines > 1:
                for_tqdm = {"TQDM_NCOLS": columns - 1, "TQDM_NROWS": lines - 1}
                sizes = {"COLUMNS": columns, "LINES": lines}
                sizes |= {name: size for name, size in for_tqdm.items() if name not in os.environ}
                return [f"{name}={size}" for name, size in sizes.items()]
    return []


def _take_sweep_flags(words: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Takes out the flags that only a sweep has, wherever they stand before the command."""
    own: dict[str, list[str]] = {"--grid": [], "--from": [], "--max-parallel": []}
    rest = list(words)
    place = 0
    while place < len(rest) and rest[place].startswith("-") and rest[place] != "--":
        flag, equals, value = rest[place].partition("=")
        end = place + (1 if equals or takes_no_value(flag) else 2)
        if flag in own:
            own[flag].append(value or "".join(rest[place + 1 : end]))
            del rest[place:end]
        else:
            place = end
    return own, rest


def _take_terminal_flags(words: list[str]) -> tuple[set[str], list[str]]:
    """Takes out -i and -t, wherever they stand before the command, and returns their letters."""
    letters: set[str] = set()
    rest = list(words)
    place = 0
    while place < len(rest) and rest[place].startswith("-") and rest[place] != "--":
        if rest[place] in _TERMINAL_FLAGS:
            letters |= set(_TERMINAL_FLAGS[rest.pop(place)])
        else:
            place += 1 if "=" in rest[place] or takes_no_value(rest[place]) else 2
    return letters, rest


def _parse(words: list[str], *flags: str) -> tuple[dict[str, Any], list[str]]:
    """Those of the flags that are given, as keywords, and the other words."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for flag in flags:
        if flag in ("--attempt", "--tail", "--rank"):
            parser.add_argument(flag, type=int)
        else:
            parser.add_argument(flag, action="append" if flag == "--only" else "store_true")
    try:
        given, rest = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise InvalidOption(str(error)) from None
    return vars(given), rest


def _take_rank(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Takes a --rank only from the start, since a command that follows may have its own."""
    flag, equals, _ = (words or [""])[0].partition("=")
    length = 0 if flag != "--rank" else 1 if equals else 2
    return _parse(words[:length], "--rank")[0], words[length:]


def _leave_terminal(*_: object) -> None:
    RawTerminal.restore()
    os._exit(EXIT_TERMINATED)


class _Interrupts:
    """The first Ctrl-C cancels the job, the second kills it, and the third stops waiting."""

    def __init__(self, console: Console) -> None:
        self.count = 0
        self._console = console
        self._job: Job[Any] | None = None

    def watch(self, job: Job[Any]) -> None:
        self._job = job
        # A script starts its background commands with SIGINT ignored, to spare them its own Ctrl-C.
        for number, handler in ((signal.SIGINT, self._interrupt), (signal.SIGTERM, self._leave)):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)

    def farewell(self) -> None:
        if self._job and not self.count:
            self._console.say(
                f"job {self._job.id} goes on; 'python -m trainshed logs -f {self._job.id}' follows "
                f"it, and 'python -m trainshed cancel {self._job.id}' ends it"
            )

    def _leave(self, *_: object) -> None:
        self.farewell()
        _leave_terminal()

    def _interrupt(self, *_: object) -> None:
        self.count += 1
        if self.count > 2:
            os._exit(EXIT_INTERRUPTED)
        # On a thread of its own, so that a cancel gets through while the output is stalled.
        threading.Thread(target=self._cancel, args=(self.count == 2,), daemon=True).start()

    def _cancel(self, force: bool) -> None:
        assert self._job is not None
        again = f"cancelling job {self._job.id}; press Ctrl-C again to kill it"
        words = f"killing job {self._job.id}" if force else again
        threading.Thread(target=self._console.say, args=(words,), daemon=True).start()
        try:
            self._job.cancel(force=force)
        except TrainshedError as error:
            self._console.say(f"cannot cancel job {self._job.id}, which goes on: {error}")
            os._exit(EXIT_INTERRUPTED)


class _Commands:
    def __init__(self, console: Console, server: str | None) -> None:
        self._console = console
        self._server = server

    def run(self, words: list[str]) -> int:
        letters, words = _take_terminal_flags(words)
        terminal = size_of_own_terminal() if "t" in letters else None
        has_input = bool(letters) or is_piped()
        # On a terminal of its own, a size in variables would only outlast the next resize.
        variables = ["TERM"] * ("TERM" in os.environ) if terminal else _terminal_variables()
        options, command = self._read_job(words, variables)
        client = self._connect()
        job = (
            client.submit_attended(command, terminal, **options)
            if has_input
            else client.submit(command, **options)
        )
        interrupts = _Interrupts(self._console)
        interrupts.watch(job)
        try:
            status = (
                self._attend(job, on_terminal=bool(terminal))
                if has_input
                else self._show(job, snapshot=False)
            )
        except BrokenPipeError:
            # The same Ctrl-C may have ended the rest of the pipeline.
            if interrupts.count:
                job.cancel()
                return EXIT_INTERRUPTED
            interrupts.farewell()
            raise
        if (results := status.results) and (results.manifest or results.unstored_count):
            self._console.say(
                f"job {job.id} wrote {count_of(results.file_count, 'file')} "
                f"({format_size(results.total_bytes)}); to copy the results here: "
                f"python -m trainshed fetch {job.id}"
            )
        for line in results.left_behind if results else ():
            self._console.say(f"left behind: {line}")
        return EXIT_INTERRUPTED if interrupts.count else status.exit_status

    def submit(self, words: list[str]) -> int:
        options, command = self._read_job(words, [])
        self._console.write("stdout", f"{self._connect().submit(command, **options).id}\n".encode())
        return 0

    def sweep(self, words: list[str]) -> int:
        own, words = _take_sweep_flags(words)
        if len(own["--from"]) > 1:
            raise InvalidOption("--from takes one file; join them, or submit a sweep for each")
        options, command = self._read_job(words, [])
        for limit in own["--max-parallel"]:
            options["max_parallel"] = int(limit) if limit.isdecimal() else limit
        rows = next(iter(own["--from"]), None)
        group = self._connect().sweep(command, own["--grid"], from_=rows, **options)
        self._console.write("stdout", f"{group.id}\n".encode())
        return 0

    def logs(self, words: list[str]) -> int:
        flags, words = _parse(words, "-f", "--tail", "--rank")
        job = self._job(words, "logs [-f] [--tail N] [--rank R] ID")
        self._show(job, snapshot=not flags.pop("f", False), **flags)
        return 0

    def wait(self, words: list[str]) -> int:
        target = self._target(words, "wait ID")
        if isinstance(target, trainshed.Group):
            if (group := target.wait()).state == "succeeded":
                return 0
            self._console.say(f"{group.id}: {group.summary}")
            return next((run.exit_status for run in target.runs(group.state)), 1)
        status = target.wait()
        if status.state != "succeeded":
            self._console.say(str(trainshed.JobFailed(status)))
        elif len(status.attempts) > 1:
            self._console.say(f"job {status.id} succeeded: {status.summary}")
        for warning in status.last_attempt.warnings if status.last_attempt else ():
            self._console.say(f"job {status.id}: {warning}")
        return status.exit_status

    def cancel(self, words: list[str]) -> int:
        job = self._target([word for word in words if word != "--force"], "cancel [--force] ID")
        job.cancel(force="--force" in words)
        return 0

    def suspend(self, words: list[str]) -> int:
        for word in words or ["-"]:
            self._target([word], "suspend ID...").suspend()
        return 0

    def continue_(self, words: list[str]) -> int:
        for word in words or ["-"]:
            self._target([word], "continue ID...").continue_()
        return 0

    def update(self, words: list[str]) -> int:
        changes, rest = split_flags(words)
        later, extra = split_flags(rest[1:])
        extra += (changes | later).keys() - {"priority", "timeout"}
        target = self._target(rest[:1] + extra, "update ID [--priority N] [--timeout DURATION]")
        target.update(**changes | later)
        return 0

    def resume(self, words: list[str]) -> int:
        own = words[: words.index("--")] if "--" in words else words
        options, rest = split_flags([word for word in own if word != "--same-code"])
        later, extra = split_flags(rest[1:])
        job = self._target(rest[:1] + extra, "resume ID [--same-code] [JOB FLAGS] [-- COMMAND...]")
        command = words[len(own) + 1 :] or None
        resumed = job.resume(command, same_code="--same-code" in own, **options | later)
        self._console.write("stdout", f"{resumed.id}\n".encode())
        return 0

    def fetch(self, words: list[str]) -> int:
        flags, words = _parse(words, "--attempt", "--checkpoints", "--only", "--overwrite")
        folder = words.pop() if len(words) == 2 and not words[1].startswith("--") else None
        job = self._target(
            words, "fetch [--attempt N] [--checkpoints] [--only GLOB]... [--overwrite] ID [DIR]"
        )
        copied = count_of(len(job.fetch(folder, **flags)), "file")
        self._console.say(f"copied {copied} to {folder or f'trainshed-{job.id}'}")
        return 0

    def ls(self, words: list[str]) -> int:
        flags, words = _parse(words, "--attempt", "--checkpoints")
        path = words.pop() if len(words) == 2 and not words[1].startswith("--") else ""
        for file in self._job(words, "ls [--attempt N] [--checkpoints] ID [PATH]").ls(
            path, **flags
        ):
            written = f"{file.modify_time.astimezone():%Y-%m-%d %H:%M:%S}"
            name = printable(file.path) + "  (being written)" * file.being_written
            line = f"{format_size(file.size_bytes):<10} {written}  {name}\n"
            self._console.write("stdout", line.encode(errors="backslashreplace"))
        return 0

    def exec(self, words: list[str]) -> int:
        letters, words = _take_terminal_flags(words)
        flags, words = _take_rank(words)
        job = self._job(words[:1], "exec [-it] [--rank R] ID [-- COMMAND...]")
        more, command = _take_terminal_flags(words[1:])
        later, command = _take_rank(command)
        command = command[command[:1] == ["--"] :]
        target: dict[str, Any] = {"command": [os.fsencode(word) for word in command]}
        if on_terminal := "t" in letters | more or (not command and os.isatty(0)):
            target["terminal"] = dict(
                zip(("columns", "lines"), size_of_own_terminal(), strict=True)
            )
            target["terminal_type"] = os.environ.get("TERM", "")
        else:
            target["piped_input"] = bool(letters | more) or is_piped()
        signal.signal(signal.SIGTERM, _leave_terminal)
        channel = job.channel(exec=target, **flags | later).open()
        session = Session(channel, None if on_terminal else OwnInput())
        try:
            status = session.run(self._console.write)
        except Detached:
            return EXIT_HUNG_UP
        if status is None:
            raise TrainshedError(f"the attempt of job {job.id} has ended")
        return status

    def attach(self, words: list[str]) -> int:
        size_of_own_terminal()
        job = self._job(words, "attach ID")
        if (status := job.status()).ended or not status.has_terminal:
            why = (
                "has ended"
                if status.ended
                else "has no terminal, as it was not started by 'run -it'"
            )
            raise TrainshedError(f"job {job.id} {why}")
        signal.signal(signal.SIGTERM, _leave_terminal)
        return self._attend(job, on_terminal=True, tail=_LINES_OF_CONTEXT).exit_status

    def forward(self, words: list[str]) -> int:
        flags, words = _parse(words, "--rank")
        ports = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", words[-1] if words else "")
        job = self._job(words[:-1] if ports else [], "forward [--rank R] ID [LOCAL:]PORT")
        assert ports is not None
        with job.forward(int(ports[2]), int(ports[1]) if ports[1] else None, **flags) as forward:
            self._console.say(
                f"{forward.url} leads to port {ports[2]} of job {job.id}; Ctrl-C ends that"
            )
            self._console.write("stdout", f"127.0.0.1:{forward.port}\n".encode())
            self._console.say(f"job {job.id} has ended: {job.wait().summary}")
        return 0

    def stack(self, words: list[str]) -> int:
        flags, words = _parse(words, "--rank")
        self._console.write(
            "stdout", self._job(words, "stack [--rank R] ID").stack(**flags).encode()
        )
        return 0

    def _connect(self) -> Client:
        return trainshed.connect(self._server, notify=self._console.say)

    def _job(self, words: list[str], usage: str) -> Job[Any]:
        if len(words) != 1 or words[0].startswith("-"):
            raise InvalidOption(f"usage: python -m trainshed {usage}")
        return self._connect().job(words[0])

    def _target(self, words: list[str], usage: str) -> Job[Any] | Group:
        if len(words) == 1 and re.fullmatch("g[0-9]+", words[0]):
            return self._connect().group(words[0])
        return self._job(words, usage)

    def _read_job(self, words: list[str], variables: list[str]) -> tuple[dict[str, Any], list[str]]:
        options, command = split_flags(words)
        if not command:
            raise InvalidOption(
                "the command is missing; write it after the flags, such as: -- python train.py"
            )
        options["env"] = variables + options.get("env", [])
        return options, command

    def _attend(self, job: Job[Any], *, on_terminal: bool, tail: int | None = None) -> JobStatus:
        giver = JobInput(job, self._console, on_terminal=on_terminal)
        status = None
        try:
            status = self._show(job, snapshot=False, tail=tail)
        finally:
            giver.finish(status)
        return status

    def _show(
        self, job: Job[Any], *, snapshot: bool, tail: int | None = None, rank: int | None = None
    ) -> JobStatus:
        start = LogPosition() if tail is None else job.tail_position(_STREAMS, tail, rank=rank)
        narrator = Narrator(self._console, start.attempt)
        with job.follow(_STREAMS, start, snapshot=snapshot, rank=rank) as updates:
            for update in updates:
                narrator.show(update)
        if update.status.ended:
            narrator.finish(update.status)
        return update.status


def _dispatch(argv: Sequence[str], console: Console) -> int:
    own, words = _take_own_flags(argv)
    if "--version" in own:
        console.write("stdout", f"trainshed {trainshed.__version__}\n".encode())
        return 0
    if "-h" in own or "--help" in own or not words:
        asked = "-h" in own or "--help" in own
        console.write("stdout" if asked else "stderr", f"{_USAGE}{describe_flags()}\n".encode())
        return 0 if asked else EXIT_OWN_FAILURE
    if words[0] in ("login", "logout"):
        # gRPC would print a failed handshake in its own words too.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        from trainshed import login

        if "--server" in own:
            raise InvalidOption(f"{words[0]} takes no --server")
        (login.log_in if words[0] == "login" else login.log_out)(words[1:], console.say)
        return 0
    if words[0] not in _COMMANDS:
        raise InvalidOption(f"{words[0]!r} is not a command; see python -m trainshed --help")
    method = "continue_" if words[0] == "continue" else words[0]
    command: Callable[[list[str]], int] = getattr(_Commands(console, own.get("--server")), method)
    return command(words[1:])


def main(argv: Sequence[str]) -> int:
    if list(argv[:1]) == ["install-kernel"]:
        return importlib.import_module("trainshed.kernel.install").main(list(argv[1:])) or 0
    # Unbuffered, so that a signal handler can speak, and nothing is left to flush at a closed pipe.
    console = Console(*(os.fdopen(number, "wb", buffering=0, closefd=False) for number in (1, 2)))
    console.is_raw = lambda: RawTerminal.settings is not None
    try:
        return _dispatch(argv, console)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        return EXIT_READER_GONE
    except (TrainshedError, OSError) as error:
        console.say(str(error))
        return EXIT_OWN_FAILURE
