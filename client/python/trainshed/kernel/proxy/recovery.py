"""What the proxy knows of the kernel's variables from one life to the next, and says about them."""

from trainshed.kernel.link import Note
from trainshed.kernel.messages import Json
from trainshed.kernel.proxy import wording
from trainshed.kernel.proxy.events import Ended
from trainshed.kernel.proxy.narrator import Narrator
from trainshed.kernel.proxy.requests import Requests
from trainshed.units import list_of

# After this many deaths while restoring that no variable is to blame for, the kernel starts empty.
_MOST_RESTORES = 3
_CAUSES_FROM_OUTSIDE = ("killed", "worker_lost")


class Recovery:
    def __init__(self, requests: Requests, narrator: Narrator, *, fresh: bool) -> None:
        """With `fresh` the first kernel starts empty, whatever its job holds."""
        self._requests = requests
        self._narrator = narrator
        self._fresh = fresh
        # The next kernel is another notebook's, or goes on from one.
        self.attaching = False
        self._recovering = False
        self._restore_deaths = 0
        self._deadly: dict[str, str] = {}
        # What a loss would cost: the last cell that finished, and the variables after it.
        self.last_cell: int | None = None
        self.variables: list[str] = []

    def orders(self) -> Note:
        """For the next kernel, on what to restore."""
        return {
            "next_count": None if self.attaching else self._requests.next_count,
            "attaches": self.attaching,
            "fresh": self._fresh,
            "gives_up": self._restore_deaths >= _MOST_RESTORES,
            "leave_out": self._deadly,
        }

    def attach(self) -> None:
        self._narrator.drop("`%trainshed attach")
        self._start_over()
        self.attaching, self._fresh = True, False

    def on_ready(self, note: Note) -> None:
        report = note["report"]
        if "alive" in report:
            lines, whole = wording.attached_alive(note["variables"], busy=report["busy"]), True
        else:
            lines, whole = wording.recovery(report, self.last_cell)
        if self._recovering:
            self._narrator.end_recovery("Recovered.", lines, whole=whole)
        elif not whole or self.attaching:
            self._narrator.tell_next_cell(lines)
        self._requests.next_count = note["next_count"]
        self._start_over()
        self.last_cell, self.variables = report.get("cell"), note["variables"]
        self.attaching = self._fresh = False

    def after_death(self, ended: Ended) -> None:
        cell = self._requests.running
        is_seen = cell is not None and not cell.replied and not cell.message.is_hidden
        if not is_seen:
            self._narrator.tell_next_cell([f"The kernel died. {wording.diagnosis(ended)}"])

        def show_recovery() -> None:
            if cell and is_seen and not ended.final:
                self._narrator.start_recovery(cell.message)

        self._requests.fail_sent(wording.death("KernelDied", ended), show_recovery)
        if cell:
            self._requests.abort_cells()
        self._recovering = True

    def after_deadly_restore(self, ended: Ended, variables: list[str]) -> bool:
        """`variables` are those that were being loaded. Returns whether to try again."""
        if variables and ended.cause not in _CAUSES_FROM_OUTSIDE:
            self._deadly |= dict.fromkeys(variables, "restoring it killed the kernel")
            what = f"Restoring {list_of(variables)} killed the kernel."
        else:
            self._restore_deaths += 1
            what = "The kernel died while its variables were being restored."
        self._narrator.tell_next_cell([f"{what} {wording.diagnosis(ended)}"])
        if gives_up := self._restore_deaths > _MOST_RESTORES:
            self.after_failed_start(ended)
        return not gives_up

    def after_failed_start(self, ended: Ended) -> None:
        if self._recovering:
            lines = [f"A new kernel could not start. {wording.diagnosis(ended)}"]
            self._narrator.end_recovery("Not recovered.", lines, whole=False)
        self.fail_held_cells(wording.death("KernelCannotStart", ended))

    def fail_held_cells(self, error: Json) -> None:
        if cell := self._requests.first_held_cell:
            self._requests.held.remove(cell)
            self._narrator.catch_up(cell)
            self._requests.fail(cell, error)
            self._requests.abort_cells()

    def after_end_of_job(self, kept_by: str) -> None:
        """`kept_by` is the job that still has the variables, if one does."""
        if self.last_cell or self.variables:
            self._narrator.tell_next_cell([wording.loss(self.variables, kept_by)])
        self._start_over()
        self.attaching = False

    def _start_over(self) -> None:
        self.last_cell, self.variables = None, []
        self._recovering, self._restore_deaths, self._deadly = False, 0, {}
