"""A kernel's variables, and a cell that is running, outlive the notebook that started them."""

import os
import re
import signal
import sys

import pytest

from harness import is_alive, kill, wait_until
from kernel_driver import TIMEOUT, Notebook, install_kernel
from relay import Relay


def start_waiting_cell(notebook, gate):
    notebook.ok("import os; kept = 5")
    cell = notebook.start(f"open({str(gate)!r}).read(); trained = True; print('done')")
    gate.wait_for_job()
    return cell


def attach_as_offered(notebook):
    hidden = notebook.run("pass", store_history=False)
    assert hidden.stderr == ""
    offer = re.search(r"`(%trainshed attach \d+)`", notebook.ok("pass").stderr)
    return notebook.start(offer[1])


def test_a_notebook_that_was_closed_is_offered_its_variables(open_notebook):
    first = open_notebook()
    first.ok("kept = [5]\ndef grow(): kept.append(6)")
    first.close()
    first.shed.wait_for("1", lambda job: job["state"] == "cancelled")

    second = open_notebook()
    attached = second.finish(attach_as_offered(second))
    assert "Restored grow and kept, as they were after In[1]" in attached.stderr
    after = second.run("grow(); kept, In[1][:4]")
    assert (after.value, after.reply["execution_count"]) == ("([5, 6], 'kept')", 3)
    wait_until(lambda: len(second.shed.json("list")) == 1)

    second.manager.restart_kernel()
    second.client.wait_for_ready(TIMEOUT)
    fresh = second.run("'kept' in dir()")
    assert (fresh.value, fresh.stderr) == ("False", "")


@pytest.mark.parametrize("end", ["killed", "shut down"])
def test_a_busy_cell_goes_on_and_the_next_notebook_gets_its_output(open_notebook, gate, end):
    first = open_notebook("--lease", "1s")
    start_waiting_cell(first, gate)
    kill(first.pid) if end == "killed" else first.close()

    second = open_notebook("--lease", "1s")
    attaching = attach_as_offered(second)
    second.wait_until(lambda: "A cell is still running there" in attaching.stderr)
    gate.open()
    assert second.finish(attaching).stdout == "done\n"
    after = second.run("kept, trained")
    assert (after.value, after.reply["execution_count"]) == ("(5, True)", 4)
    assert len({message["header"]["session"] for message in second.published}) == 1
    assert len(second.shed.status("1")["attempts"]) == 1


def test_a_lease_lets_the_cell_finish_and_then_frees_the_memory(open_notebook, gate):
    first = open_notebook("--lease", "1s")
    kernel = int(first.run("import os; log = open('log', 'w'); log.write('x'); os.getpid()").value)
    start_waiting_cell(first, gate)
    kill(first.pid)
    gate.open()
    first.shed.wait_for("1", lambda job: job["state"] == "cancelled")
    assert not is_alive(kernel)
    assert (first.shed.workdir / "log").read_text() == "x"

    second = open_notebook()
    assert second.finish(attach_as_offered(second)).stdout == "done\n"
    assert second.run("trained").value == "True"


def test_a_lease_does_not_end_a_kernel_that_has_the_only_copy(open_notebook):
    first = open_notebook("--lease", "1s")
    first.ok("""
        import pathlib
        class Witness:
            def __reduce__(self):
                pathlib.Path("saved").touch()
                return int, ()
        rows, witness = (n for n in [7]), Witness()
    """)
    first.ok("%trainshed status")
    first.ok("%trainshed status")
    saved = first.shed.workdir / "saved"
    wait_until(lambda: list(first.shed.home.rglob("snapshot-3")))
    saved.unlink()
    kill(first.pid)
    wait_until(saved.exists)
    second = open_notebook()
    second.finish(attach_as_offered(second))
    assert second.run("next(rows)").value == "7"


def test_a_laptop_that_slept_past_the_lease_finds_its_cell_done(shed, gate):
    shed.start()
    with Relay(shed.home) as relay:
        shed.env["TRAINSHED_TOKEN"] = relay.token
        install_kernel(shed, "--server", relay.address, "--lease", "1s", "--python", sys.executable)
        notebook = Notebook(shed)
        del shed.env["TRAINSHED_TOKEN"]
        try:
            cell = start_waiting_cell(notebook, gate)
            behind = notebook.start("kept, trained")
            os.kill(notebook.pid, signal.SIGSTOP)
            relay.cut_all()
            gate.open()
            assert (
                "its lease"
                in shed.wait_for("1", lambda job: job["state"] == "cancelled")["summary"]
            )
            os.kill(notebook.pid, signal.SIGCONT)
            assert (notebook.finish(cell).stdout, cell.reply["status"]) == ("done\n", "ok")
            assert (notebook.finish(behind).value, behind.reply["execution_count"]) == (
                "(5, True)",
                3,
            )
        finally:
            os.kill(notebook.pid, signal.SIGCONT)
            notebook.close()


def test_attaching_takes_a_kernel_from_its_notebook_and_a_bad_id_harms_none(open_notebook):
    first = open_notebook()
    first.ok("kept = 5")
    second = open_notebook()
    assert second.ok("own = 1").stderr == ""
    command = second.shed.submit("true")
    for job, why in ((99, "99"), (command, "not a notebook's kernel"), (2, "already"), ("x", "x")):
        assert re.match(f"CannotAttach: .*{why}", second.run(f"%trainshed attach {job}").error)
    assert "by itself" in second.run("own\n%trainshed attach 1").stderr
    assert second.run("own").value == "1"

    assert "kept in job 2" in second.ok("%trainshed attach 1").stderr
    assert second.run("kept, 'own' in dir()").value == "(5, False)"
    wait_until(lambda: first.run("1").reply["status"] == "ok")
    told = "".join(message["content"].get("text", "") for message in first.published)
    assert "`%trainshed attach 1` brings back kept" in told
    assert second.run("kept").value == "5"


def test_a_notebook_keeps_only_its_newest_snapshots_and_those_until_retention(shed, open_notebook):
    shed.env["JPY_SESSION_NAME"] = "a.ipynb"
    for number in range(4):
        notebook = open_notebook()
        notebook.ok(f"number = {number}")
        notebook.close()
    assert [job["id"] for job in shed.json("list")] == ["4", "3", "2"]
    shed.env["JPY_SESSION_NAME"] = "b.ipynb"
    other = open_notebook()
    assert other.ok("pass").stderr == ""
    other.close()
    shed.cli("server", "stop")
    shed.start("--retention", "1s")
    wait_until(lambda: not shed.json("list"))
