"""The real kernel: ipykernel, which also saves its variables and keeps the agent informed."""

import contextlib
import faulthandler
import json
import os
import random
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import zmq
from ipykernel.iostream import OutStream
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from trainshed.kernel.job.interrupts import Interrupts, in_main_thread
from trainshed.kernel.job.journal import Entry, Journal
from trainshed.kernel.job.keeper import Keeper
from trainshed.kernel.job.last_words import LastWords, topic_of
from trainshed.kernel.job.notes import Notes
from trainshed.kernel.job.standby import Standby
from trainshed.kernel.link import ATTACH, KERNEL_FOLDER, Note
from trainshed.kernel.messages import Json
from trainshed.magic.line_magic import LineMagic, refuse
from trainshed.state import warm

# A widget's callback can change variables too, but a slider sends a message for each step.
_SAVE_AFTER_COMM = 1.0


class Stream(OutStream):
    """stdout or stderr, whose last words outlive the process."""

    _last_words: LastWords | None = None

    def keep_last_words(self, ring: int) -> None:
        self.flush()
        self.topic = topic_of(self.name)
        self._writing = threading.RLock()
        self._last_words = LastWords(ring)
        os.close(ring)
        os.register_at_fork(after_in_child=self._leave_ring_to_parent)

    def write(self, string: str) -> int:
        if self._last_words is None:
            super().write(string)
        else:
            with self._writing:
                super().write(string)
                self._last_words.write(string)
        return len(string)

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2

    def _leave_ring_to_parent(self) -> None:
        self._last_words = None
        self.topic = f"stream.{self.name}".encode()


class Kernel(IPythonKernel):
    shell: Any

    def take_over(
        self, settings: Note, folder: Path, notes: Notes, spare: warm.Spare | None
    ) -> None:
        """Waits until it is wanted, and carries on from the kernel's earlier lives."""
        self._notes = notes
        self._keeper = Keeper(self.shell, folder, notes, self._save_soon)
        self._standby = Standby(Path(settings["imports"]), notes, self._keeper.surroundings)
        orders = self._standby.wait_for_orders(spare)
        # The notebook gets a folder of its own, which a callback may empty as it likes.
        checkpoints = Path(orders["checkpoint_dir"] or folder.with_name("notebook")).absolute()
        checkpoints.mkdir(parents=True, exist_ok=True)
        self._keeper.surroundings.provide("TRAINSHED_CHECKPOINT_DIR", str(checkpoints))
        self._code = ""
        LineMagic.of(self.shell).commands |= {"attach": self._attach, "fetch": self._fetch}
        self._running_cells = 0
        # Held to save, and to change the count above, which subshells' threads do too.
        self._between_cells = threading.Lock()
        self._rings = {
            stream: settings["descriptors"][stream.name]
            for stream in (sys.stdout, sys.stderr)
            if isinstance(stream, Stream)
        }
        self._next_is_cell = False
        self._interrupts = Interrupts(self.shell)
        self._comm_timer: object = None
        journal = Journal(folder / "cells.jsonl")
        if orders["fresh"]:
            journal.clear()
        entries = journal.replay(self.shell, orders["next_count"])
        notes.send("cells", names={entry.file: entry.name for entry in entries})
        # The running cell was interrupted while it was paused for memory.
        self._out_of_memory = False
        self._report = self._keeper.restore(orders)
        self._record_cells(journal)
        self._handle_comm_message = self.shell_handlers["comm_msg"]
        self.shell_handlers["comm_msg"] = self._on_comm_message

    def _record_cells(self, journal: Journal) -> None:
        """Each is recorded as it is compiled, before it can crash."""
        cache = self.shell.compile.cache

        def record(transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
            file: str = cache(transformed_code, number, raw_code)
            entry = Entry(file, number, transformed_code, raw_code or transformed_code)
            self._notes.send("cells", names={file: entry.name})
            journal.add(entry)
            return file

        # ipykernel 6 takes no compiler class but its own.
        self.shell.compile.cache = record

    def start(self) -> None:
        super().start()
        self.io_loop.add_handler(self._notes.socket, self._on_notes, self.io_loop.READ)
        count = self.shell.execution_count
        self._notes.send(
            "ready", report=self._report, next_count=count, variables=self._keeper.names
        )
        self.io_loop.call_later(_SAVE_AFTER_COMM, self._standby.tell_of_imports)

    @property
    def banner(self) -> str:  # type: ignore[override]
        # IPython draws a tip for it, which must not move the user's seeded numbers on.
        state = random.getstate()
        try:
            return str(self.shell.banner)
        finally:
            random.setstate(state)

    def _attach(self, words: list[str]) -> list[str]:
        """The proxy has done it by now, and has said what came of it."""
        if not ATTACH.fullmatch(self._code):
            refuse("put `%trainshed attach ID` in a cell by itself; `trainshed list` has the IDs")
        return []

    def _fetch(self, patterns: list[str]) -> list[str]:
        self._notes.send("fetch", patterns=patterns)
        return []

    def should_handle(self, stream: Any, msg: Json, idents: Any) -> bool:
        if in_main_thread():
            self._next_is_cell = msg["header"]["msg_type"] == "execute_request"
        return True

    def pre_handler_hook(self) -> None:
        if self._next_is_cell and in_main_thread():
            self.saved_sigint_handler = self._interrupts.begin_cell()
        else:
            super().pre_handler_hook()

    async def execute_request(self, stream: Any, ident: Any, parent: Json) -> None:
        # Not before now, when the agent is sure to be getting all that is printed.
        while self._rings:
            Stream.keep_last_words(*self._rings.popitem())
        self._notes.send("accepted", request=parent["header"]["msg_id"])
        await super().execute_request(stream, ident, parent)

    async def do_execute(
        self,
        code: str,
        silent: bool,
        store_history: bool = True,
        user_expressions: Json | None = None,
        allow_stdin: bool = False,
        **options: Any,
    ) -> Json:
        count = self.shell.execution_count
        with self._between_cells:
            if is_main := in_main_thread() and not self._running_cells:
                self._code = code
                self._keeper.before_cell(code, visible=store_history and not silent)
            self._running_cells += 1
        self._notes.send("running")
        try:
            try:
                reply: Json = await super().do_execute(
                    code, silent, store_history, user_expressions, allow_stdin, **_taken(options)
                )
            finally:
                self._interrupts.leave_code()
                if is_main:
                    self._keeper.after_cell()
        except KeyboardInterrupt:
            if store_history and not silent and self.shell.execution_count == count:
                self.shell.history_manager.store_inputs(count, code)
                self.shell.execution_count += 1
            reply = self._interrupted_reply()
        finally:
            if in_main_thread():
                self._on_notes()
            with self._between_cells:
                self._running_cells -= 1
            self._notes.send("done")
        # Saving takes memory, and what is left must go to the cell that frees some.
        out_of_memory, self._out_of_memory = self._out_of_memory, False
        if out_of_memory:
            self._keeper.note_unsaved_code()
        elif code.strip():
            self._keeper.note_change(code)
            self._save_soon()
        return reply

    def _save_soon(self) -> None:
        self.io_loop.add_callback(self._save_if_idle)

    def do_history(self, hist_access_type: str, *args: Any, **options: Any) -> Any:
        reply = super().do_history(hist_access_type, *args, **options)
        if hist_access_type == "range" and (session := options.get("session") or 0) > 0:
            # IPython calls the current session 0, even when it was asked for by its number.
            reply["history"] = [(session, *entry[1:]) for entry in reply["history"]]
        return reply

    def _interrupted_reply(self) -> Json:
        error = {"ename": "KeyboardInterrupt", "evalue": "", "traceback": ["KeyboardInterrupt"]}
        self.send_response(self.iopub_socket, "error", error)
        return {"status": "error", "execution_count": self.shell.execution_count - 1, **error}

    def _on_comm_message(self, *arguments: Any) -> Any:
        self._keeper.note_unsaved_code()
        self.io_loop.add_callback(self._save_later)
        return self._handle_comm_message(*arguments)

    def _save_later(self) -> None:
        def save() -> None:
            self._keeper.note_change()
            self._save_if_idle()

        if self._comm_timer is not None:
            self.io_loop.remove_timeout(self._comm_timer)
        self._comm_timer = self.io_loop.call_later(_SAVE_AFTER_COMM, save)

    def _save_if_idle(self) -> None:
        # A subshell's cell, or one that awaits, would be caught half done. It saves when it ends.
        with self._between_cells:
            if not self._running_cells:
                # This waits for the cell's idle to be published, which saving would hold up.
                with contextlib.suppress(Exception):
                    sys.stdout.flush()
                self._keeper.save()
                self._standby.tell_of_imports()

    def _on_notes(self, *_: object) -> None:
        for note in self._notes.receive():
            if note["kind"] == "out_of_memory":
                self._out_of_memory = self._running_cells > 0
            if note["kind"] != "doze":
                continue
            if self._running_cells or not self._keeper.may_sleep(note["why"]):
                self._notes.send("awake")
            elif note["why"] == "shutdown":
                self._notes.send("saved")
            elif note["why"] == "rest":
                self._notes.send("resting")
            else:
                self._notes.send("retiring")
                # No exit handlers: they would delete temporary files that variables still name.
                os._exit(0)
        if self._notes.closed:
            os._exit(1)


def _taken(options: Json) -> Json:
    """Those of the options that this version of ipykernel knows."""
    known = IPythonKernel.do_execute.__kwdefaults__ or {}
    return {name: value for name, value in options.items() if name in known}


def main() -> None:
    settings = json.loads(Path(sys.argv.pop()).read_text())
    spare = warm.Spare() if settings["spare"] else None
    if not settings["own_hash_seed"]:
        del os.environ["PYTHONHASHSEED"]
    descriptors = settings["descriptors"]
    for descriptor in descriptors.values():
        os.set_inheritable(descriptor, False)
    faulthandler.enable(descriptors["stacks"])

    folder = Path(os.environ["TRAINSHED_CHECKPOINT_DIR"], KERNEL_FOLDER)
    folder.mkdir(parents=True, exist_ok=True)

    config = Config()
    config.Session.session = settings["session"]
    app = IPKernelApp.instance(
        config=config,
        kernel_class=Kernel,
        outstream_class=f"{__name__}.Stream",
        capture_fd_output=False,
        # With a parent it prints no advice on how to quit. It never polls process 1.
        parent_handle=1,
    )
    sys.argv = ["ipykernel_launcher", "-f", settings["connection"]]
    app.initialize()
    # While the agent cannot take output, it waits here instead of being dropped.
    app.iopub_thread.schedule(lambda: app.iopub_thread.socket.setsockopt(zmq.XPUB_NODROP, 1))
    notes = Notes(socket.socket(fileno=descriptors["notes"]))
    app.kernel.take_over(settings, folder, notes, spare)
    app.start()
