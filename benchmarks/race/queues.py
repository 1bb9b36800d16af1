"""Each job queue, driven in the quickest way that it offers to its users."""

import abc
import contextlib
import http.client
import json
import os
import secrets
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import grpc

import trainshed
from tests.e2e.harness import BIN, MIB, TIMEOUT, dev, wait_until
from trainshed.rpc.protocol import enum_number, message_class, method_path

# How many jobs each queue runs at once.
SLOTS = len(os.sched_getaffinity(0))


def program_in(environment: str, name: str) -> Path:
    return Path(dev("exec", environment, "sh", "-c", f"command -v {name}"))


class Queue(abc.ABC):
    """Its files are all in `folder`. Whoever starts one ends its processes."""

    title: ClassVar[str]
    # Enough for a steady rate, and few enough to take seconds.
    drained_jobs: ClassVar[int]
    has_api: ClassVar[bool] = False

    def __init__(self, program: Path, folder: Path) -> None:
        self._program = program
        self._folder = folder
        self._daemon: subprocess.Popen[bytes] | None = None
        self._daemon_log = folder / "daemon.log"
        self.workdir = folder / "work"
        self.workdir.mkdir(parents=True)
        # None of the user's settings reaches it.
        self._env = {
            "PATH": f"{program.parent}:/usr/bin:/bin",
            "HOME": str(folder),
            "TMPDIR": str(folder),
        }

    @staticmethod
    @abc.abstractmethod
    def install() -> Path:
        """Returns its command-line program."""

    @abc.abstractmethod
    def start(self) -> None:
        """Returns once it takes jobs."""

    @abc.abstractmethod
    def submit_by_cli(self, command: Sequence[str]) -> str:
        """Returns the job's ID."""

    def submit(self, command: Sequence[str]) -> str:
        return self.submit_by_cli(command)

    @abc.abstractmethod
    def wait(self, job: str) -> None:
        """Raises unless the job succeeds."""

    @abc.abstractmethod
    def follow(self, job: str) -> Iterator[bytes]:
        """The job's whole output, as soon as it can be had."""

    def follow_as_user(self, job: str) -> Iterator[bytes]:
        return self.follow(job)

    def _run(self, *args: str) -> str:
        ran = subprocess.run(
            [self._program, *args],
            env=self._env,
            cwd=self.workdir,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if ran.returncode != 0:
            raise RuntimeError(f"{ran.args} exited with {ran.returncode}: {ran.stdout}{ran.stderr}")
        return ran.stdout.strip()

    def _stream(self, *args: str) -> Iterator[bytes]:
        command = [str(self._program), *args]
        with subprocess.Popen(
            command, env=self._env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as reader:
            assert reader.stdout is not None
            while chunk := os.read(reader.stdout.fileno(), MIB):
                yield chunk

    def _spawn(self, *command: str | Path) -> None:
        with self._daemon_log.open("wb") as log:
            self._daemon = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)

    def _wait_until_it_answers(self, *args: str) -> None:
        def answers() -> bool:
            if self._daemon is not None and self._daemon.poll() is not None:
                raise RuntimeError(f"{self.title} did not start: {self._daemon_log.read_text()}")
            with contextlib.suppress(RuntimeError):
                self._run(*args)
                return True
            return False

        wait_until(answers)


class Trainshed(Queue):
    title = "Trainshed"
    drained_jobs = 500
    has_api = True

    @staticmethod
    def install() -> Path:
        return BIN / "trainshed"

    def start(self, under: Sequence[str | Path] = (), *, slots: bool = True) -> None:
        """`under` runs the server, as a tracer does. Without `slots` the server has no flags."""
        home = self._folder / "home"
        self._env |= {"TRAINSHED_HOME": str(home), "TRAINSHED_GPUS": "none"}
        # Named outright, or the host's client.conf could send these jobs to a shared server.
        self._env["TRAINSHED_SERVER"] = f"unix:{home}/server.sock"
        server = self._program.with_name("trainshed-server")
        self._spawn(*under, server, *[f"--max-running={SLOTS}"] * slots)
        self._wait_until_it_answers("server", "status")
        self._channel = grpc.insecure_channel(self._env["TRAINSHED_SERVER"])
        self._submit = self._method(self._channel.unary_unary, "SubmitJob")
        self._follow = self._method(self._channel.unary_stream, "FollowJob")

    @staticmethod
    def _method(kind: Any, name: str) -> Any:
        request, response = message_class(f"{name}Request"), message_class(f"{name}Response")
        call = kind(method_path(name), request.SerializeToString, response.FromString)
        return lambda **fields: call(request(**fields), timeout=TIMEOUT)

    def submit_by_cli(self, command: Sequence[str]) -> str:
        return self._run("submit", "--", *command)

    def submit(self, command: Sequence[str]) -> str:
        spec = {
            "command": list(map(os.fsencode, command)),
            "workdir": bytes(self.workdir),
            "environment": [
                {"name": name.encode(), "value": os.fsencode(value), "inherited": True}
                for name, value in self._env.items()
            ],
        }
        return str(self._submit(spec=spec, idempotency_key=secrets.token_hex(16)).job.id)

    def wait(self, job: str) -> None:
        last = [reply.job for reply in self._follow(id=job) if reply.HasField("job")][-1]
        if last.state != enum_number("JobState", "succeeded"):
            raise RuntimeError(f"job {job} did not succeed: {last.summary}")

    def follow(self, job: str) -> Iterator[bytes]:
        for reply in self._follow(id=job, streams=[enum_number("LogStream", "stdout")]):
            yield from (chunk.data for chunk in reply.chunks)

    def follow_as_user(self, job: str) -> Iterator[bytes]:
        return self._stream("logs", "-f", job)

    def sweep(self, count: int, *flags_and_command: str) -> str:
        """Returns the last job to have started, once all have succeeded. {run} is 0, 1, ..."""
        grid = "--grid=run=" + ",".join(map(str, range(count)))
        self._run("wait", self._run("sweep", grid, *flags_and_command))
        return str(json.loads(self._run("list", "--json"))[0]["id"])

    @contextlib.contextmanager
    def python_client(self) -> Iterator[Callable[[Sequence[str]], str]]:
        """`client.submit`, in the folder and with the variables that the other ways have."""
        with (
            mock.patch.dict(os.environ, self._env, clear=True),
            contextlib.chdir(self.workdir),
            trainshed.connect() as client,
        ):
            yield lambda command: client.submit(command).id


class Ray(Queue):
    """Through the REST API of Ray Jobs, which is what its Python client calls."""

    title = "Ray Jobs"
    drained_jobs = 10 * SLOTS
    has_api = True
    _DASHBOARD = ("127.0.0.1", 8265)

    @staticmethod
    def install() -> Path:
        return program_in("ray", "ray")

    def start(self) -> None:
        host, port = self._DASHBOARD
        self._env |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_API_SERVER_ADDRESS": f"http://{host}:{port}",
        }
        self._run(
            *("start", "--head", "--disable-usage-stats", f"--node-ip-address={host}"),
            *(f"--dashboard-port={port}", f"--num-cpus={SLOTS}", "--num-gpus=0"),
        )
        self._connection = http.client.HTTPConnection(host, port, timeout=TIMEOUT)
        self._wait_until_it_answers("job", "list")

    def _request(self, path: str, body: object = None) -> Any:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = {"Content-Type": "application/json"}
        self._connection.request(method, f"/api/jobs/{path}", content, headers)
        reply = self._connection.getresponse()
        if reply.status != http.HTTPStatus.OK:
            raise RuntimeError(f"Ray answered {reply.status}: {reply.read()!r}")
        return json.load(reply)

    def submit_by_cli(self, command: Sequence[str]) -> str:
        job = secrets.token_hex(8)
        flags = ("--no-wait", f"--submission-id={job}", "--entrypoint-num-cpus=1")
        self._run("job", "submit", *flags, "--", *command)
        return job

    def submit(self, command: Sequence[str]) -> str:
        body = {"entrypoint": shlex.join(command), "entrypoint_num_cpus": 1}
        return str(self._request("", body)["submission_id"])

    def wait(self, job: str, period: float = 0.2) -> None:
        while (found := self._request(job))["status"] in ("PENDING", "RUNNING"):
            time.sleep(period)
        if found["status"] != "SUCCEEDED":
            raise RuntimeError(f"job {job} did not succeed: {found}")

    def follow(self, job: str) -> Iterator[bytes]:
        # Its own way to follow a log passes ten lines at a time.
        self.wait(job, period=0.02)
        yield self._request(f"{job}/logs")["logs"].encode()


class Pueue(Queue):
    title = "pueue"
    drained_jobs = 30 * SLOTS

    @staticmethod
    def install() -> Path:
        return program_in("peers", "pueue")

    def start(self) -> None:
        self._env["XDG_RUNTIME_DIR"] = str(self._folder)
        self._spawn(self._program.with_name("pueued"))
        self._wait_until_it_answers("status")
        self._run("parallel", str(SLOTS))

    def submit_by_cli(self, command: Sequence[str]) -> str:
        return self._run("add", "--print-task-id", "--", shlex.join(command))

    def wait(self, job: str) -> None:
        # `pueue wait` looks less often than this.
        while "Done" not in (status := self._status(job)):
            time.sleep(0.2)
        if status["Done"]["result"] != "Success":
            raise RuntimeError(f"task {job} did not succeed: {status}")

    def _status(self, job: str) -> Any:
        return json.loads(self._run("status", "--json"))["tasks"][job]["status"]

    def follow(self, job: str) -> Iterator[bytes]:
        # `pueue follow` is slow to notice that a task has started.
        while "Queued" in self._status(job):
            time.sleep(0.02)
        return self._stream("follow", job)


class TaskSpooler(Queue):
    title = "task-spooler"
    drained_jobs = 500

    @staticmethod
    def install() -> Path:
        return Path(dev("data", "task-spooler"), "usr/bin/tsp")

    def start(self) -> None:
        self._run("-S", str(SLOTS))

    def submit_by_cli(self, command: Sequence[str]) -> str:
        return self._run(*command)

    def wait(self, job: str) -> None:
        self._run("-w", job)

    def follow(self, job: str) -> Iterator[bytes]:
        # Quicker than `tsp -c`.
        self.wait(job)
        with open(self._run("-o", job), "rb", buffering=0) as file:
            while chunk := file.read(MIB):
                yield chunk


QUEUES: dict[str, type[Queue]] = {
    "trainshed": Trainshed,
    "ray": Ray,
    "pueue": Pueue,
    "task-spooler": TaskSpooler,
}
