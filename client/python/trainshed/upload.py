"""Sends a job's folder, and submits the job once the server has all of it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from trainshed.errors import ServerError
from trainshed.files.content import Content
from trainshed.files.upload_plan import UploadPlan, plan_upload
from trainshed.rpc.blobs import Blobs, files_of
from trainshed.rpc.connection import Connection
from trainshed.rpc.protocol import Message
from trainshed.units import count_of, format_size

T = TypeVar("T")
_MOST_RESENDS = 2


def total_size(files: Mapping[str, Content]) -> int:
    return sum(content.size for content in files.values())


def _describe(files: Mapping[str, Content]) -> str:
    return f"{count_of(len(files), 'file')} ({format_size(total_size(files))})"


def plan_for(spec: Message, folder: Path, max_bytes: int) -> UploadPlan:
    mounted = [os.fsdecode(mount.name) for mount in spec.mounts]
    return plan_upload(folder, mounted, max_bytes, os.fsdecode(spec.checkpoint_dir))


def send_and_submit(
    connection: Connection, upload: UploadPlan | None, spec: Message, submit: Callable[[], T]
) -> T:
    """Names the upload in `spec`. Does it all again if the server drops content meanwhile."""
    blobs = Blobs(connection)
    resends = 0
    while True:
        if upload:
            files = files_of(upload.entries)
            missing = blobs.find_missing(files)
            news = f"sending {_describe(missing)}" if missing else "the server has all of it"
            connection.notify(f"the upload holds {_describe(files)}; {news}")
            for line in upload.describe_skipped():
                connection.notify(line)
            spec.upload = blobs.send_folder(upload.entries, missing)
            spec.origin = os.fsencode(upload.root)
        try:
            return submit()
        except ServerError as error:
            if error.code != "ABORTED" or resends == _MOST_RESENDS:
                raise
        resends += 1
        if upload:
            connection.notify(
                "the server has dropped part of the upload meanwhile; sending that again"
            )
