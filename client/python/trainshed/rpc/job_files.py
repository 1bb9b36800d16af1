"""Lists a job's files, and copies them from the server."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import grpc

from trainshed.errors import ServerError
from trainshed.files.content import Content
from trainshed.files.folder import Folder
from trainshed.rpc.connection import Connection, Outage
from trainshed.rpc.protocol import Message, decode_path, message_class


class Listing:
    """The files that a ListFilesRequest with these fields names."""

    def __init__(self, connection: Connection, **fields: object) -> None:
        self._connection = connection
        request = message_class("ListFilesRequest")(**fields)

        def ask() -> Message:
            whole = message_class("ListFilesResponse")()
            for part in connection.start("unary_stream", "ListFiles", request):
                whole.MergeFrom(part)
            return whole

        answer = connection.retry(ask)
        self.files: list[Message] = list(answer.files)
        self.missing: list[str] = list(answer.missing)
        self._clock_lead: float = time.time() - answer.now.seconds - answer.now.nanos / 1e9

    def is_edited(self, file: Message, local: Path, submitted: datetime) -> bool:
        """Whether what is at `local` holds something that is not to be had from the server."""
        try:
            info = local.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        forms = [file.entry, *file.replaces]
        # An upload is read a little before the submit, and an edit may fall between the two.
        is_older = max(info.st_ctime, info.st_mtime) < submitted.timestamp() + self._clock_lead
        if stat.S_ISDIR(info.st_mode) or (is_older and not file.replaces):
            return False
        if stat.S_ISLNK(info.st_mode):
            return all(decode_path(form.link_target) != os.readlink(local) for form in forms)
        forms = [f for f in forms if f.HasField("digest") and f.size_bytes == info.st_size]
        if any(form.modify_time_ns == info.st_mtime_ns for form in forms):
            return False
        digests = {form.digest for form in forms if form.digest}
        return not (digests and stat.S_ISREG(info.st_mode) and Content.of(local).digest in digests)

    def copy(self, file: Message, folder: Folder, path: str) -> Path:
        entry = file.entry
        if entry.HasField("link_target"):
            return folder.make_link(path, decode_path(entry.link_target))
        if not entry.HasField("digest"):
            return folder.make_folder(path)
        return folder.make_file(
            path,
            self._read(file),
            entry.size_bytes,
            executable=entry.executable,
            modify_time_ns=entry.modify_time_ns,
        )

    def _read(self, file: Message) -> Iterator[tuple[int, bytes]]:
        """Each piece with its offset. Raises at the end if what arrived is not the content."""
        hasher = hashlib.sha256()
        digest = file.entry.digest
        request = message_class("ReadFileRequest")(file=file)
        outage = Outage(self._connection)
        while True:
            call = self._connection.start("unary_stream", "ReadFile", request)
            try:
                for piece in call:
                    outage.end()
                    data = piece.data
                    hasher.update(data if digest else b"")
                    request.offset = piece.offset + len(data)
                    yield piece.offset, data
                break
            except grpc.RpcError as error:
                outage.ride_out(error)
            finally:
                call.cancel()
        if digest and hasher.hexdigest() != digest:
            raise ServerError(f"the server's copy of blob {digest} is damaged", "DATA_LOSS")
