"""Starts the user's own server, taking turns with every other client, the CLI included."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainshed.errors import ServerUnavailable
from trainshed.rpc.local_socket import is_listening

# How long to wait for a server that holds the lock to start listening, or to finish exiting.
_LOCK_HOLDER_PATIENCE = 60
_EXIT_ALREADY_RUNNING = 3
_OR_NAME_ONE = "name a server with TRAINSHED_SERVER"


def is_alive(home: Path) -> bool:
    import fcntl

    try:
        with open(home / "server.lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def has_crashed(home: Path) -> bool:
    # In this order: a server that is stopping still has its socket, until just before it exits.
    return not is_alive(home) and (home / "server.sock").exists()


def ensure_running(home: Path) -> None:
    socket = str(home / "server.sock")
    if is_listening(socket):
        return
    # A notebook often runs in an environment that was never activated.
    program = shutil.which("trainshed-server") or shutil.which(
        "trainshed-server", path=os.path.dirname(sys.executable)
    )
    if program is None:
        raise ServerUnavailable(
            f"no server is running at {socket}, and trainshed-server is not on PATH; "
            f"install it (it needs Linux), or {_OR_NAME_ONE}"
        )
    try:
        _start_in_turn(program, home, socket)
    except ServerUnavailable:
        raise
    except OSError as error:
        raise ServerUnavailable(f"cannot start the server: {error}") from None


def _start_in_turn(program: str, home: Path, socket: str) -> None:
    import fcntl

    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(home / "start.lock", os.O_RDWR | os.O_CREAT, 0o600)) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        deadline = time.monotonic() + _LOCK_HOLDER_PATIENCE
        # The lock may be held on another machine, which the server itself can tell.
        is_first = True
        while time.monotonic() < deadline:
            if is_listening(socket) or (
                (is_first or not is_alive(home)) and _launch(program, home)
            ):
                return
            is_first = False
            time.sleep(0.01)
    raise ServerUnavailable(
        f"a server has held {home / 'server.lock'} for a minute without listening; "
        f"see {home / 'server.log'}"
    )


def _launch(program: str, home: Path) -> bool:
    """False if another server was first."""
    environment = {name: value for name, value in os.environ.items() if name != "TRAINSHED_TOKEN"}
    # A file, unlike a pipe, needs no end-of-file from the child's descendants.
    with tempfile.TemporaryFile() as output:
        status = subprocess.call(
            [program, "--detach", "--saved-settings"],
            env=environment | {"TRAINSHED_HOME": str(home)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # It belongs to no one client, so it shares no Ctrl-C.
        )
        if status in (0, _EXIT_ALREADY_RUNNING):
            return status == 0
        output.seek(0)
        why = output.read(64 << 10).decode(errors="replace").strip()
    ending = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
    why = why.removeprefix("trainshed-server: ") or f"it {ending}; see {home / 'server.log'}"
    raise ServerUnavailable(f"cannot start the server: {why}")
