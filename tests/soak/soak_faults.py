"""The faults of a soak. Each is noted in the history before it strikes, and is undone after."""

import contextlib
import itertools
import os
import random
import signal
import time

from harness import MIB, wait_until
from soak_plan import prey, rivals

PARKED = "parked on the host"
_WORKER = ("warden", "supervisor")


class Faults:
    """`followers` returns the clients that can be cut, and `submit` submits one more job.

    `insist` repeats a call until the server takes it.
    """

    def __init__(self, rig, client, followers, submit, insist):
        self._rig = rig
        self._followers = followers
        self._client = client
        self._submit = submit
        self._insist = insist
        self._parkings = itertools.cycle(["works", "hangs", "refuses"])

    def strike(self, fault):
        action = getattr(self, "_" + fault.kind.replace(" ", "_"))
        action(fault, random.Random(fault.seed))

    def _note(self, fault, **fields):
        self._rig.history.note("fault", fault.kind, **fields)

    @contextlib.contextmanager
    def _lasting(self, fault):
        self._note(fault)
        try:
            yield
        finally:
            self._rig.history.note("fault", "over", of=fault.kind)

    def _choose(self, dice, find):
        for _ in range(60):
            with contextlib.suppress(TimeoutError):
                return dice.choice(wait_until(find, 2))
            self._submit(prey())
        raise TimeoutError("a fault found nothing to hit")

    def _choose_processes(self, dice, roles):
        """The processes with those roles, of one attempt; or one that belongs to none."""

        def find():
            attempts = {}
            for process in self._rig.processes():
                if process.role in roles:
                    key = process.job or process.pid, process.attempt
                    attempts.setdefault(key, []).append(process)
            return list(attempts.values())

        return self._choose(dice, find)

    def _end_server(self, fault, number):
        self._rig.downtime = fault.seconds / 3
        server = wait_until(lambda: self._rig.server.returncode is None and self._rig.server)
        self._note(fault, pid=server.pid)
        server.send_signal(number)
        wait_until(lambda: self._rig.server is not server)

    def _kill_server(self, fault, _):
        self._end_server(fault, signal.SIGKILL)

    def _stop_server(self, fault, _):
        self._end_server(fault, signal.SIGTERM)

    def _kill(self, fault, victims):
        self._note(fault, job=victims[0].job, attempt=victims[0].attempt)
        # Stopped first, so that neither of a worker's two processes has time to clean up.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for victim in victims:
                victim.signal(number)

    def _kill_warden(self, fault, dice):
        self._kill(fault, self._choose_processes(dice, ["warden"]))

    def _kill_supervisor(self, fault, dice):
        self._kill(fault, self._choose_processes(dice, ["supervisor"]))

    def _kill_worker(self, fault, dice):
        self._kill(fault, self._choose_processes(dice, _WORKER))

    def _kill_spare(self, fault, dice):
        self._kill(fault, self._choose_processes(dice, ["spare"]))

    def _kill_probe(self, fault, dice):
        self._kill(fault, self._choose_processes(dice, ["probe"]))

    def _kill_job(self, fault, dice):
        self._kill(fault, self._choose_processes(dice, ["job"]))

    def _freeze_worker(self, fault, dice):
        victims = self._choose_processes(dice, dice.choice([_WORKER, ["supervisor"]]))
        self._note(fault, job=victims[0].job, attempt=victims[0].attempt)
        for victim in victims:
            victim.signal(signal.SIGSTOP)
        time.sleep(fault.seconds * 2)
        for victim in victims:
            victim.signal(signal.SIGCONT)

    def _cut_client(self, fault, dice):
        client = self._choose(dice, self._followers)
        self._note(fault, pid=client.pid)
        # For a while it reads nothing, as over a network that has gone quiet.
        client.send_signal(signal.SIGSTOP)
        time.sleep(fault.seconds / 2)
        client.kill()

    def _fill_disk(self, fault, _):
        path = self._rig.outside(self._rig.home / "filler")
        with self._lasting(fault), open(path, "wb") as filler:
            path.unlink()
            size, end = 0, time.monotonic() + fault.seconds
            # It also takes whatever the server gives back of its reserve.
            while size == 0 or time.monotonic() < end:
                if free := os.fstatvfs(filler.fileno()).f_bavail * 4096:
                    with contextlib.suppress(OSError):
                        os.posix_fallocate(filler.fileno(), size, min(free, 8 * MIB))
                        size += min(free, 8 * MIB)
                else:
                    time.sleep(0.05)

    def _hog_host(self, fault, _):
        with self._lasting(fault):
            self._rig.show_free_memory(32 * MIB)
            time.sleep(fault.seconds)
            self._rig.show_free_memory()

    def _hog_gpu(self, fault, dice):
        card = dice.choice(self._rig.cards)

        def take_the_rest():
            size = card.total - card.used() - 32 * MIB
            # A job may get there first.
            with contextlib.suppress(AssertionError):
                return size > 2 * card.context and card.hold(size)

        with self._lasting(fault), wait_until(take_the_rest) as hog:
            time.sleep(fault.seconds * 1.5)
            hog.kill()

    def _suspend_job(self, fault, dice):
        victim = self._choose_processes(dice, ["job"])[0]
        job = self._client.job(victim.job)
        self._note(fault, job=victim.job, attempt=victim.attempt)
        for change in (job.suspend, lambda: time.sleep(fault.seconds), job.continue_):
            self._insist(lambda change=change: change() or True)

    def _preempt(self, fault, _):
        """It is repeated until it has gone undisturbed by other faults."""
        card, parking = self._rig.cards[0], next(self._parkings)
        for _ in range(20):
            low, urgent = rivals()
            yielding = self._submit(low)
            wait_until(lambda job=yielding: job.status().ended or job.logs("stdout"), 600)
            card.set(parking=parking)
            self._submit(urgent).wait()
            card.set(parking="works")
            attempts = yielding.wait().attempts
            requeued = any("parking it failed" in attempt.summary for attempt in attempts)
            went_on = len(attempts) == 1 and PARKED in yielding.logs("notice")
            if went_on if parking == "works" else requeued:
                return self._note(fault, parking=parking)
        raise TimeoutError(f"no preemption ended as it should where parking {parking}")
