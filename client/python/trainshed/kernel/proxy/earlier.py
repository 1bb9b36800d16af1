"""The jobs that earlier kernels of the same notebook have left, with its variables in them."""

import contextlib
import hashlib
import itertools
import os
import platform
from pathlib import Path

from trainshed.client import Client
from trainshed.errors import TrainshedError
from trainshed.job import Job
from trainshed.kernel.link import ASKING, EMPTY, KERNEL_FOLDER, WELCOME
from trainshed.records import JobStatus

MODULE = "trainshed.kernel.job"
# Among the owner's newest jobs that have ended, so many are looked at.
_MOST_JOBS = 1000
# The newest, and one more in case its offer was passed over.
_MOST_KEPT = 2


def notebook_name() -> str:
    """Its file's name. Empty with a front end that does not say."""
    return Path(os.environ.get("JPY_SESSION_NAME", "")).name


def notebook_key() -> str:
    place = "\0".join((platform.node(), os.getcwd(), notebook_name()))
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:16]


def is_kernel(status: JobStatus) -> bool:
    return MODULE in status.command


def has_variables(job: Job[None]) -> bool:
    prefix = f"{KERNEL_FOLDER}/"
    names = {
        name.removeprefix(prefix) for name in job.checkpoint_names() if name.startswith(prefix)
    }
    # That of the finished cells, and one for each cell whose progress is kept.
    snapshots = {name.rpartition("/")[0] for name in names if "/snapshot-" in name}
    return len(snapshots) > (EMPTY in names)


def check_attachable(client: Client, job_id: str) -> None:
    """Raises TrainshedError."""
    job: Job[None] = client.job(job_id)
    status = job.status()
    if not is_kernel(status):
        raise TrainshedError(f"job {job_id} is not a notebook's kernel")
    if client.server().user not in ("", status.owner):
        raise TrainshedError(f"job {job_id} is {status.owner}'s kernel")
    if status.ended and not has_variables(job):
        raise TrainshedError(f"job {job_id} has ended, and holds no variables")


def _has_no_notebook(job: Job[None], status: JobStatus) -> bool:
    if status.state != "running":
        return True
    with job.open_channel(len(status.attempts)) as channel:
        channel.send(ASKING)
        return channel.recv() == WELCOME


def review(client: Client, current: str) -> str | None:
    """Returns the offer of the newest one's variables, and removes those that are long past."""
    key, user = notebook_key(), client.server().user
    ended = itertools.islice(client.jobs("cancelled", "failed"), _MOST_JOBS)
    found = [
        status
        for status in itertools.chain(
            client.jobs("running"), itertools.islice(client.jobs("queued"), _MOST_JOBS), ended
        )
        if is_kernel(status)
        and key in status.command
        and status.id != current
        and user in ("", status.owner)
    ]
    found.sort(
        key=lambda status: -status.end_time.timestamp() if status.end_time else float("-inf")
    )
    offer, kept = None, 0
    for status in found:
        with contextlib.suppress(TrainshedError):
            job: Job[None] = client.job(status.id)
            # With no name, they may be other notebooks' in the same folder.
            if kept >= _MOST_KEPT and notebook_name() and status.ended:
                job.note_copies(os.getcwd())
                job.remove()  # Refused if it has results or checkpoints that are nowhere else.
            elif kept < _MOST_KEPT and has_variables(job) and _has_no_notebook(job, status):
                kept += 1
                state = "is still running with" if status.state == "running" else "has kept"
                offer = offer or (
                    f"An earlier kernel of this notebook {state} its variables. "
                    f"`%trainshed attach {status.id}` brings them back."
                )
    return offer
