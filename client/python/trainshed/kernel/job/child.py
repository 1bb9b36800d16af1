"""The real kernel as the agent sees it: a process, its pipes and its sockets."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import zmq

from trainshed.kernel.job.last_words import LastWords
from trainshed.kernel.job.native_output import NativeOutput
from trainshed.kernel.job.notes import Notes
from trainshed.kernel.job.savers import Savers
from trainshed.kernel.link import Lane, Note

STREAMS = ("stdout", "stderr")
_PORTS = {"shell": 1, "control": 2, "stdin": 3, "iopub": 4, "hb": 5}


class Child:
    def __init__(self, session: str, scratch: Path, hash_seed: int, *, spare: bool = False) -> None:
        """Starts a kernel, which waits for `begin`. `scratch` is made anew for its sockets."""
        self.is_spare = spare
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        # Both processes have the folder under this number, which makes a short address.
        self._folder = folder = os.open(scratch, os.O_PATH)
        self._address = f"/proc/self/fd/{folder}/socket"
        # No key: only the owner can enter the folder.
        connection = {"transport": "ipc", "ip": self._address, "key": ""}
        ports = {f"{name}_port": port for name, port in _PORTS.items()}
        (scratch / "kernel.json").write_text(json.dumps(connection | ports))

        self.cell_names: dict[str, str] = {}
        self.outputs = {
            "stdout": NativeOutput(1, self.cell_names),
            "stderr": NativeOutput(2, self.cell_names),
            # For the diagnosis alone: in a cell, a dozen threads' stacks would bury it.
            "stacks": NativeOutput(2, self.cell_names),
        }
        rings = {name: _nameless_file(scratch) for name in STREAMS}
        self.last_words = {name: LastWords(ring) for name, ring in rings.items()}
        # By topic, how much of the text that is also in those rings has come as messages.
        self.relayed: Counter[bytes] = Counter()
        ours, theirs = socket.socketpair()
        self.notes = Notes(ours)
        given = {"notes": theirs.detach(), "stacks": self.outputs["stacks"].writer, **rings}
        settings = {
            "session": session,
            "descriptors": given,
            "connection": str(scratch / "kernel.json"),
            "spare": spare,
            # Where the kernel says what a spare should import.
            "imports": str(scratch.with_name("kernel-imports")),
            "own_hash_seed": "PYTHONHASHSEED" in os.environ,
        }
        (scratch / "settings.json").write_text(json.dumps(settings))

        # The proxy's parent is none of this kernel's business.
        environment = {k: v for k, v in os.environ.items() if k != "JPY_PARENT_PID"}
        # With the same in every life, sets and hashes of strings stay as they were.
        environment.setdefault("PYTHONHASHSEED", str(hash_seed))
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("start.py"), scratch / "settings.json"],
            stdout=self.outputs["stdout"].writer,
            stderr=self.outputs["stderr"].writer,
            env=environment,
            pass_fds=[folder, *given.values()],
            # An interrupt is for the kernel and what it starts, not for the agent.
            start_new_session=True,
        )
        self.savers = Savers(self.process.pid, int(os.environ["TRAINSHED_HOST_BUDGET_BYTES"]))
        for descriptor in (*given.values(), *(self.outputs[name].writer for name in STREAMS)):
            os.close(descriptor)
        self.sockets: dict[Lane, zmq.Socket[bytes]] = {}

    def begin(self, orders: Note) -> None:
        """`orders` are the proxy's, on what to restore."""
        self.notes.send("begin", orders=orders)

    def close(self) -> None:
        """Ends it, and all that it has started and not set apart."""
        self.signal_all(signal.SIGKILL)
        self.process.wait()
        for end in self.sockets.values():
            end.close(linger=0)
        self.notes.socket.close()
        for descriptor in (self._folder, *(output.reader for output in self.outputs.values())):
            os.close(descriptor)

    def signal_all(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def connect(self) -> None:
        """Call once the kernel listens."""
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        for lane in (Lane.STDIN, Lane.IOPUB, Lane.CONTROL, Lane.SHELL):
            end = context.socket(zmq.SUB if lane is Lane.IOPUB else zmq.DEALER)
            if lane is Lane.IOPUB:
                end.subscribe(b"")
            else:
                # The kernel asks for input at the identity that sent the cell.
                end.identity = b"agent"
                end.sndhwm = 0
            end.connect(f"ipc://{self._address}-{_PORTS[lane.name.lower()]}")
            self.sockets[lane] = end

    def interrupt(self) -> None:
        self.savers.release()
        self.signal_all(signal.SIGINT)
        # For a cell that awaits, ipykernel's handler leaves work for an event loop that is asleep.
        self.notes.stir()


def _nameless_file(folder: Path) -> int:
    # After a kill in between, the next life makes the folder anew.
    descriptor = os.open(folder / "ring.tmp", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    (folder / "ring.tmp").unlink()
    return descriptor
