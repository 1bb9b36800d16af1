"""Jupyter's messages as ZeroMQ carries them. Parts pass on untouched, parsed on demand."""

import json
import uuid
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

PROTOCOL_VERSION = "5.3"
_DELIMITER = b"<IDS|MSG>"

Json = dict[str, Any]


class Message:
    """Raises ValueError for parts that are not a message, or whose header is not an object."""

    def __init__(self, parts: Sequence[bytes]) -> None:
        at = parts.index(_DELIMITER)
        if len(parts) < at + 6:
            raise ValueError("a message has a signature and four dictionaries")
        # Where a reply goes, or on IOPub the topic.
        self.route = list(parts[:at])
        self.signature = parts[at + 1]
        # The header, the parent's header, the metadata and the content: what is signed.
        self.body = list(parts[at + 2 : at + 6])
        self.buffers = list(parts[at + 6 :])
        self.header = _parse(self.body[0])
        self.id = str(self.header.get("msg_id", ""))
        self.type = str(self.header.get("msg_type", ""))

    @classmethod
    def make(
        cls,
        session: str,
        type_: str,
        content: Json,
        parent: "Message | None" = None,
        *,
        route: Sequence[bytes] = (),
        metadata: Json | None = None,
    ) -> "Message":
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": type_,
            "session": session,
            "username": "trainshed",
            "date": datetime.now(timezone.utc).isoformat().replace("+00:00", "Z"),
            "version": PROTOCOL_VERSION,
        }
        parent_header = parent.body[0] if parent else b"{}"
        body = [_dump(header), parent_header, _dump(metadata or {}), _dump(content)]
        return cls([*route, _DELIMITER, b"", *body])

    @cached_property
    def parent_id(self) -> str:
        return str(_parse(self.body[1]).get("msg_id", ""))

    @cached_property
    def content(self) -> Json:
        return _parse(self.body[3])

    @property
    def status(self) -> str:
        """What a status message announces, such as "idle". Empty for other messages."""
        return str(self.content.get("execution_state")) if self.type == "status" else ""

    @property
    def wants_reply(self) -> bool:
        return self.type.endswith("_request")

    @property
    def is_hidden(self) -> bool:
        """Whether it is code of the front end's own. VS Code says so only by keeping no history."""
        return bool(self.content.get("silent")) or not self.content.get("store_history", True)

    def parent(self) -> "Message":
        """The message that caused this one. Only its header is known."""
        return Message([_DELIMITER, b"", self.body[1], b"{}", b"{}", b"{}"])

    def set_session(self, session: str) -> None:
        if self.header.get("session") != session:
            self.header["session"] = session
            self.body[0] = _dump(self.header)

    def drop_from_header(self, field: str) -> None:
        del self.header[field]
        self.body[0] = _dump(self.header)

    def parts(self, signature: bytes = b"") -> list[bytes]:
        return [*self.route, _DELIMITER, signature, *self.body, *self.buffers]


def _parse(part: bytes) -> Json:
    value = json.loads(part.decode(errors="replace"))
    if not isinstance(value, dict):
        raise ValueError("a part of a message is not a JSON object")
    return value


def _dump(value: Json) -> bytes:
    return json.dumps(value).encode()
