"""`%trainshed`, which the cell magic and the kernel both add to."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from trainshed.state import Restored, variables_of
from trainshed.state.inventory import Inventory
from trainshed.state.progress import Moment
from trainshed.units import list_of

_HELP = """Looks after the notebook's variables.

%trainshed status            what is not being saved, and what progress is kept
%trainshed recover [CELL]    bring back the progress of the latest cell that failed, or of In[CELL]
%trainshed attach ID         go on with the variables of an earlier kernel (in Trainshed's kernel)
%trainshed fetch [GLOB...]   bring large files from the kernel's folder (in Trainshed's kernel)
"""


@dataclass
class Kept:
    """The progress of a cell that failed."""

    cell: int
    moment: Moment
    names: list[str]
    bring: Callable[[], Restored]

    def offer(self, *, latest: bool = True) -> str:
        command = "%trainshed recover" + ("" if latest else f" {self.cell}")
        return (
            f"In[{self.cell}] had changed {list_of(self.names)}. That progress is kept, "
            f"{self.moment.describe()}. `{command}` brings it."
        )


def refuse(text: str) -> NoReturn:
    """IPython shows this without a traceback."""
    from IPython.core.error import UsageError

    raise UsageError(text)


class LineMagic:
    def __init__(self, shell: Any) -> None:
        # Oldest first.
        self.kept: list[Kept] = []
        # Each takes the words after its name, and returns lines to print.
        self.commands: dict[str, Callable[[list[str]], list[str]]] = {
            "status": self._status,
            "recover": self._recover,
            "attach": _only_in_kernel,
            "fetch": _only_in_kernel,
        }
        self.describe_saving: Callable[[], list[str]] = self._describe_travel
        # Loads what could not be loaded before. None if there is nothing of the kind.
        self.try_again: Callable[[], Restored | None] = lambda: None
        self._shell = shell

        def trainshed(line: str) -> None:
            try:
                command, *words = shlex.split(line, comments=True) or [""]
            except ValueError as error:
                refuse(f"the line cannot be read: {error}")
            if command not in self.commands:
                refuse(f"%trainshed takes one of these:\n{_HELP.partition(chr(10) * 2)[2]}")
            for text in self.commands[command](words):
                print(text)

        trainshed.__doc__ = _HELP
        vars(trainshed)["line_magic"] = self
        shell.register_magic_function(trainshed, "line")

    @staticmethod
    def of(shell: Any) -> "LineMagic":
        return getattr(shell.find_line_magic("trainshed"), "line_magic", None) or LineMagic(shell)

    def _status(self, words: list[str]) -> list[str]:
        if words:
            refuse("%trainshed status takes no more words")
        offers = [each.offer(latest=each is self.kept[-1]) for each in self.kept]
        return self.describe_saving() + offers

    def _describe_travel(self) -> list[str]:
        namespace = self._shell.user_ns
        scans = Inventory(variables_of(namespace), namespace).scans
        lines = [
            f"Cannot travel: {name} ({scan.fault})" for name, scan in scans.items() if scan.fault
        ]
        return lines or ["Every variable can go with a %%trainshed cell."]

    def _recover(self, words: list[str]) -> list[str]:
        wanted = [
            each
            for each in self.kept
            if not words or words in ([str(each.cell)], [f"In[{each.cell}]"])
        ]
        if words and not wanted:
            cells = list_of([f"In[{each.cell}]" for each in self.kept]) or "no cell"
            refuse(f"no progress is kept of {' '.join(words)}; there is some of {cells}")
        lines = []
        if not words and (restored := self.try_again()):
            lines += [f"Restored {list_of(restored.names)}."] if restored.names else []
            lines += restored.differences()
        if wanted:
            kept = wanted[-1]
            try:
                restored = kept.bring()
            except OSError as error:
                refuse(f"the progress of In[{kept.cell}] cannot be read: {error}")
            if restored.names:
                names = list_of(restored.names)
                lines.append(f"Recovered {names} from In[{kept.cell}], {kept.moment.describe()}.")
            lines += restored.differences()
            if not restored.unloaded:
                self.kept.remove(kept)
        return lines or refuse("there is nothing to recover: no cell has left any progress")


def _only_in_kernel(words: list[str]) -> NoReturn:
    refuse('this needs the kernel "Python 3 (Trainshed)": python -m trainshed install-kernel')
