"""Carries a local port to one of a job's."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import time

from trainshed.errors import ChannelBroken, ServerError, TrainshedError
from trainshed.rpc.channel import Channel
from trainshed.rpc.connection import Connection
from trainshed.units import KIB

# After a retry, the job's server takes a while to listen again.
_TIME_TO_LISTEN = 10.0
_CONNECT_AGAIN_AFTER = 0.2


class Forward:
    """Made by `Job.forward`. It serves in the background, through retries, until it is closed."""

    def __init__(
        self, connection: Connection, job_id: str, rank: int, port: int, local: int | None
    ) -> None:
        self._connection, self._job_id, self._remote = connection, job_id, port
        self._rank = rank
        self._closed = threading.Event()
        self._channels: set[Channel] = set()
        self._is_refused = False
        # On the job's own machine, the same number would be the very port that the job wants.
        usual = 0 if connection.endpoint.is_on_this_machine else port
        try:
            self._listener = socket.create_server(("127.0.0.1", usual if local is None else local))
        except OSError:
            if local is not None:
                raise
            self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._serve, name="trainshed-forward", daemon=True).start()

    def __repr__(self) -> str:
        return f"<{self.url} leads to port {self._remote} of job {self._job_id}>"

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        # Closing alone would not end an `accept` that waits.
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for channel in list(self._channels):
            channel.close()

    def _serve(self) -> None:
        while not self._closed.is_set():
            try:
                caller = self._listener.accept()[0]
            except OSError:
                self._closed.wait(_CONNECT_AGAIN_AFTER)
            else:
                threading.Thread(target=self._carry, args=(caller,), daemon=True).start()

    def _reach(self) -> Channel:
        deadline = None
        while not self._closed.is_set():
            channel = Channel(self._connection, self._job_id, port=self._remote, rank=self._rank)
            self._channels.add(channel)
            try:
                channel.open()
            except ChannelBroken:
                deadline = None  # The wait for the next attempt does not count.
            except ServerError as error:
                if not self._is_refused:
                    self._connection.notify(str(error))
                self._is_refused = True
                deadline = deadline or time.monotonic() + _TIME_TO_LISTEN
            else:
                self._is_refused = False
                return channel
            self._channels.discard(channel)
            if deadline and time.monotonic() > deadline:
                break
            self._closed.wait(_CONNECT_AGAIN_AFTER)
        raise ChannelBroken("the job's port cannot be reached")

    def _carry(self, caller: socket.socket) -> None:
        channel = None
        with caller, contextlib.suppress(OSError):
            try:
                caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                channel = self._reach()
                threading.Thread(target=_send, args=(caller, channel), daemon=True).start()
                while data := channel.recv():
                    caller.sendall(data)
            except TrainshedError:
                # A reset, so that what was cut short is not taken for whole.
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            finally:
                if channel:
                    channel.close()
                    self._channels.discard(channel)
                caller.shutdown(socket.SHUT_RD)


def _send(caller: socket.socket, channel: Channel) -> None:
    try:
        while data := caller.recv(256 * KIB):
            channel.send(data)
        channel.close_send()
    except OSError:
        channel.close()
    except TrainshedError:
        return
