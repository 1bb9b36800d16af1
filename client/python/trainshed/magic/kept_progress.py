"""In the notebook: finds what a cell's job had done before it failed, and fetches it if asked."""

import dataclasses
import time
from collections.abc import Mapping

from trainshed.client import connect
from trainshed.errors import TrainshedError
from trainshed.files.temporary import scratch_folder
from trainshed.job import Job
from trainshed.magic.line_magic import Kept
from trainshed.records import JobStatus
from trainshed.state import Restored, progress
from trainshed.state.reduction import Namespace


def _files_of(job: Job[None]) -> dict[str, str]:
    """By path among the checkpoints, the path below the job's own folder of progress."""
    prefix = f"{progress.FOLDER}/{job.id}/"
    return {n: n.removeprefix(prefix) for n in job.checkpoint_names() if n.startswith(prefix)}


def find(
    server: str | None,
    job: Job[None],
    status: JobStatus,
    cell: int,
    namespace: Namespace,
    left_behind: Mapping[str, object],
) -> Kept | None:
    """That of the attempt which got furthest."""
    with scratch_folder() as folder:
        indexes = {name: path for name, path in _files_of(job).items() if "/chunks/" not in path}
        job.download_checkpoints(indexes, folder)
        found = {each.name: kept for each in folder.iterdir() if (kept := progress.find(each))}
    if not found or status.end_time is None:
        return None
    attempt = max(found, key=lambda attempt: found[attempt][0].seconds)
    moment, names = found[attempt]
    # The server's clock may differ from this one.
    moment = dataclasses.replace(
        moment, time=moment.time + time.time() - status.end_time.timestamp()
    )
    job_id = job.id

    def bring() -> Restored:
        try:
            with connect(server) as client, scratch_folder() as folder:
                ended = client.job(job_id)
                files = _files_of(ended).items()
                ended.download_checkpoints(
                    {n: p for n, p in files if p.startswith(f"{attempt}/")}, folder
                )
                return progress.recover(folder / attempt, namespace, left_behind=left_behind)
        except TrainshedError as error:
            raise OSError(str(error)) from None

    return Kept(cell, moment, names, bring)
