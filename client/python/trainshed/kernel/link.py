"""Frames between the proxy and the agent, delivered once and in order over channels that break.

Each side keeps what it has sent until the other acknowledges it, and sends it all again on a new
channel. The receiver drops what it has seen. This module does no I/O.
"""

import enum
import json
import re
import struct
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

# A sender stops taking in more once this much is unacknowledged. One message may be larger.
WINDOW_BYTES = 16 << 20
# Acknowledgements ride on other frames. One goes alone after this long, or this much.
ACK_DELAY = 0.05
_ACK_BYTES = WINDOW_BYTES // 8
# The lane, the frame's number (0 for a bare acknowledgement), the last number received, the count
# of parts and their total size. Each part's size follows, and then the parts.
_HEADER = struct.Struct("!BQQIQ")

# A channel starts with the proxy's name for its link, and the agent's answer of one byte. A new
# name takes the kernel over, and the old one is refused from then on. The name `ASKING` only asks
# whether the kernel has a proxy, and is refused if so.
NAME_BYTES = 16
ASKING = bytes(NAME_BYTES)
WELCOME, REFUSED = b"+", b"-"
# In the job's checkpoint folder: all that the kernel keeps. In that folder: what an attempt could
# not deliver, under its number, and a mark that the snapshot holds no variable.
KERNEL_FOLDER = "kernel"
UNDELIVERED = "undelivered-"
EMPTY = "snapshots/empty"
# The proxy acts on a cell that is nothing but this.
ATTACH = re.compile(r"(?:\s*#.*\n)*\s*%trainshed[ \t]+attach[ \t]+([^\s#]+)(?:\s*#.*)*\s*")

Note = dict[str, Any]


class Lane(enum.IntEnum):
    """One of Jupyter's channels, or the proxy's and the agent's own notes to each other."""

    NOTE = 0
    SHELL = 1
    CONTROL = 2
    STDIN = 3
    IOPUB = 4
    FILE = 5


class Frame(NamedTuple):
    lane: Lane
    parts: list[bytes]

    @property
    def note(self) -> Note:
        note: Note = json.loads(self.parts[0])
        return note


class Link:
    """One end, for one attempt and one proxy. Not thread-safe."""

    def __init__(self) -> None:
        self._sent = 0
        self._received = 0
        self._unacknowledged: deque[tuple[int, bytes]] = deque()
        self._unacknowledged_bytes = 0
        self._outgoing: deque[bytes] = deque()
        self._incoming = bytearray()
        self._owed_bytes = 0
        self._ack_time: float | None = None

    @property
    def full(self) -> bool:
        return self._unacknowledged_bytes >= WINDOW_BYTES

    @property
    def delivered(self) -> bool:
        return not self._unacknowledged

    @property
    def undelivered(self) -> bytes:
        """What a new channel would start with."""
        return b"".join(frame for _, frame in self._unacknowledged)

    @property
    def owes_ack(self) -> bool:
        """If so, call `take_output` again within `ACK_DELAY`."""
        return self._ack_time is not None

    def send(self, lane: Lane, parts: Sequence[bytes]) -> None:
        self._sent += 1
        frame = self._encode(lane, self._sent, parts)
        self._unacknowledged.append((self._sent, frame))
        self._unacknowledged_bytes += len(frame)
        self._outgoing.append(frame)

    def send_note(self, kind: str, /, **fields: Any) -> None:
        self.send(Lane.NOTE, [json.dumps({"kind": kind, **fields}).encode()])

    def reconnect(self) -> None:
        """Starts over on a new channel. Nothing more from the old one may be passed in."""
        self._incoming.clear()
        self._outgoing = deque(frame for _, frame in self._unacknowledged)
        self.acknowledge()

    def acknowledge(self) -> None:
        self._outgoing.append(self._encode(Lane.NOTE, 0, ()))

    def take_output(self) -> bytes:
        """What to write to the channel next."""
        if self._ack_time is not None and (
            self._owed_bytes >= _ACK_BYTES or time.monotonic() >= self._ack_time
        ):
            self.acknowledge()
        output = b"".join(self._outgoing)
        self._outgoing.clear()
        return output

    def receive(self, data: bytes) -> list[Frame]:
        """Takes bytes from the channel, and returns the new frames that they complete."""
        self._incoming += data
        frames = []
        start = 0
        with memoryview(self._incoming) as view:
            while len(view) - start >= _HEADER.size:
                lane, number, ack, count, size = _HEADER.unpack_from(view, start)
                at = start + _HEADER.size + 8 * count
                if at + size > len(view):
                    break
                self._forget_up_to(ack)
                if number > self._received:
                    parts = []
                    for length in struct.unpack_from(f"!{count}Q", view, start + _HEADER.size):
                        parts.append(bytes(view[at : at + length]))
                        at += length
                    frames.append(Frame(Lane(lane), parts))
                    self._received = number
                    self._owed_bytes += size
                    self._ack_time = self._ack_time or time.monotonic() + ACK_DELAY
                start += _HEADER.size + 8 * count + size
        del self._incoming[:start]
        return frames

    def _encode(self, lane: Lane, number: int, parts: Sequence[bytes]) -> bytes:
        self._owed_bytes = 0
        self._ack_time = None
        sizes = [len(part) for part in parts]
        header = _HEADER.pack(lane, number, self._received, len(sizes), sum(sizes))
        return b"".join((header, struct.pack(f"!{len(sizes)}Q", *sizes), *parts))

    def _forget_up_to(self, number: int) -> None:
        while self._unacknowledged and self._unacknowledged[0][0] <= number:
            self._unacknowledged_bytes -= len(self._unacknowledged.popleft()[1])
