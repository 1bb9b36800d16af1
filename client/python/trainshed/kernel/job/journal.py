"""The source of every cell so far, kept across the kernel's lives.

A restored function still names the made-up file that its cell was compiled as. Without the source,
tracebacks would be blank and `inspect.getsource` would fail, and with it AutoGraph and TorchScript.
"""

import contextlib
import json
import linecache
from pathlib import Path
from typing import Any, NamedTuple


class Entry(NamedTuple):
    file: str
    number: int
    # After IPython has rewritten the magics, and before.
    source: str
    raw: str

    @property
    def name(self) -> str:
        return f"Cell In[{self.number}]"


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def add(self, entry: Entry) -> None:
        # A full disk must not stop the cell that would empty it.
        with contextlib.suppress(OSError), self._path.open("a") as file:
            # The line before may have been cut short.
            file.write("\n" + json.dumps(entry))

    def replay(self, shell: Any, next_count: int | None) -> list[Entry]:
        """Gives a new shell the earlier cells' sources, `In`, and the next cell's number.

        With no `next_count`, that follows the last cell.
        """
        entries = []
        with contextlib.suppress(FileNotFoundError):
            for line in self._path.read_text().splitlines():
                with contextlib.suppress(ValueError):
                    entries.append(Entry(*json.loads(line)))
        for entry in entries:
            lines = [line + "\n" for line in entry.source.splitlines()]
            linecache.cache[entry.file] = (len(entry.source), None, lines, entry.file)
            shell.compile._filename_map[entry.file] = entry.number
        # What a cell compiles while it runs, as %time does, has the same number and comes later.
        cells = {entry.number: entry for entry in reversed(entries)}
        next_count = next_count or max(cells, default=0) + 1
        for number in range(1, next_count):
            cell = cells.get(number, Entry("", number, "", ""))
            shell.history_manager.store_inputs(number, cell.source, cell.raw)
        shell.execution_count = next_count
        return entries
