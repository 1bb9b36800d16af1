"""What the proxy says in a notebook."""

import html
import re
import textwrap
from collections.abc import Sequence

from trainshed.kernel.link import Note
from trainshed.kernel.messages import Json
from trainshed.kernel.proxy.events import Ended
from trainshed.units import count_of, list_of

# Front ends break a longer line in the middle of a word.
_WIDTH = 88
_BOLD_RED = "\x1b[1;31m"
_PLAIN = "\x1b[0m"


def error(name: str, text: str, details: Sequence[str] = ()) -> Json:
    lines = [f"{_BOLD_RED}{name}{_PLAIN}: {text}", *details]
    return {"ename": name, "evalue": text, "traceback": lines}


def death(name: str, ended: Ended) -> Json:
    """The diagnosis, as a cell's error."""
    details = textwrap.wrap(ended.advice, _WIDTH, break_on_hyphens=False)
    details += [f"  - {_with_cell_lines(line)}" for line in ended.evidence]
    return error(name, diagnosis(ended), details)


def diagnosis(ended: Ended) -> str:
    if ended.cause == "none":
        return "The kernel's process exited by itself."
    summary = re.sub("^The job ", "The kernel ", _with_cell_lines(ended.summary))
    return f"{summary} [{ended.cause}]" if ended.cause else summary


def recovery(report: Note, last_cell: int | None) -> tuple[list[str], bool]:
    """Says what a new kernel has, and whether that is all that the notebook's cells made."""
    cell, imports = report["cell"], report["imports"]
    restored = [name for name in report["restored"] if name not in imports]
    if report["problem"]:
        return [f"The variables could not be restored: {report['problem']}"], False
    if cell is None:
        lines = ["The new kernel starts empty: no variables had been saved yet.", *report["lines"]]
        return lines, report["whole"] and not last_cell
    moment = f"after In[{cell}]" if cell else "before the first cell"
    if restored or imports:
        parts = [list_of(restored)] if restored else []
        parts += [count_of(len(imports), "import")] if imports else []
        lines = [
            f"Restored {', with '.join(parts)}, as {_it_or_they(report['restored'])} {moment}."
        ]
    elif report["whole"]:
        lines = [f"Went back to the state {moment}. There was no variable to restore."]
    else:
        lines = [f"Went back to the state {moment}. The new kernel starts empty."]
    behind = last_cell is not None and cell < last_cell
    if behind:
        cells = f"In[{cell + 1}] to " if cell + 1 != last_cell else ""
        lines.append(f"What {cells}In[{last_cell}] did had not been saved yet, and is lost.")
    return lines + report["lines"], report["whole"] and not behind


def attached_alive(variables: Sequence[str], *, busy: bool) -> list[str]:
    lines = [f"Attached to the running kernel, which has {list_of(variables) or 'no variables'}."]
    return lines + ["A cell is still running there. Its output follows."] * busy


def loss(variables: Sequence[str], kept_by: str) -> str:
    if variables and kept_by:
        offer = f" `%trainshed attach {kept_by}` brings back {list_of(variables)}."
    else:
        offer = f" These variables are lost: {list_of(variables, 100)}." if variables else ""
    return f"The new kernel starts empty.{offer}"


def notice(lines: Sequence[str]) -> str:
    return "".join(f"trainshed: {line}\n" for line in lines)


def banner(title: str, lines: Sequence[str], colour: str) -> Json:
    """A display's data. Its colours are JupyterLab's, so that it suits either theme."""
    body = "<br>".join(html.escape(line) for line in lines)
    page = (
        f'<div style="border-left:4px solid {colour};padding:6px 12px;margin:4px 0;'
        f'background:var(--jp-layout-color1,transparent);line-height:1.5">'
        f"<b>{html.escape(title)}</b> {body}</div>"
    )
    return {"text/plain": f"{title} " + "\n".join(lines), "text/html": page}


def _it_or_they(variables: Sequence[str]) -> str:
    return "it was" if len(variables) == 1 else "they were"


def _with_cell_lines(text: str) -> str:
    return re.sub(r"(Cell In\[\d*\]):(\d+)", r"\1, line \2", text)
