"""When the kernel's variables are saved, and what is known about them afterwards."""

import contextlib
import contextvars
import functools
import io
import os
import shutil
import sys
import threading
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainshed.kernel.job.notes import Notes
from trainshed.kernel.job.shell_settings import ShellSettings
from trainshed.kernel.link import EMPTY, Note
from trainshed.kernel.messages import Json
from trainshed.magic.line_magic import Kept, LineMagic
from trainshed.runtime.reach import is_library_path
from trainshed.state import Restored, Snapshots, progress, variables_of
from trainshed.state.errors import describe
from trainshed.state.moments import Moments
from trainshed.state.torch_rules import NO_GRAPH

# What a sleep loses of these holds nobody's work.
_HANDLES = ("an open file", "a widget", "a thread", "a lock that is held")
_MOST_RETRIES = 3


class Keeper:
    """Use it from the main thread, apart from the two `note_` methods.

    `save_again` is called, from any thread, when a save has failed that may work now.
    """

    def __init__(
        self, shell: Any, folder: Path, notes: Notes, save_again: Callable[[], None]
    ) -> None:
        self._shell = shell
        self._notes = notes
        self._save_again = save_again
        self._snapshots = Snapshots(folder / "snapshots", shell.user_ns, self._on_saved)
        self._empty_mark = folder / EMPTY
        self._progress = folder / progress.FOLDER
        self._shell_settings = ShellSettings(shell)
        self._moments = Moments(self._snapshots.saver, self._save_progress)
        self._magic = LineMagic.of(shell)
        self._magic.describe_saving = self._describe
        self._magic.try_again = self._try_again
        self.surroundings = self._snapshots.saver.surroundings
        self.names: list[str] = []
        self._changed = self._resting = False
        # The code that has run since the last save. None if there may have been other code too.
        self._ran: list[str] | None = None
        # That of the latest cell. NumPy and `decimal` keep their options there.
        self._context = contextvars.copy_context()
        self._cell = 0
        self._retries = 0
        # What the newest snapshot lacks, as lines for the user, and those that they have seen.
        self._unsaved: dict[str, str] = {}
        self._told: set[str] = set()

    def restore(self, orders: Note) -> Json:
        """Returns the report that the proxy puts into words."""
        report: Json = {
            "cell": None,
            "restored": [],
            "imports": [],
            "lines": [],
            "whole": True,
            "problem": "",
        }
        if orders["fresh"]:
            self.forget()
        try:
            saved = self._snapshots.saved
            restored = self._restore(saved.label, orders) if saved else Restored()
            self._find_progress(saved.label if saved else {"cell": 0})
        except Exception as error:
            return report | {"problem": describe(error)}
        self.names = restored.names
        self._told = set(restored.changed)
        lines = restored.differences()
        if self._snapshots.unloaded:
            lines.append("What could not be loaded stays saved. `%trainshed recover` tries again.")
        new = [kept for kept in self._magic.kept if not saved or kept.cell > saved.label["cell"]]
        return report | {
            "cell": saved and saved.label["cell"],
            "restored": restored.names,
            "imports": [n for n in restored.names if _is_import(self._shell.user_ns.get(n))],
            "lines": lines + [kept.offer() for kept in new[-1:]],
            "whole": not new and not restored.differences(apart_from=NO_GRAPH),
        }

    def _restore(self, label: Json, orders: Note) -> Restored:
        if orders["gives_up"]:
            return self._snapshots.restore(all_left_out="the kernel died at each try")
        self._on_loading([])
        with contextlib.redirect_stdout(io.StringIO()):
            lost = self._shell_settings.before_variables(label)
        restored = self._snapshots.restore(orders["leave_out"], self._on_loading)
        with contextlib.redirect_stdout(io.StringIO()):
            restored.lost |= lost | self._shell_settings.after_variables()
        return restored

    def _find_progress(self, label: Json) -> None:
        for cell, folder in sorted(self._progress_folders().items()):
            if (cell > label["cell"] or cell in label.get("kept", ())) and (
                found := progress.find(folder)
            ):
                bring = functools.partial(
                    progress.recover, folder, self._shell.user_ns, self.surroundings
                )
                self._magic.kept.append(Kept(cell, *found, bring))

    def _progress_folders(self) -> dict[int, Path]:
        return {int(folder.name): folder for folder in self._progress.glob("[0-9]*")}

    def forget(self) -> None:
        for folder in (self._snapshots.store.folder, self._progress):
            shutil.rmtree(folder, ignore_errors=True)

    def before_cell(self, code: str, *, visible: bool) -> None:
        self.save()
        self._snapshots.saver.look_ahead(code)
        if not visible:
            return
        self._cell = self._shell.execution_count
        self._moments.begin_cell()

    def after_cell(self) -> None:
        self._moments.end_cell()
        self._snapshots.saver.end_cell()
        self._context = contextvars.copy_context()

    def note_change(self, code: str | None = None) -> None:
        """`code` is what has run, if that is known."""
        self._changed, self._resting, self._retries = True, False, 0
        source = None
        with contextlib.suppress(Exception):
            source = code and self._shell.transform_cell(code)
        self._shell_settings.note(source or "")
        self._ran = [*self._ran, source] if source and self._ran is not None else None

    def note_unsaved_code(self) -> None:
        """Some code has run that is no reason to save now, but may have reached the GPU."""
        self._ran = None

    def save(self) -> None:
        """Fixes the state, if it has changed. It may reach the disk later."""
        if not self._changed:
            return
        ran, self._ran, self._changed = self._ran, [], False
        if (names := sorted(variables_of(self._shell.user_ns))) != self.names:
            self.names = names
            self._notes.send("variables", names=names)
        with contextlib.suppress(OSError):
            if names or self._snapshots.unloaded:
                self._empty_mark.unlink(missing_ok=True)
            else:
                self._empty_mark.parent.mkdir(exist_ok=True, mode=0o700)
                self._empty_mark.touch()
        label = self._shell_settings.label() | {
            "cell": self._shell.execution_count - 1,
            "kept": [kept.cell for kept in self._magic.kept],
        }
        self._context.copy().run(self._snapshots.save, label, ran)
        self._tell_of_savers()

    def may_sleep(self, why: str) -> bool:
        """Saves once more. `why` is "idle", "lease" or "shutdown", which asks the least; or
        "rest", after which the kernel lives on with its GPU memory parked."""
        # A thread may have changed something since the last cell. A resting kernel has no such
        # thread, and reading its tensors would wait for its GPU.
        if not self._resting:
            self.note_change()
            self._finish_saving()
        if why == "rest":
            self._resting = not _a_thread_runs_users_code()
            return self._resting
        saved = self._snapshots.saved
        if saved is None or self._snapshots.error:
            return False
        if why == "shutdown":
            return True
        lacks = [
            each for name, each in (saved.skipped | saved.partial).items() if name.isidentifier()
        ]
        if why == "lease":
            lacks = [each for each in lacks if not _is_only_handles(each)]
        if lacks or _a_thread_runs_users_code():
            return False
        # No exit handler will run, so nothing else would write out their buffers.
        for value in self._shell.user_ns.values():
            if issubclass(type(value), io.IOBase):
                with contextlib.suppress(Exception):
                    value.flush()
        return True

    def _finish_saving(self) -> None:
        self._snapshots.wait()
        while self._changed:
            self.save()
            self._snapshots.wait()

    def _save_progress(self, moment: str, seconds: float) -> None:
        folder, store = self._progress / str(self._cell), self._snapshots.store
        progress.save(self._snapshots.saver, folder, moment, seconds, store.lacking)
        self.note_unsaved_code()
        self._tell_of_savers()

    def _tell_of_savers(self) -> None:
        if processes := self._snapshots.saver.processes:
            self._notes.send("saving", processes=processes)

    def _on_saved(self, label: Json, problem: str | None) -> None:
        if problem:
            if self._snapshots.saver.should_retry and self._retries < _MOST_RETRIES:
                self._retries += 1
                self._changed = True
                self._save_again()
            else:
                self._tell({problem: f"the variables could not be saved: {problem}"})
            return
        if saved := self._snapshots.saved:
            lines = {
                name: f"Not being saved: {name} ({why})" for name, why in saved.skipped.items()
            }
            self._unsaved = lines | {
                n: f"Saved only in part: {n} ({why})" for n, why in saved.partial.items()
            }
            self._tell(self._unsaved, "A crash would lose that. `%trainshed status` lists it all.")
        for cell, folder in self._progress_folders().items():
            if cell <= label["cell"] and cell not in label["kept"]:
                shutil.rmtree(folder, ignore_errors=True)

    def _tell(self, lines: dict[str, str], *closing: str) -> None:
        """Those whose keys are new. The proxy shows them in the first cell that a person sees."""
        if news := [line for key, line in lines.items() if key not in self._told]:
            self._told |= lines.keys()
            self._notes.send("notice", lines=[*news, *closing])

    def _describe(self) -> list[str]:
        self._snapshots.wait()
        saved = self._snapshots.saved
        state = (
            f"Its variables are saved as they were after In[{saved.label['cell']}]."
            if saved
            else "Nothing has been saved yet."
        )
        lines = [f"This kernel is job {os.environ['TRAINSHED_JOB_ID']}. {state}"]
        if error := self._snapshots.error:
            lines.append(f"The latest save failed: {error}")
        unloaded = self._snapshots.unloaded.items()
        return [
            *lines,
            *self._unsaved.values(),
            *(f"Saved, but not loaded: {name} ({why})" for name, why in unloaded),
        ]

    def _try_again(self) -> Restored | None:
        return self._snapshots.try_again() if self._snapshots.unloaded else None

    def _on_loading(self, names: list[str]) -> None:
        self._notes.send("restoring", names=names)


def _a_thread_runs_users_code() -> bool:
    """Apart from daemons, which nobody waits for."""
    frames = sys._current_frames()
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    stacks = (frames.get(thread.ident or 0) for thread in others if not thread.daemon)
    files = (
        frame.f_code.co_filename for top in stacks if top for frame, _ in traceback.walk_stack(top)
    )
    return not all(map(is_library_path, files))


def _is_only_handles(fault: str) -> bool:
    kinds = fault.removeprefix("it is ").removeprefix("it holds ")
    return set(kinds.split(", and ")).issubset(_HANDLES)


def _is_import(value: Any) -> bool:
    # By type, since a lazy proxy acts on any other question.
    if issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
        return bool(value.__module__ != "__main__")
    return issubclass(type(value), types.ModuleType)
