"""A job's end of its channels."""

import os
import socket
from pathlib import Path


def listen_at(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    # The whole path may be too long for a socket's address.
    folder = os.open(path.parent, os.O_PATH)
    listener.bind(f"/proc/self/fd/{folder}/{path.name}")
    os.close(folder)
    listener.listen()
    return listener
