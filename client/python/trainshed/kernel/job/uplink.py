"""The agent's end of the channel to the proxy."""

import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from trainshed.kernel.link import ASKING, NAME_BYTES, REFUSED, WELCOME, Frame, Link
from trainshed.runtime.listener import listen_at

_MOST_AT_ONCE = 1 << 20


class Uplink:
    """Listens at `path`. The newest connection replaces the one before. Nothing here blocks."""

    def __init__(self, path: Path, on_takeover: Callable[[Link], None]) -> None:
        """`on_takeover` is given the old link, once another proxy has a new one."""
        self.link = Link()
        # When the last proxy went. None while one is connected.
        self.alone_since: float | None = time.monotonic()
        self._on_takeover = on_takeover
        self._listener = listen_at(path)
        self._listener.setblocking(False)
        self._connection: socket.socket | None = None
        self._unsent = bytearray()
        # The names of the links, the one in use last, and what newcomers have said of theirs.
        self._names: list[bytes] = []
        self._newcomers: dict[socket.socket, bytes] = {}

    def interests(self) -> list[tuple[int, int]]:
        """The descriptors to poll, and for what."""
        wanted = [(each.fileno(), int(zmq.POLLIN)) for each in (self._listener, *self._newcomers)]
        if self._connection:
            events = zmq.POLLIN | (zmq.POLLOUT if self._unsent else 0)
            wanted.append((self._connection.fileno(), events))
        return wanted

    def receive(self, ready: set[object]) -> list[Frame]:
        if self._listener.fileno() in ready:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                self._newcomers[connection] = b""
        for newcomer in list(self._newcomers):
            self._hear_name(newcomer)
        if self._connection is None or (data := _read(self._connection, _MOST_AT_ONCE)) is None:
            return []
        if not data:
            self._hang_up()
        return self.link.receive(data)

    def _hear_name(self, newcomer: socket.socket) -> None:
        name = self._newcomers[newcomer]
        if (data := _read(newcomer, NAME_BYTES - len(name))) is None:
            return
        self._newcomers[newcomer] = name = name + data
        if data and len(name) < NAME_BYTES:
            return
        del self._newcomers[newcomer]
        refused = self._connection is not None if name == ASKING else name in self._names[:-1]
        with contextlib.suppress(OSError):
            newcomer.send(REFUSED if refused else WELCOME)
        if refused or name == ASKING or not data:
            newcomer.close()
            return
        self._hang_up()
        self._connection, self.alone_since = newcomer, None
        if name not in self._names:
            self._names.append(name)
            if self._names[1:]:
                old, self.link = self.link, Link()
                self._on_takeover(old)
        self.link.reconnect()

    def flush(self) -> None:
        output = self.link.take_output()
        if self._connection is None:
            return  # The link sends it again on the next connection.
        self._unsent += output
        try:
            while self._unsent:
                del self._unsent[: self._connection.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
            self.alone_since = time.monotonic()
        self._connection = None
        self._unsent.clear()


def _read(connection: socket.socket, size: int) -> bytes | None:
    """None if nothing has come yet."""
    try:
        return connection.recv(size)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""
