"""Asks the server for a job that goes on from an ended one, or for a group's runs that do."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainshed.checkout import add_checkout
from trainshed.errors import InvalidOption
from trainshed.options import read_options
from trainshed.rpc.connection import Connection
from trainshed.rpc.protocol import Message, decode_path
from trainshed.spec import Command, asks_upload, make_spec, words_of
from trainshed.upload import plan_for, send_and_submit


def _folder_to_resend(ended: Message, changes: Message, asked: bool) -> Path | None:
    if changes.workdir or not (asked or ended.upload):
        return None
    # This may be called from anywhere, and `upload` says that here is meant.
    origin = decode_path(ended.origin)
    return Path(origin) if not asked and os.path.isdir(origin) else Path.cwd()


def resume(
    connection: Connection,
    target: str,
    ended: Message,
    command: Command | None,
    same_code: bool,
    options: Mapping[str, Any],
) -> Message:
    """`ended` is the spec of the job `target`, or of any run of that group."""
    values = read_options(options)
    if same_code and asks_upload(values):
        raise InvalidOption(
            "same_code sends no folder, so it cannot be combined with upload or mount"
        )
    words = [] if command is None else words_of(command)
    changes = make_spec(words, {"in_place": False} | values, connection.endpoint.is_local)
    if values.get("device") == "auto":
        changes.gpu.SetInParent()
    upload = None
    if not same_code and (folder := _folder_to_resend(ended, changes, asks_upload(values))):
        connection.notify(f"sending today's code from {folder}")
        ended.MergeFrom(changes)
        limit = connection.call("GetServer").server.limits.max_upload_bytes
        upload = plan_for(ended, folder, limit)
    if upload:
        add_checkout(upload.root, changes)
    elif not same_code and connection.endpoint.is_local and (changes.workdir or ended.workdir):
        add_checkout(Path(decode_path(changes.workdir or ended.workdir)), changes)
    fields = {
        "id": target,
        "idempotency_key": values.get("idempotency_key") or secrets.token_hex(16),
        "cleared": [field for field in ("priority", "cpus") if values.get(field) == 0],
        "same_code": same_code,
    }
    return send_and_submit(
        connection, upload, changes, lambda: connection.call("ResumeJob", changes=changes, **fields)
    )
