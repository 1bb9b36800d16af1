"""The magic itself: one cell, from its flags to its value."""

import contextlib
import secrets
import shlex
import traceback
from typing import Any

from trainshed.client import connect, say
from trainshed.errors import InvalidOption, JobFailed, RemoteTraceback, TrainshedError
from trainshed.files.temporary import scratch_folder
from trainshed.job import Job
from trainshed.likeness import likeness_of
from trainshed.magic import kept_progress
from trainshed.magic.line_magic import LineMagic
from trainshed.magic.notes import INPUT_FOLDER, OUTPUT_FOLDER, RUNNER
from trainshed.magic.relay import Relay
from trainshed.magic.shipment import Shipment
from trainshed.magic.spares import Spares
from trainshed.options import describe_flags, parse_flags
from trainshed.records import JobStatus
from trainshed.state import CannotTravel, functions, library_settings, logging_rules
from trainshed.state.environs import Environs

# Without its kernel a job's results have nowhere to go. Over a network, it may only be asleep.
_LOCAL_LEASE = 60
_REMOTE_LEASE = 12 * 3600
_NAME_LENGTH = 48
_HELP = """Runs the cell as a job, so that a crash costs neither the kernel nor its variables.

%%trainshed [FLAGS]

  --server ADDRESS           the server to use (default: as for any client)
"""


def register(shell: Any) -> None:
    magic = _CellMagic(shell)

    def trainshed(line: str, cell: str) -> object:
        try:
            return magic.run(line, cell)
        except (TrainshedError, CannotTravel, KeyboardInterrupt) as error:
            # IPython shows this in the place of a traceback, which would be all our own frames.
            lines = _explain(error) + magic.last_words
            vars(error)["_render_traceback_"] = lambda: lines
            # IPython also keeps the last error, whose frames would keep old variables alive.
            traceback.clear_frames(error.__traceback__)
            raise

    trainshed.__doc__ = _HELP + describe_flags()
    shell.register_magic_function(trainshed, "cell")


def _explain(error: BaseException) -> list[str]:
    lines = []
    if isinstance(error.__cause__, RemoteTraceback):
        lines += [str(error.__cause__)]
    lines.append(f"\x1b[31m{type(error).__name__}\x1b[0m: {error}")
    if isinstance(error, JobFailed) and not error.__cause__:
        lines += [f"  {line}" for line in error.evidence]
    if isinstance(error, CannotTravel):
        lines.append("Make such a value inside the cell instead. No job was queued.")
    return lines


class _CellMagic:
    def __init__(self, shell: Any) -> None:
        # To go below the error of the latest cell.
        self.last_words: list[str] = []
        self._shell = shell
        self._line_magic = LineMagic.of(shell)
        self._environs = Environs(shell.user_ns)
        # It marks the events in a job's output.
        self._token = secrets.token_hex(8)
        self._spares = Spares(self._token)
        self._losses_told: set[str] = set()

    def run(self, line: str, cell: str) -> object:
        self.last_words = []
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise InvalidOption(f"the flags cannot be read: {error}") from None
        server = _take_server(words)
        options = parse_flags(words)
        shipment = self._ship(cell)
        with connect(server) as client:
            lease = _LOCAL_LEASE if client.is_local else _REMOTE_LEASE
            job = self._spares.hand_over(client, options, shipment) or client.submit_module(
                RUNNER,
                [self._token],
                {f"{INPUT_FOLDER}/{name}": data for name, data in shipment.packed.files.items()},
                likeness=likeness_of((), shipment.variables, cell),
                lease=lease,
                **{"name": _title(cell)} | options,
            )
            relay = Relay(self._shell, job, self._token)
            status = relay.follow()
            logging_rules.skip_to_ends(library_settings.loggers().values())
            try:
                if status.state == "succeeded":
                    return _take_back(job, status, shipment)
                self._offer_progress(server, job, status, shipment)
                if relay.interrupted and status.state == "cancelled":
                    raise KeyboardInterrupt(f"job {job.id} was cancelled")
                raise JobFailed(status) from (
                    RemoteTraceback(relay.traceback) if relay.traceback else None
                )
            finally:
                self._spares.prepare(server, options, shipment, lease)

    def _ship(self, cell: str) -> Shipment:
        # Line numbers count as in the notebook: from the magic's own line, blank ones included.
        skipped = cell[: len(cell) - len(cell.lstrip())].count("\n")
        source = "\n" * (1 + skipped) + self._shell.transform_cell(cell)
        filename = f"In[{_number_of_cell(self._shell)}]"
        functions.remember_source(filename, source)
        shipment = Shipment(self._shell.user_ns, source, filename, self._environs)
        for name in shipment.losses.keys() - self._losses_told:
            say(f"a cell's job does not get {name}: {shipment.losses[name]}")
        self._losses_told |= shipment.losses.keys()
        return shipment

    def _offer_progress(
        self, server: str | None, job: Job[None], status: JobStatus, shipment: Shipment
    ) -> None:
        number, namespace = _number_of_cell(self._shell), self._shell.user_ns
        with contextlib.suppress(TrainshedError):  # The cell's own failure matters more.
            if kept := kept_progress.find(
                server, job, status, number, namespace, shipment.left_behind
            ):
                self._line_magic.kept.append(kept)
                self.last_words = [kept.offer()]


def _take_back(job: Job[None], status: JobStatus, shipment: Shipment) -> object:
    lost = status.results.left_behind if status.results else ()
    if lost := tuple(line for line in lost if OUTPUT_FOLDER in line):
        raise TrainshedError(f"job {job.id} ran, but its variables were not stored: {lost[0]}")
    with scratch_folder() as folder:
        if not job.download(OUTPUT_FOLDER, folder):
            raise TrainshedError(f"job {job.id} exited before the cell's end, so nothing came back")
        value, warnings = shipment.take_back(folder)
    say("\n".join(warnings))
    return value


def _take_server(words: list[str]) -> str | None:
    """Takes --server out of `words`, and returns its value."""
    for index, word in enumerate(words):
        flag, equals, address = word.partition("=")
        if flag == "--server":
            address = address if equals else "".join(words[index + 1 : index + 2])
            del words[index : index + (1 if equals else 2)]
            return address
    return None


def _number_of_cell(shell: Any) -> int:
    # Versions of IPython differ in when they count, but the cell is in the history by now.
    return len(shell.history_manager.input_hist_raw) - 1


def _title(cell: str) -> str:
    """For the list of jobs: the cell's first line that is more than an import."""
    lines = [line.strip("# \t") for line in cell.splitlines()]
    telling = (line for line in lines if line and not line.startswith(("import ", "from ")))
    title = "".join(filter(str.isprintable, next(telling, "cell")))
    return title if len(title) <= _NAME_LENGTH else f"{title[: _NAME_LENGTH - 1]}…"
