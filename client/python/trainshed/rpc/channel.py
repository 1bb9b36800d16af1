"""A byte stream to the socket that a job listens on, or to what its worker serves."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import grpc

from trainshed.errors import ChannelBroken, ChannelClosed, JobEnded, TrainshedError
from trainshed.rpc.connection import Connection, Outage, code_of, is_transient
from trainshed.rpc.protocol import Message, message_class
from trainshed.units import KIB

_CHUNK_SIZE = 256 * KIB
_CHUNKS_AHEAD = 16


class _Outbox:
    """The requests of one call. It holds few, so that a slow reader slows the writer."""

    def __init__(self, first: Message) -> None:
        self._requests = deque([first])
        self._changed = threading.Condition()
        self._open = True

    def put(self, request: Message) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._requests) < _CHUNKS_AHEAD or not self._open)
            if self._open:
                self._requests.append(request)
                self._changed.notify_all()
            return self._open

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()

    def drain(self) -> Iterator[Message]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._requests or not self._open)
                if not self._requests:
                    return
                request = self._requests.popleft()
                self._changed.notify_all()
            yield request


class Channel:
    """As with TCP, bytes arrive in order but not in the pieces that they were sent in.

    One thread may send while another receives. Any thread may call `close`, which makes a waiting
    `open`, `send` or `recv` raise ChannelClosed.
    """

    def __init__(
        self, connection: Connection, job_id: str, attempt: int = 0, **target: Any
    ) -> None:
        """`target` is the field of a ChannelTarget, if any."""
        self._connection = connection
        self._target = target or None
        self._job_id = job_id
        # Once it is open, the attempt that was reached.
        self.attempt = attempt
        self._request = message_class("OpenChannelRequest")
        self._closed = threading.Event()
        self._call: Any = None
        self._outbox = _Outbox(None)
        self._outbox.close()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> Channel:
        """Waits until the job listens, and for a server that is away."""
        outage = Outage(self._connection, self._closed)
        try:
            while not self._closed.is_set():
                try:
                    self._try_to_open()
                except grpc.RpcError as error:
                    if self._closed.is_set() or not is_transient(error):
                        raise self._failure(error) from None
                    outage.outlast(error, self._job_id)
                else:
                    return self
            raise ChannelClosed("the channel is closed")
        except BaseException:
            self.close()
            raise

    def _try_to_open(self) -> None:
        self._outbox = outbox = _Outbox(
            self._request(job_id=self._job_id, attempt=self.attempt, target=self._target)
        )
        self._call = call = self._connection.start("stream_stream", "OpenChannel", outbox.drain())
        if not call.add_callback(outbox.close):
            outbox.close()
        if self._closed.is_set():
            call.cancel()
        reached = next(call, None)
        if reached is None:
            raise ChannelBroken(f"job {self._job_id} closed the channel before it was open")
        self.attempt = reached.attempt

    def send(self, data: bytes | bytearray | memoryview) -> None:
        """Returns once the data is on its way. What is on its way when it breaks may be lost."""
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _CHUNK_SIZE):
            self.send_message(bytes(view[start : start + _CHUNK_SIZE]))

    def send_message(self, data: bytes, **event: Any) -> None:
        """`event` has the fields of a ChannelEvent."""
        if not self._outbox.put(self._request(data=data, event=event or None)):
            if self._call is not None and self._call.done() and code_of(self._call) != "OK":
                raise self._failure(self._call)
            raise ChannelClosed("the channel is closed")

    def recv(self) -> bytes:
        """Waits for some bytes. Returns b"" once the job has closed its end."""
        return next((bytes(response.data) for response in self.messages() if response.data), b"")

    def messages(self) -> Iterator[Message]:
        """Each OpenChannelResponse, until the job closes its end."""
        if self._call is None or self._closed.is_set():
            raise ChannelClosed("the channel is closed")
        try:
            # Not `yield from`, which would close the call along with this iterator.
            while (response := next(self._call, None)) is not None:
                yield response
        except grpc.RpcError as error:
            raise self._failure(error) from None

    def close_send(self) -> None:
        """The job reads the end of the stream after what was sent, and can still answer."""
        self._outbox.close()

    def close(self) -> None:
        """Drops what has not been sent yet."""
        self._closed.set()
        if self._call is not None:
            self._call.cancel()
        self._outbox.close()

    def _failure(self, error: Any) -> TrainshedError:
        if self._closed.is_set():
            return ChannelClosed("the channel is closed")
        if code_of(error) == "FAILED_PRECONDITION":
            has_ended = not self._target or error.details() == f"job {self._job_id} has ended"
            return JobEnded(error.details()) if has_ended else self._connection.refusal(error)
        if code_of(error) == "ABORTED" or is_transient(error):
            return ChannelBroken(f"the channel to job {self._job_id} broke: {error.details()}")
        return self._connection.refusal(error)
