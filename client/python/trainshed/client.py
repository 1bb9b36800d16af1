"""Submits jobs to a server, and finds them again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from trainshed import launcher
from trainshed.checkout import add_checkout
from trainshed.control import list_jobs, sort_by_metric
from trainshed.errors import InvalidOption, TrainshedError
from trainshed.files.content import MAX_ENTRIES, Content
from trainshed.files.folder import is_relative_path
from trainshed.files.upload_plan import UploadPlan
from trainshed.group import Group
from trainshed.job import Job
from trainshed.narrator import own_words
from trainshed.options import Options, StrPath, read_options
from trainshed.records import Device, JobStatus, ServerInfo, State
from trainshed.rpc.blobs import Blobs, files_of
from trainshed.rpc.connection import Connection, Notify
from trainshed.rpc.endpoint import choose_endpoint
from trainshed.rpc.protocol import Message, decode_path, to_device, to_record
from trainshed.runtime.bootstrap import ANY_VERSION
from trainshed.spec import Command, duration_fields, make_spec, wants_upload, words_of
from trainshed.sweep import Grid, Rows, make_sweep
from trainshed.units import Duration, count_of, format_size, parse_duration
from trainshed.upload import plan_for, send_and_submit, total_size

if TYPE_CHECKING:
    from collections.abc import Buffer
    from typing import Unpack

    from trainshed.function import Call

T = TypeVar("T")


def say(message: str) -> None:
    """Prints Trainshed's own words, as the CLI does."""
    with contextlib.suppress(OSError, ValueError):
        print(own_words(message), end="", file=sys.stderr, flush=True)


def connect(
    address: StrPath | None = None,
    token: str | None = None,
    *,
    ca_file: StrPath | None = None,
    notify: Notify = say,
) -> Client:
    """Reaches a server: `address`, TRAINSHED_SERVER, your login, the host's, or else your own.

    Your own is started if need be. `token` is an access code from `trainshed user add`. `notify` is
    told what an upload holds, and when the server is away; it may be called from any thread.
    """
    connection = Connection(choose_endpoint(address, token, ca_file), notify)
    try:
        return Client(connection)
    except BaseException:
        connection.close()
        raise


class Client:
    """Made by `connect`. Thread-safe. Closing it leaves its jobs running."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._blobs = Blobs(connection)
        server = connection.call("GetServer").server
        self._limits = server.limits
        connection.user = server.user

    def __repr__(self) -> str:
        return f"<trainshed.Client at {self.address}>"

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    @property
    def address(self) -> str:
        return self._connection.endpoint.address

    @property
    def is_local(self) -> bool:
        """Whether the server is behind a local socket, where jobs see the caller's files."""
        return self._connection.endpoint.is_local

    @property
    def max_upload_bytes(self) -> int:
        return int(self._limits.max_upload_bytes)

    @overload
    def submit(self, work: Command, /, **options: Unpack[Options]) -> Job[None]: ...

    @overload
    def submit(
        self,
        work: Callable[..., T],
        /,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Job[T]: ...

    def submit(
        self,
        work: Command | Callable[..., Any],
        /,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Job[Any]:
        """Queues a command, or a call of a function. Returns once the job is on the server's disk.

        The arguments have been sent by then, so they are free to change.
        """
        if not callable(work):
            values = read_options(options)
            if args or kwargs:
                raise InvalidOption(
                    "args and kwargs are for a function; add to the command instead"
                )
            spec = make_spec(words_of(work), values, self.is_local)
            return self._submit(spec, values, {}, self._plan_upload(spec, values))

        from trainshed.function import Call

        return self.submit_call(Call(work, args, kwargs), **options)

    def sweep(
        self,
        command: Command,
        /,
        grid: Grid | None = None,
        *,
        from_: Rows | None = None,
        max_parallel: int | None = None,
        **options: Unpack[Options],
    ) -> Group:
        """Queues a run of the command for each point, with "{NAME}" in it standing for a value.

        The points are each row of `from_`, a CSV or JSON Lines file or a list of dicts, with each
        combination of the values in `grid`.
        """
        values = read_options(options)
        sweep = make_sweep(grid, from_, max_parallel, self._limits.max_request_bytes)
        spec = make_spec(words_of(command), values, self.is_local)
        upload = self._plan_upload(spec, values)
        answer = self._send("SubmitSweep", spec, values, {}, upload, sweep=sweep)
        return Group(self._connection, answer.group)

    def submit_call(self, call: Call, /, **options: Unpack[Options]) -> Job[Any]:
        values = {"name": call.name} | read_options(options)
        spec = self._module_spec(call.RUNNER, (), values, launcher.THIS_VERSION)
        upload = self._plan_upload(spec, values)
        spec.likeness = call.likeness()
        return self._submit(spec, values, call.pack(spec, upload, self.is_local), upload)

    def submit_attended(
        self, command: Command, terminal: tuple[int, int] | None, /, **options: Unpack[Options]
    ) -> Job[None]:
        """Queues a command that waits for its input from a client, as those of `run` do.

        That is a `terminal` of so many columns and lines, or else a pipe.
        """
        values = read_options(options)
        spec = make_spec(words_of(command), values, self.is_local)
        spec.piped_input = terminal is None
        if terminal:
            spec.terminal.SetInParent()
            spec.terminal.columns, spec.terminal.lines = terminal
        return self._submit(spec, values, {}, self._plan_upload(spec, values))

    def submit_module(
        self,
        module: str,
        args: Sequence[str] = (),
        files: Mapping[str, Buffer | Path] | None = None,
        *,
        likeness: str = "",
        on_demand: bool = False,
        lease: Duration | None = None,
        max_attempts: int | None = None,
        same_python: bool = True,
        resume_from: str = "",
        needs: Sequence[str] = (),
        **options: Unpack[Options],
    ) -> Job[None]:
        """Runs a module as `python -m` would, in a Python that is given this package.

        `files` appear in TRAINSHED_INPUT_DIR. With `same_python` the job's Python must have this
        one's version, as pickled code needs. It `needs` those packages too, if it gets an
        environment of its own. The other keywords are the JobSpec's fields.
        """
        values = read_options(options)
        version = launcher.THIS_VERSION if same_python else ANY_VERSION
        spec = self._module_spec(module, args, values, version)
        spec.likeness = likeness
        spec.packages.for_client.extend(needs)
        if on_demand or max_attempts:
            spec.retry.on_demand, spec.retry.max_attempts = on_demand, max_attempts or 0
        if lease is not None:
            spec.MergeFrom(type(spec)(lease=duration_fields(parse_duration(lease))))
        return self._submit(spec, values, files or {}, self._plan_upload(spec, values), resume_from)

    def submit_trainer(
        self,
        args: Sequence[str],
        files: Mapping[str, Path],
        driver: Call | None = None,
        **options: Unpack[Options],
    ) -> Job[Any]:
        """Runs the built-in trainer, as `trainshed.fit` does, with `files` as its inputs.

        By itself it runs none of the folder's code, so the folder is never uploaded. With a
        `driver` the job is that call, and its program is given the trainer's command to start.
        """
        values = read_options(options)
        command = ["trainshed-trainer", *args]
        if driver:
            spec = self._module_spec(driver.RUNNER, command, values, launcher.THIS_VERSION)
            upload = self._plan_upload(spec, values)
            spec.likeness, spec.built_in = driver.likeness(), True
            packed = driver.pack(spec, upload, self.is_local)
            return self._submit(spec, values, {**packed, **files}, upload)
        # The trainer looks for cuBLAS among its Python's packages.
        if self.is_local:
            values = {"python": sys.executable} | values
        spec = make_spec(words_of(command), values, self.is_local)
        spec.built_in = True
        return self._submit(spec, values, files, None)

    def job(self, job_id: str | int) -> Job[Any]:
        """A job that was submitted earlier, by any client. Raises NotFound."""
        return Job(self._connection, self._connection.call("GetJob", id=str(job_id)).job)

    def group(self, group_id: str) -> Group:
        """A sweep that was submitted earlier, by any client. Raises NotFound."""
        return Group(self._connection, self._connection.call("GetGroup", id=group_id).group)

    def jobs(
        self, *states: State, name: str = "", group: str = "", sort: str = ""
    ) -> Iterator[JobStatus]:
        """Every job, or those in the given states, newest first.

        `name` is a shell pattern for a job's name, or for its command if it has none. `group` keeps
        only the runs of that sweep, and `sort` is as in `Group.runs`.
        """
        jobs = list_jobs(self._connection, states, name=name, group=group)
        return iter(sort_by_metric(jobs, sort)) if sort else jobs

    def devices(self) -> list[Device]:
        return [to_device(found) for found in self._connection.call("ListDevices").devices]

    def server(self) -> ServerInfo:
        info = self._connection.call("GetServer").server
        return to_record(ServerInfo, info, home=decode_path(info.home))

    def _module_spec(
        self, module: str, args: Sequence[str], values: dict[str, Any], version: str
    ) -> Message:
        if self.is_local:
            values = {"python": sys.executable} | values
        spec = make_spec(launcher.module_command(module, args, version), values, self.is_local)
        if self.is_local:
            self._look_up_names(spec)
            launcher.check_local_python(spec, version)
        elif "python" not in values:
            spec.packages.python_version = launcher.THIS_VERSION
        return spec

    def _look_up_names(self, spec: Message) -> None:
        """As the server would, since this process is about to try the job's Python for itself."""
        if os.path.isabs(spec.python) and os.path.isabs(spec.workdir or b"/"):
            return
        server = self._connection.call("GetServer").server
        pythons = {os.fsencode(named.name): named.path for named in server.pythons}
        spec.python = pythons.get(spec.python, spec.python)
        name, slash, below = spec.workdir.partition(b"/")
        for named in server.data_folders:
            if name == os.fsencode(named.name):
                spec.workdir = named.path + slash + below

    def _plan_upload(self, spec: Message, values: dict[str, Any]) -> UploadPlan | None:
        if not wants_upload(values, self.is_local):
            return None
        self._ask_limits()
        return plan_for(spec, Path.cwd(), self._limits.max_upload_bytes)

    def _ask_limits(self) -> None:
        """The server may have been started again with other limits."""
        self._limits = self._connection.call("GetServer").server.limits

    def _submit(
        self,
        spec: Message,
        values: dict[str, Any],
        files: Mapping[str, Buffer | Path],
        upload: UploadPlan | None,
        resume_from: str = "",
    ) -> Job[Any]:
        if resume_from:
            answer = self._send("ResumeJob", spec, values, files, upload, id=resume_from)
        else:
            answer = self._send("SubmitJob", spec, values, files, upload)
        return Job(self._connection, answer.job)

    def _send(
        self,
        method: str,
        spec: Message,
        values: dict[str, Any],
        files: Mapping[str, Buffer | Path],
        upload: UploadPlan | None,
        **fields: Any,
    ) -> Message:
        if (size := spec.ByteSize()) > self._limits.max_request_bytes:
            raise InvalidOption(
                f"the command and its environment take {format_size(size)}; "
                f"the limit is {format_size(self._limits.max_request_bytes)}"
            )
        runs_code = not spec.built_in or launcher.runs_module(spec)
        if upload:
            add_checkout(upload.root, spec)
        elif spec.workdir and runs_code and (self.is_local or "workdir" not in values):
            add_checkout(Path(decode_path(spec.workdir)), spec)
        inputs = self._read_inputs(spec, files, upload)
        fields["idempotency_key"] = values.get("idempotency_key") or secrets.token_hex(16)
        fields["changes" if method == "ResumeJob" else "spec"] = spec
        if files:
            # What a function is called with is in its inputs, as a command's is in its words.
            # A model's file, which has the time of its saving, only repeats a driver's arguments.
            drives = spec.built_in and runs_code
            keyed = [path for path in files if not drives or path.startswith(".trainshed/")]
            digests = "".join(inputs[path].digest for path in sorted(keyed))
            spec.checkpoint_key = hashlib.sha256(digests.encode()).hexdigest()

        def submit() -> Message:
            if inputs:
                missing = self._blobs.find_missing(inputs)
                spec.inputs = self._blobs.send_folder(dict(inputs), missing)
            return self._connection.call(method, **fields)

        return send_and_submit(self._connection, upload, spec, submit)

    def _read_inputs(
        self, spec: Message, files: Mapping[str, Buffer | Path], upload: UploadPlan | None
    ) -> dict[str, Content]:
        for path in files:
            if not is_relative_path(path):
                raise InvalidOption(f"the input {path!r} could leave its folder")
        inputs = {path: Content.of(source) for path, source in files.items()}
        if launcher.runs_module(spec):
            inputs |= launcher.shipped_packages()
        if inputs and not upload:
            self._ask_limits()
        size = total_size(inputs) + (total_size(files_of(upload.entries)) if upload else 0)
        if size > self._limits.max_upload_bytes or len(inputs) > MAX_ENTRIES:
            raise TrainshedError(
                f"the job would be sent {count_of(len(inputs), 'input')} and {format_size(size)} "
                f"in all; the server's limits are {MAX_ENTRIES} and "
                f"{format_size(self._limits.max_upload_bytes)}; let the job load its data from "
                "disk, or raise the server's --max-upload"
            )
        return inputs
