"""In the notebook: keeps a job ready for the next cell, with a framework's imports done."""

import atexit
import contextlib
import itertools
import json
import os
import sys
from dataclasses import dataclass
from typing import Any

from trainshed.client import Client, connect
from trainshed.errors import TrainshedError
from trainshed.files.stamps import stamps_in
from trainshed.job import Job
from trainshed.magic.notes import RUNNER, SPARE_ORDERS, SPARE_SECONDS
from trainshed.magic.shipment import Shipment, own_import_path
from trainshed.state import settings

# With one of these, a job that starts early would not be the job that was asked for.
_NO_SPARE_WITH = {"after", "timeout", "idempotency_key", "checkpoint_dir", "exclusive"}
# A channel sends all of it each time, where a submit sends only what the server lacks.
_MOST_LOCAL_BYTES = 1 << 30
_MOST_REMOTE_BYTES = 32 << 20
_MOST_FILES = 20_000


@dataclass
class _Spare:
    server: str | None
    job_id: str
    circumstances: object


class Spares:
    def __init__(self, token: str) -> None:
        self._token = token
        self._spare: _Spare | None = None
        self._libraries: list[str] = []
        atexit.register(self.discard)

    def hand_over(
        self, client: Client, options: dict[str, Any], cell: Shipment
    ) -> Job[None] | None:
        """The spare job, which now has the cell. None if that needs a job of its own."""
        if self._spare is None or not cell.needs_framework:
            return None
        files = cell.packed.files
        most = _MOST_LOCAL_BYTES if client.is_local else _MOST_REMOTE_BYTES
        fits = sum(map(len, files.values())) <= most and not cell.sets_variables
        if fits and self._spare.circumstances == _circumstances(client, options):
            with contextlib.suppress(TrainshedError):
                job: Job[None] = client.job(self._spare.job_id)
                with job.open_channel(attempt=1) as channel:
                    sizes = {name: len(content) for name, content in files.items()}
                    channel.send(json.dumps(sizes).encode() + b"\n")
                    for content in files.values():
                        channel.send(content)
                    if channel.recv():
                        self._spare = None
                        return job
        self.discard()
        return None

    def prepare(
        self, server: str | None, options: dict[str, Any], cell: Shipment, lease: int
    ) -> None:
        """For a next cell like this one, which has ended."""
        if not cell.needs_framework or not _NO_SPARE_WITH.isdisjoint(options):
            return
        self._libraries = cell.libraries or self._libraries
        # What the notebook has yet to import may depend on a variable that it has yet to set.
        libraries = [name for name in self._libraries if name.partition(".")[0] in sys.modules]
        orders = {
            "libraries": libraries,
            "variables": settings.variables_for(settings.capture()[0]),
        }
        self.discard()
        with contextlib.suppress(TrainshedError), connect(server, notify=lambda _: None) as client:
            circumstances = _circumstances(client, options)
            # A pod's memory is fixed when it starts, before the cell's need is known.
            if not libraries or circumstances is None or client.server().executor != "local":
                return
            job = client.submit_module(
                RUNNER,
                [self._token],
                {SPARE_ORDERS: json.dumps(orders).encode()},
                likeness=f"spare {os.getcwd()}",
                lease=max(lease, SPARE_SECONDS),
                **{"name": "%%trainshed cell"} | options,
            )
            self._spare = _Spare(server, job.id, circumstances)
            if job.status().state != "running":
                self.discard()

    def discard(self) -> None:
        spare, self._spare = self._spare, None
        if spare is None:
            return
        with (
            contextlib.suppress(TrainshedError, TimeoutError),
            connect(spare.server, notify=lambda _: None) as client,
        ):
            job = client.job(spare.job_id)
            job.cancel(force=True)
            job.wait("5s")
            job.remove(force=True)


def _circumstances(client: Client, options: dict[str, Any]) -> object:
    """All that a submit takes from this process. None if there are too many files to tell."""
    folders = sorted({os.getcwd(), *own_import_path()})
    found = itertools.chain.from_iterable(stamps_in(folder, f"{folder}/") for folder in folders)
    stamps = dict(itertools.islice(found, _MOST_FILES))
    # Jupyter saves the notebook itself all the time.
    files = {path: stamp for path, stamp in stamps.items() if not path.endswith(".ipynb")}
    whole = (client.address, options, dict(os.environ), os.getcwd(), folders, files)
    return whole if len(stamps) < _MOST_FILES else None
