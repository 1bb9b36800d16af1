"""Carries out a soak's plan through the real clients, and notes all that they are told."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import trainshed
from harness import TIMEOUT, wait_until
from soak_faults import PARKED, Faults
from soak_plan import FAULTS, GPU_MEMORY, HOST_MEMORY, Fault
from soak_rig import SOAK_JOB

# Enough live jobs that some always wait.
WINDOW = 24


def _seconds(moment):
    return moment and moment.timestamp()


def _describe(status):
    attempts = [
        {
            "cause": attempt.cause,
            "summary": attempt.summary,
            "advice": attempt.advice,
            "start": _seconds(attempt.start_time),
            "end": _seconds(attempt.end_time),
            "host": attempt.host_budget_bytes,
            "gpus": {gpu.id: gpu.budget_bytes for gpu in attempt.devices},
        }
        for attempt in status.attempts
    ]
    fields = {name: getattr(status, name) for name in ("name", "state", "wait_reason", "summary")}
    return {"job": status.id, **fields, "attempts": attempts}


def _read(paths):
    return {path.name: path.read_text() for path in paths}


def _read_kept(job, attempt, folder):
    """None if the copy is gone, which the checker then judges."""
    try:
        return _read(job.fetch(folder / str(attempt), attempt=attempt))
    except trainshed.NotFound:
        return None


def _flags(options):
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        unit = "B" if "memory" in name else "" if isinstance(value, str) else "s"
        yield flag if value is True else f"{flag}={value}{unit}"


class Soak:
    def __init__(self, rig):
        self._rig = rig
        self._history = rig.history
        self._names = (f"job-{number}" for number in itertools.count(1))
        self._submitting = threading.Lock()
        self._settings = itertools.count(1)
        self._last_job = None
        self._live = 0
        self._told = {}
        self._followers = []
        self._errands = []
        self._finished = threading.Event()
        self._pool = ThreadPoolExecutor(len(FAULTS) + WINDOW)
        (rig.workdir / "uploaded").write_text("content")
        self._client = wait_until(self._connect)
        # The server tries parking only while it has no jobs.
        wait_until(lambda: any((rig.outside(rig.home) / "parking").glob("*")))

    def _connect(self):
        with contextlib.suppress(trainshed.ServerUnavailable):
            return trainshed.connect(self._rig.socket, notify=lambda _: None)

    def run(self, plan):
        self._note("began", host=HOST_MEMORY, gpu=GPU_MEMORY)
        faults = Faults(self._rig, self._client, self._live_followers, self._submit, self._insist)
        striking = {}
        with contextlib.chdir(self._rig.workdir), self._client, self._pool:
            watching = self._pool.submit(self._watch)
            try:
                for step in plan:
                    if not isinstance(step, Fault):
                        self._await(lambda: self._live < WINDOW, watching)
                        self._submit(step)
                        continue
                    if earlier := striking.get(step.kind):
                        earlier.result()
                    striking[step.kind] = self._pool.submit(faults.strike, step)
                for work in (*striking.values(), *self._errands):
                    work.result()
                self._await(lambda: not self._live_followers() and not self._look(), watching)
            finally:
                self._finished.set()
            watching.result()
            self._collect()

    def _note(self, event, **fields):
        self._history.note("client", event, **fields)

    def _await(self, done, watching):
        """Waits for as long as some job still changes state now and then."""

        def states():
            return {job: (told["state"], len(told["attempts"])) for job, told in self._all_told()}

        while True:
            before = states()
            with contextlib.suppress(TimeoutError):
                wait_until(lambda: watching.done() or done(), TIMEOUT / 2)
                return watching.result() if watching.done() else None
            if states() == before:
                live = [_describe(status) for status in self._client.jobs("queued", "running")]
                raise AssertionError(f"the queue does not drain: {live}")

    def _all_told(self):
        return self._told.copy().items()

    def _insist(self, action):
        """Repeats a call for as long as the server refuses it, as it may on a full disk."""

        def attempt():
            try:
                return action()
            except trainshed.ServerError as error:
                if "has ended" in str(error) and "without success" not in str(error):
                    return True
                self._note("refused", code=error.code, message=str(error))
                time.sleep(0.1)

        return wait_until(attempt)

    def _submit(self, job):
        with self._submitting:
            name = next(self._names)
            self._live += 1
        # The next such job changes the file under this one.
        settings = self._edit_settings() if "settings" in job.steps else None
        self._note("submitting", name=name, steps=job.steps, options=job.options, settings=settings)
        command = [SOAK_JOB, self._history.path, job.kind]
        env = self._rig.gpus.env | {"SOAK_STEPS": job.steps}
        options = job.options | {"name": name}
        if job.client == "run":
            variables = [f"--env={key}={value}" for key, value in env.items()]
            return self._follow(name, "run", *_flags(options), *variables, "--", *command)

        options |= {"env": env, "idempotency_key": name}
        if not options.get("upload"):
            options["workdir"] = self._rig.workdir
        after = [self._last_job] if job.chained and self._last_job else []

        def submit():
            try:
                return self._client.submit(command, after=after, **options)
            except trainshed.ServerError as error:
                if "has ended without success" not in str(error):
                    raise
                after.clear()

        submitted = self._insist(submit)
        self._note("submitted", name=name, job=submitted.id, after=after)
        self._last_job = submitted.id
        if job.client == "logs":
            self._follow(name, "logs", "-f", submitted.id)
        if job.cancel_after is not None:
            self._errands.append(self._pool.submit(self._cancel, submitted, job))
        if job.then:
            self._errands.append(self._pool.submit(self._resume, submitted, job))
        return submitted

    def _edit_settings(self):
        value = next(self._settings)
        partial = self._history.path.with_name("settings.new")
        partial.write_text(str(value))
        partial.replace(self._rig.workdir / "settings.json")
        return value

    def _resume(self, ended, job):
        ended.wait()
        with self._submitting:
            name = next(self._names)
        self._note("submitting", name=name, steps=job.then, options=job.options)
        options = {"name": name, "idempotency_key": name, "env": {"SOAK_STEPS": job.then}}
        resumed = self._insist(lambda: ended.resume(**options))
        self._note("submitted", name=name, job=resumed.id, after=[], resumes=ended.id)

    def _cancel(self, submitted, job):
        time.sleep(job.cancel_after)
        self._note("cancelling", job=submitted.id)
        status = self._insist(lambda: submitted.cancel(force=job.force))
        self._note("cancelled", **_describe(status))

    def _follow(self, name, *command):
        output = self._history.path.with_name(f"{name}.out")
        with open(output, "wb") as out, open(output.with_suffix(".err"), "wb") as err:
            started = time.time()
            client = self._rig.spawn(*command, env=self._rig.client_env, stdout=out, stderr=err)

        def await_exit():
            status = client.wait()
            self._note(
                "exited",
                command=command[0],
                name=name,
                pid=client.pid,
                started=started,
                status=status,
                output=output.read_text(),
                errors=output.with_suffix(".err").read_text(),
            )

        waiter = threading.Thread(target=await_exit, daemon=True)
        waiter.start()
        self._followers.append((client, waiter))

    def _live_followers(self):
        return [client for client, waiter in self._followers if waiter.is_alive()]

    def _tell(self, status):
        told = _describe(status)
        if self._told.get(status.id) != told:
            self._note("told", **told)
            self._told[status.id] = told

    def _look(self):
        """Returns how many jobs are alive."""
        live = list(self._client.jobs("queued", "running"))
        for status in live:
            self._tell(status)
        self._live = len(live)
        return len(live)

    def _note_processes(self):
        # The search takes time, and only what was told before it began can be held against it.
        self._note("searching")
        self._note("found", attempts=sorted(self._attempts_with_processes()))

    def _watch(self):
        while not self._finished.wait(0.1):
            self._look()
            for job in {job for job, _ in self._attempts_with_processes()}:
                self._tell(self._client.job(job).status())
            self._note_processes()

    def _attempts_with_processes(self):
        return {(one.job, one.attempt) for one in self._rig.processes() if one.job}

    def _collect(self):
        for status in list(self._client.jobs()):
            job = self._client.job(status.id)
            folder = self._history.path.with_name("fetched") / job.id
            logs = [job.logs("stdout", attempt=attempt.number) for attempt in status.attempts]
            numbers = [attempt.number for attempt in status.attempts if attempt.devices]
            kept = [_read_kept(job, one.number, folder) for one in status.attempts[:-1]]
            self._note(
                "final",
                **_describe(status),
                logs=logs,
                parked=[n for n in numbers if PARKED in job.logs("notice", attempt=n)],
                results=_read(job.fetch(folder / "results")),
                kept=kept,
                checkpoints=_read(job.fetch(folder / "checkpoints", checkpoints=True)),
            )
            with contextlib.suppress(trainshed.ServerError):
                job.remove()
                self._note("removed", job=job.id)
        self._note_processes()
        charged = {device.id: device.budgeted_bytes for device in self._client.devices()}
        self._note("drained", charged=charged)
