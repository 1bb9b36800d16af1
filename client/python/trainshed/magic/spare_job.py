"""In a job that was submitted before its cell: does the imports, and waits for the cell.

The cell comes over the job's channel, as a line of JSON with each file's name and size, and then
the files. One byte goes back once the job has them for good.
"""

import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path
from typing import NoReturn

from trainshed.magic.notes import INPUT_FOLDER, SPARE_ORDERS, SPARE_SECONDS
from trainshed.magic.pulse import pulse, show_life
from trainshed.runtime.listener import listen_at
from trainshed.state import warm

_BEAT_SECONDS = 0.5
_PIECE_BYTES = 1 << 20


def _leave(*_: object) -> NoReturn:
    """It has not failed, so it is not tried again."""
    os._exit(0)


def wait_for_cell(inputs: Path) -> None:
    """Returns once the cell is among the inputs, which for most jobs it is from the start."""
    if (inputs / INPUT_FOLDER).exists():
        return
    if os.environ["TRAINSHED_ATTEMPT"] != "1":
        _leave()
    signal.signal(signal.SIGTERM, _leave)
    spare = warm.Spare()
    orders = json.loads((inputs / SPARE_ORDERS).read_bytes())
    os.environ.update(orders["variables"])
    with pulse():
        spare.import_ahead(orders["libraries"])
    with _accept() as connection, connection.makefile("rb") as stream, pulse():
        if not spare.take_up_work():
            _leave()
        partial = inputs / f"{INPUT_FOLDER}.tmp"
        partial.mkdir()
        for name, size in json.loads(stream.readline() or _leave()).items():
            with (partial / name).open("wb") as file:
                while file.tell() < size:
                    file.write(stream.read(min(_PIECE_BYTES, size - file.tell())) or _leave())
        partial.rename(inputs / INPUT_FOLDER)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        connection.sendall(b"\1")


def _accept() -> socket.socket:
    with listen_at(Path(os.environ["TRAINSHED_CHANNEL"])) as listener:
        listener.settimeout(_BEAT_SECONDS)
        deadline = time.monotonic() + SPARE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return listener.accept()[0]
            show_life()
    _leave()
