"""Follows a job across lost connections and server restarts."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from trainshed.records import LogChunk, LogPosition, Stream, Update
from trainshed.rpc.connection import Connection, Outage
from trainshed.rpc.protocol import enum_number, message_class, to_record, to_status


class Follower(Iterator[Update]):
    """A job's changes and its log, each byte once and in order, until the job has ended.

    One thread iterates. Any thread may call `close`, which ends the iteration.
    """

    def __init__(
        self,
        connection: Connection,
        job_id: str,
        streams: Iterable[Stream],
        start: LogPosition,
        *,
        snapshot: bool,
        single_attempt: bool,
        rank: int | None = None,
    ) -> None:
        self._connection = connection
        self._request = message_class("FollowJobRequest")(
            id=job_id,
            start=vars(start),
            streams=[enum_number("LogStream", stream) for stream in streams],
            snapshot=snapshot,
            single_attempt=single_attempt,
            rank=rank,
        )
        self._closed = threading.Event()
        self._call: Any = None
        self._updates = self._follow()

    def __next__(self) -> Update:
        return next(self._updates)

    def __enter__(self) -> Follower:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        self._closed.set()
        if self._call is not None:
            self._call.cancel()

    def _follow(self) -> Iterator[Update]:
        outage = Outage(self._connection, self._closed)
        while not self.closed:
            try:
                for update in self._follow_once():
                    outage.end()
                    yield update
            except grpc.RpcError as error:
                if self.closed:
                    return
                if self._request.snapshot:
                    outage.ride_out(error)
                else:
                    outage.outlast(error, self._request.id)
            else:
                return

    def _follow_once(self) -> Iterator[Update]:
        request = self._request
        self._call = call = self._connection.start("unary_stream", "FollowJob", request)
        try:
            # `close` may have come before there was a call to cancel.
            while not self.closed and (response := next(call, None)) is not None:
                if changed := response.HasField("job"):
                    status = to_status(response.job)
                # Resuming from there would follow the next attempt instead.
                done = request.single_attempt and 0 < request.start.attempt < response.next.attempt
                if response.HasField("next"):
                    request.start.CopyFrom(response.next)
                chunks = tuple(to_record(LogChunk, chunk) for chunk in response.chunks)
                yield Update(status, changed, chunks, to_record(LogPosition, request.start))
                if done:
                    return
        finally:
            call.cancel()
