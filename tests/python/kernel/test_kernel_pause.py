"""A kernel that is paused for memory still answers."""

import pytest

LEAK = """
import time
held = []
for _ in range(100):
    held.append(b"x" * (16 << 20))
    time.sleep(0.05)
"""


@pytest.fixture
def notebook(shed, gate, open_notebook):
    """Beside a job that holds half the memory, and never ends."""
    shed.start("--host-memory=600M")
    shed.submit("--memory=300M", *gate.command)
    opened = open_notebook()
    opened.ok("kept = 5")
    return opened


def interrupt_once_paused(shed, notebook, code):
    cell = notebook.start(code)

    def is_stuck(job):
        full = job["attempts"][-1]["host_budget_bytes"] > 280 << 20
        return full and job["wait_reason"].startswith("paused")

    shed.wait_for(notebook.job_id, is_stuck)
    notebook.manager.interrupt_kernel()
    return notebook.finish(cell)


def test_an_interrupt_stops_the_cell_and_memory_can_then_be_freed(shed, notebook):
    assert interrupt_once_paused(shed, notebook, LEAK).error.startswith("KeyboardInterrupt")
    assert notebook.ok("print(len(held) > 5, kept); del held").stdout == "True 5\n"
    assert len(shed.status(notebook.job_id)["attempts"]) == 1


def test_a_cell_that_cannot_be_interrupted_ends_with_the_variables_restored(shed, notebook):
    cell = interrupt_once_paused(shed, notebook, "held = b'x' * (2 << 30)")
    assert cell.error.startswith("KernelDied")
    assert notebook.ok("print(kept)").stdout == "5\n"


def test_a_pause_that_nobody_interrupts_ends_with_the_variables_restored(shed, gate, open_notebook):
    shed.start("--host-memory=600M", "--pause-limit=1s")
    holder = shed.submit("--memory=300M", *gate.command)
    notebook = open_notebook()
    notebook.ok("kept = 5")
    assert f"job {holder} holds 300 MiB" in " ".join(notebook.run(LEAK).error.split())
    assert notebook.ok("print(kept)").stdout == "5\n"
