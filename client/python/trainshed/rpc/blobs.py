"""Sends files by content."""

import hashlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from trainshed.errors import ContentChanged
from trainshed.files.content import Content, Entries, Link
from trainshed.rpc.connection import Connection, Outage, code_of
from trainshed.rpc.protocol import Message, message_class
from trainshed.units import KIB, MIB

# The server syncs each file, so files sent one by one would often wait for its disk.
_PARALLEL_SENDS = 4
_DIGESTS_PER_CALL = 10_000
# Files up to the first size go many to a call, within the other two limits.
_LARGEST_SMALL_FILE = 256 * KIB
_BATCH_SIZE = 3 * MIB
_FILES_PER_BATCH = 500
_OTHER_SENDER_INTERVAL = 0.05


def files_of(entries: Entries) -> dict[str, Content]:
    return {path: entry for path, entry in entries.items() if isinstance(entry, Content)}


def _manifest_of(entries: Entries) -> Content:
    manifest = message_class("Manifest")()
    for path in sorted(entries, key=os.fsencode):
        entry = entries[path]
        added = manifest.entries.add(path=os.fsencode(path))
        if isinstance(entry, Content):
            added.digest, added.size_bytes = entry.digest, entry.size
            added.executable, added.modify_time_ns = entry.executable, entry.modify_time_ns
        elif isinstance(entry, Link):
            added.link_target = os.fsencode(entry.target)
        else:
            added.directory = True
    return Content.of(manifest.SerializeToString())


class Blobs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def find_missing(self, files: dict[str, Content]) -> dict[str, Content]:
        """Those that the server lacks, and of several with the same content only one."""
        paths = {content.digest: path for path, content in files.items()}
        digests = list(paths)
        missing = []
        for start in range(0, len(digests), _DIGESTS_PER_CALL):
            asked = digests[start : start + _DIGESTS_PER_CALL]
            missing += self._connection.call("FindMissingBlobs", digests=asked).missing
        return {paths[blob.digest]: files[paths[blob.digest]] for blob in missing}

    def send_folder(self, entries: Entries, missing: dict[str, Content]) -> str:
        """Sends the missing files and then the manifest, whose digest it returns."""
        stop = threading.Event()
        large = [path for path, content in missing.items() if content.size > _LARGEST_SMALL_FILE]
        self._send_small({path: missing[path] for path in missing.keys() - large})
        with ThreadPoolExecutor(_PARALLEL_SENDS, "trainshed-send") as senders:
            try:
                for _ in senders.map(lambda path: self._send(path, missing[path], stop), large):
                    pass
            except BaseException:
                stop.set()
                raise
        manifest = _manifest_of(entries)
        self._send("the list of files", manifest, stop)
        return manifest.digest

    def _send_small(self, files: dict[str, Content]) -> None:
        def send(contents: list[bytes]) -> None:
            request = message_class("WriteBlobsRequest")(contents=contents)
            # With no deadline, since a slow link may take long over a whole batch.
            self._connection.retry(
                lambda: self._connection.start("unary_unary", "WriteBlobs", request)
            )

        batch: list[bytes] = []
        size = 0
        for path, content in files.items():
            if len(batch) == _FILES_PER_BATCH or size + content.size > _BATCH_SIZE:
                send(batch)
                batch, size = [], 0
            batch.append(b"".join(content.chunks()))
            size += content.size
            if hashlib.sha256(batch[-1]).hexdigest() != content.digest:
                raise _changed(path)
        if batch:
            send(batch)

    def _send(self, path: str, content: Content, stop: threading.Event) -> None:
        outage = Outage(self._connection, stop)
        reached = 0
        was_refused = False
        # After a cut link the server holds on to the dead write for a while, and refuses others. So
        # a repeat offers one byte, and the rest follows only once that has been taken.
        end: int | None = None
        while not stop.is_set():
            answer = self._connection.call("FindMissingBlobs", digests=[content.digest])
            if not answer.missing:
                return
            received = answer.missing[0].received_bytes
            offset = received if received <= content.size else 0
            if offset > reached:
                reached = offset
                outage.end()
            end = content.size if end in (None, offset) else min(content.size, offset + 1)
            try:
                self._write(path, content, range(offset, end), stop)
            except grpc.RpcError as error:
                if code_of(error) == "ABORTED":  # It is not whole yet, or another is writing it.
                    stop.wait(_OTHER_SENDER_INTERVAL)
                elif code_of(error) != "DATA_LOSS":
                    outage.ride_out(error)
                elif offset == 0 or was_refused:
                    raise _changed(path) from None
                else:  # The fault may lie in what an earlier sender left.
                    was_refused = True
            else:
                return

    def _write(self, path: str, content: Content, part: range, stop: threading.Event) -> None:
        # gRPC reads the requests on a thread of its own, and would only log an error there.
        problems: list[Exception] = []

        def requests() -> Iterator[Message]:
            request = message_class("WriteBlobRequest")
            yield request(digest=content.digest, size_bytes=content.size, offset=part.start)
            sent = part.start
            try:
                for chunk in content.chunks(sent):
                    if stop.is_set() or sent >= part.stop:
                        return
                    yield request(data=bytes(chunk[: part.stop - sent]))
                    sent += len(chunk)
            except OSError as error:
                problems.append(error)
            if sent < part.stop:
                problems.append(_changed(path))

        try:
            self._connection.start("stream_unary", "WriteBlob", requests())
        except grpc.RpcError:
            if problems:
                raise problems[0] from None
            raise


def _changed(path: str) -> ContentChanged:
    return ContentChanged(
        f"{path} changed while it was being sent, so nothing was submitted; "
        "let whatever writes to it finish first"
    )
