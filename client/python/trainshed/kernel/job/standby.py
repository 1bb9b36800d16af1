"""How a kernel tells a spare what to import, and how a kernel waits until it is wanted."""

import contextlib
import os
import pickle
import select
import sys
from pathlib import Path

from trainshed.files.temporary import replacing_file
from trainshed.kernel.job.notes import Notes
from trainshed.kernel.link import Note
from trainshed.state import budget, settings, warm
from trainshed.state.surroundings import Surroundings

# The most that the frameworks' imports are taken to hold.
_MOST_IMPORT_BYTES = 600 << 20


class Standby:
    def __init__(self, path: Path, notes: Notes, surroundings: Surroundings) -> None:
        self._path = path
        self._notes = notes
        self._surroundings = surroundings
        self._modules_told = 0

    def tell_of_imports(self) -> None:
        if len(sys.modules) == self._modules_told or warm.FRAMEWORKS.isdisjoint(sys.modules):
            return
        room = budget.room()
        if room is not None and room < 2 * min(budget.own_bytes(), _MOST_IMPORT_BYTES):
            return
        self._modules_told = len(sys.modules)
        variables = settings.variables_for(settings.capture()[0])
        with contextlib.suppress(OSError):
            with replacing_file(self._path, 0o600) as file:
                pickle.dump((self._surroundings.changes(), variables, warm.libraries()), file)
            self._notes.send("imports")

    def wait_for_orders(self, spare: warm.Spare | None) -> Note:
        while True:
            if orders := [
                note["orders"] for note in self._notes.receive() if note["kind"] == "begin"
            ]:
                break
            if self._notes.closed:
                os._exit(1)
            if spare:
                self._import_ahead(spare)
            select.select([self._notes.socket], [], [])
        if spare:
            if not spare.take_up_work():
                os._exit(0)
            self._surroundings.reset()
        self._notes.send("begun")
        first: Note = orders[0]
        return first

    def _import_ahead(self, spare: warm.Spare) -> None:
        """As the kernel was when it imported them: a library may read a variable only then."""
        changes, variables, libraries = pickle.loads(self._path.read_bytes())
        self._surroundings.reset()
        self._surroundings.apply(changes)
        os.environ.update(variables)
        spare.import_ahead(libraries)
